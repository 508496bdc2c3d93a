//! A disk that fails at a chosen write, a clock that jumps and a replica that hangs as it starts, by way of shim.c.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use super::{Home, Ran, project};

pub struct Shim(File);

enum Figure {
    Writes,
    Allowed,
    Error,
    Failures,
    Seconds,
    Freezes,
}

impl Shim {
    /// For all that the home runs from now on.
    pub fn around(home: Home) -> (Home, Self) {
        let [library, file, folder] =
            ["shim.so", "shim", ""].map(|name| home.path(name).display().to_string());
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-Wall", "-Werror", "-o", &library]);
        Ran::of(compiler.arg(project("tests/it/support/shim.c")).arg("-ldl"), "").ok();
        home.write("shim", [0; 48]);
        let shim = Self(File::options().read(true).write(true).open(&file).unwrap());
        (home.set("LD_PRELOAD", &library).set("SHIM_FILE", &file).set("SHIM_FOLDER", &folder), shim)
    }

    /// Calls that take room on the disk, so far.
    pub fn writes(&self) -> i64 {
        self.get(Figure::Writes)
    }

    /// After so many more writes, all fail with this `errno`.
    pub fn fail_after(&self, writes: i64, error: i32) {
        self.set(Figure::Failures, 0);
        self.set(Figure::Allowed, self.writes() + writes);
        self.set(Figure::Error, error.into());
    }

    pub fn failures(&self) -> i64 {
        self.get(Figure::Failures)
    }

    pub fn heal(&self) {
        self.set(Figure::Error, 0);
    }

    pub fn set_clock(&self, seconds_ahead: i64) {
        self.set(Figure::Seconds, seconds_ahead);
    }

    /// While it is on, each replica that starts stops itself, as SIGSTOP would.
    pub fn freeze_new_replicas(&self, is_on: bool) {
        self.set(Figure::Freezes, is_on.into());
    }

    fn get(&self, figure: Figure) -> i64 {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes, 8 * figure as u64).unwrap();
        i64::from_ne_bytes(bytes)
    }

    fn set(&self, figure: Figure, value: i64) {
        self.0.write_all_at(&value.to_ne_bytes(), 8 * figure as u64).unwrap();
    }
}
