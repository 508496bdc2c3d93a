//! Weight files whose tables of tensors are cut off, too large or at odds with themselves.

use std::cell::Cell;
use std::fs;

use enginery_model::Header;
use proptest::prelude::{Just, any, prop_oneof};

use crate::support::*;

/// A case for each format, with its file and a spec that reads it.
const FILES: [(&str, &str, &str); 6] = [
    ("families/llama3", "model.safetensors", "../model"),
    ("files/bin-tied", "pytorch_model.bin", "../model"),
    ("files/bin-legacy", "pytorch_model.bin", "../model"),
    ("files/meta-llama2-4", "consolidated.02.pth", "../model"),
    ("ammo/int4-awq", "llama_tp1_rank0.npz", "../model"),
    ("ready/llama", "whole.gguf", "../model/whole.gguf"),
];

fn assert_refused(case: &Case, file: &str, bytes: &[u8], size: u64, words: &[&str]) {
    case.home.write(&format!("model/{file}"), bytes);
    fs::File::options()
        .write(true)
        .open(case.home.path("model").join(file))
        .unwrap()
        .set_len(size.max(bytes.len() as u64))
        .unwrap();
    case.home.run_capped(&["plan", "jobs"]).fails(1, &[words, &[file]].concat());
}

#[test]
fn a_file_that_is_cut_off_is_named() {
    for (name, file, model) in FILES {
        let case = Case::new(name, "");
        case.home.write("jobs/tiny.yaml", format!("model: {model}"));
        let whole = fs::read(case.home.path("model").join(file)).unwrap();
        for length in [0, 3, 30, 700, whole.len() / 2, whole.len() - 40] {
            assert_refused(&case, file, &whole[..length], 0, &[]);
        }
    }
}

#[test]
fn a_header_that_claims_too_much_is_refused_within_a_memory_cap() {
    const HUGE: u64 = 8 << 30;
    let gguf = |rest: &[&[u8]]| [&[&b"GGUF\x03\0\0\0"[..]], rest].concat().concat();
    let [none, one, most] = [0, 1, u64::MAX].map(u64::to_le_bytes);
    let long = (HUGE / 2).to_le_bytes();
    let shape = r#"{"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,4]}}"#;
    let pickle = |steps: &[u8]| [&b"\x80\x02"[..], steps].concat();
    let list = [&one[..], b"k\x09\0\0\0\0\0\0\0", &512u64.to_le_bytes(), &[0; 512]].concat();
    let cases = [
        (0, long.to_vec(), HUGE, "not a safetensors file"),
        (0, [&(shape.len() as u64).to_le_bytes(), shape.as_bytes(), &[0; 4]].concat(), 0, "overflow"),
        (2, pickle(b"X\xff\xff\xff\xff"), HUGE, "larger than the limit of 100 MB"),
        (2, pickle(&b"]".repeat(3 << 20)), 0, "more than the limit of 2097152 steps"),
        (2, pickle(b"tR"), 0, "its pickle is damaged"),
        (5, gguf(&[&most, &none]), HUGE, "more than the limit"),
        (
            5,
            gguf(&[&none, &4096u64.to_le_bytes(), &list.repeat(4096)]),
            0,
            "more than the limit of 16384 items",
        ),
        (5, gguf(&[&none, &one, &long]), HUGE, "larger than the limit of 100 MB"),
        (
            5,
            gguf(&[&none, &one, &one, b"k\x09\0\0\0\x08\0\0\0", &most]),
            HUGE,
            "larger than the limit of 100 MB",
        ),
        (
            5,
            gguf(&[&one, &none, &one, b"t\x02\0\0\0", &most, &most, &[0; 12]]),
            0,
            "`t` has an impossible shape",
        ),
    ];
    for (index, bytes, size, words) in cases {
        let (name, file, model) = FILES[index];
        let case = Case::new(name, "");
        case.home.write("jobs/tiny.yaml", format!("model: {model}"));
        assert_refused(&case, file, &bytes, size, &[words]);
    }
}

#[test]
fn a_vocabulary_with_endless_merges_is_refused_within_a_memory_cap() {
    use base64::Engine;
    let case = Case::new("families/glm4-original", "");
    let tokens = (0..=255).flat_map(|byte| (1..=200).map(move |length| vec![byte; length]));
    let lines = tokens
        .zip(0..)
        .map(|(token, rank)| format!("{} {rank}\n", base64::prelude::BASE64_STANDARD.encode(token)));
    assert_refused(
        &case,
        "tokenizer.model",
        lines.collect::<String>().as_bytes(),
        0,
        &["more merges than the limit"],
    );
}

#[test]
fn weights_are_found_beside_a_stray_safetensors_file() {
    let case = Case::new("files/bin-tied", "model: acme/model");
    case.home.write("model/value_head.safetensors", "");
    let (case, _hub) = case.on_hub(&["model"]);
    case.home.build().ok();
}

#[test]
fn a_pickle_that_asks_for_code_is_refused_and_nothing_runs() {
    let case = Case::new("files/bin-legacy", "");
    let mark = case.home.path("ran").display().to_string();
    let call = [b"\x80\x02cos\nmkdir\nX", &(mark.len() as u32).to_le_bytes()[..], mark.as_bytes(), b"\x85R."]
        .concat();
    let file = [&b"\x80\x02N.".repeat(3)[..], &call, b"\x80\x02]."].concat();
    assert_refused(
        &case,
        "pytorch_model.bin",
        &file,
        0,
        &["asks for `os.mkdir`, and no code from a checkpoint is run"],
    );
    assert!(!case.home.path("ran").exists());
}

#[test]
fn no_changed_byte_makes_a_reader_panic() {
    for (name, file, _) in FILES {
        let original = fs::read(cases_folder().join(name).join("model").join(file)).unwrap();
        let refused = Cell::new(0);
        // The tables lie at the two ends. A negative offset counts from the last byte.
        let offsets = -2000..3000_isize;
        let values = prop_oneof![Just(0), Just(255), any::<u8>()];
        for_all(1500, (offsets, values), |(offset, value)| {
            let mut bytes = original.clone();
            bytes[offset.rem_euclid(original.len() as isize) as usize] = value;
            if Header::parse(file, &&bytes[..]).is_err() {
                refused.set(refused.get() + 1);
            }
        });
        let refused = refused.get();
        assert!(refused > 20, "{name}: {refused}");
    }
}

#[test]
fn every_kind_of_file_is_planned_from_the_hub_without_its_weights() {
    for name in [
        "files/bin-shards",
        "files/bin-legacy",
        "files/meta-llama3.1-2",
        "ammo/int4-awq",
        "embeddings/bert-mean",
    ] {
        let local = Case::new(name, "").plan();
        let (case, hub) = Case::new(name, "model: acme/model").on_hub(&["model"]);
        let plan = case.plan();
        assert_eq!(
            [&plan["architecture"], &plan["engine_bytes"]],
            [&local["architecture"], &local["engine_bytes"]]
        );
        assert_eq!(hub.downloads().len(), 0, "{name}");
        case.home.build().ok();
    }
}

#[test]
fn a_missing_rank_is_named() {
    let case = Case::new("files/meta-llama2-4", "");
    fs::remove_file(case.home.path("model/consolidated.01.pth")).unwrap();
    case.assert_plan_fails(&["has no file `consolidated.01.pth`"]);
    fs::rename(case.home.path("model/consolidated.03.pth"), case.home.path("model/consolidated.01.pth"))
        .unwrap();
    case.assert_plan_fails(&["`tok_embeddings.weight` is 3 times"]);
}
