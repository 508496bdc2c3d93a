//! libFuzzer's entry. An input's first line says where the rest goes, and stays as a seed has it.

#![no_main]

mod mutate;
mod targets;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use libfuzzer_sys::{Corpus, fuzz_mutator, fuzz_target, fuzzer_mutate};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::Value;

use self::targets::{Target, target};

fn setting(name: &str) -> String {
    std::env::var(name).expect("run it with scripts/fuzz")
}

fn parts(input: &[u8]) -> Option<(&str, &[u8])> {
    let end = input.iter().position(|byte| *byte == b'\n')?;
    Some((str::from_utf8(&input[..end]).ok()?, &input[end + 1..]))
}

/// By place, those that are JSON.
static SEEDS: LazyLock<HashMap<String, Vec<Value>>> = LazyLock::new(|| {
    let folder = PathBuf::from(setting("FUZZ_WORK")).join("seeds").join(setting("FUZZ_TARGET"));
    let mut seeds = HashMap::<_, Vec<_>>::new();
    for file in folder.read_dir().unwrap() {
        let input = std::fs::read(file.unwrap().path()).unwrap();
        let (place, rest) = parts(&input).unwrap();
        seeds.entry(place.into()).or_default().extend(serde_json::from_slice::<Value>(rest));
    }
    seeds
});

thread_local! {
    static TARGET: Target = {
        // This library's panics are caught where it is called.
        let abort = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !panic.location().is_some_and(|at| at.file().contains("/tokenizers-")) {
                abort(panic);
            }
        }));
        target(&setting("FUZZ_TARGET"), setting("FUZZ_WORK").into())
    };
}

fuzz_target!(|input: &[u8]| -> Corpus {
    let Some((place, rest)) = parts(input).filter(|(place, _)| SEEDS.contains_key(*place)) else {
        return Corpus::Reject;
    };
    TARGET.with(|target| target(place, rest));
    Corpus::Keep
});

fuzz_mutator!(|input: &mut [u8], size: usize, most: usize, seed: u32| {
    static DONORS: LazyLock<Vec<&Value>> = LazyLock::new(|| SEEDS.values().flatten().collect());
    let start = parts(&input[..size]).map(|(place, _)| place.len() + 1).filter(|start| *start < most);
    let (start, mut random) = (start.unwrap_or(0), StdRng::seed_from_u64(seed.into()));
    if let (true, Ok(mut value)) = (random.random_bool(0.8), serde_json::from_slice(&input[start..size])) {
        (0..random.random_range(1..4)).for_each(|_| mutate::json(&mut value, &DONORS, &mut random));
        let text = value.to_string();
        if start + text.len() <= most {
            input[start..][..text.len()].copy_from_slice(text.as_bytes());
            return start + text.len();
        }
    }
    start + fuzzer_mutate(&mut input[start..], size - start, most - start)
});
