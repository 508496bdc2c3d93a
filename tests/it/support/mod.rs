//! What the tests share. They drive the real binary, each in a folder of its own.

pub mod case;
pub mod checkpoint;
mod client;
mod cluster;
mod daemon;
mod home;
pub mod hub;
mod load;
pub mod parrot;
mod receiver;
pub mod repo;
mod servers;
mod shim;
pub mod tokenizer;
pub mod uploads;
mod web;
pub mod xet;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};

pub use case::{Case, cases_folder};
pub use checkpoint::Tiny;
pub use client::{large_client, python};
pub use cluster::Cluster;
pub use daemon::{Daemon, cap, children_of, is_alive, signal};
pub use home::{Home, Ran};
pub use load::Load;
pub use receiver::Receiver;
pub use repo::Repo;
pub use serde_json::{Value, json};
pub use servers::Server;
pub use shim::Shim;
pub use web::{Reply, Web};

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// A file that tests/expected/generate.py wrote.
pub fn expected(name: &str) -> Value {
    read_json(project(&format!("tests/expected/{name}.json")))
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("no list: {value}"))
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("no text: {value}"))
}

pub fn ids(value: &Value) -> Vec<u32> {
    serde_json::from_value(value.clone()).unwrap()
}

/// The check of this name in a report.
pub fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    list(&report["checks"]).iter().find(|check| check["name"] == name).unwrap()
}

/// Looks again and again until what is seen is right.
#[track_caller]
pub fn until<T: std::fmt::Debug>(mut look: impl FnMut() -> T, right: impl Fn(&T) -> bool) -> T {
    let start = Instant::now();
    loop {
        let seen = look();
        if right(&seen) {
            return seen;
        }
        assert!(start.elapsed() < PATIENCE, "it stayed at {seen:?}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Checks a property on generated cases, which are the same in every run. A failing case is shrunk before it is shown.
#[track_caller]
pub fn for_all<S: Strategy>(cases: u32, strategy: S, property: impl Fn(S::Value)) {
    let config =
        Config { cases, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&strategy, |case| {
        property(case);
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
}

#[track_caller]
pub fn assert_has(whole: impl std::fmt::Display, parts: &[&str]) {
    let whole = whole.to_string();
    for part in parts {
        assert!(whole.contains(part), "{part:?} is not in:\n{whole}");
    }
}

/// The names in a folder; none if it is missing.
pub fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Makes the files in a folder programs, and gives a PATH that starts with it.
pub fn executables(folder: &Path) -> String {
    for name in names(folder) {
        std::fs::set_permissions(folder.join(name), std::os::unix::fs::PermissionsExt::from_mode(0o755))
            .unwrap();
    }
    format!("{}:{}", folder.display(), std::env::var("PATH").unwrap())
}
