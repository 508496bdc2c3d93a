//! The exact wording of the CLI: exit codes, output and errors. The expected text is in `snapshots/`.
//!
//! After a change of wording, run these with `INSTA_UPDATE=always`, and read the diff before you commit it.

use std::fmt::Write;

use crate::support::hub::Hub;
use crate::support::*;

/// Patterns for what differs between runs or machines, each with its replacement.
const MASKS: [(&str, &str); 11] = [
    (r"127\.0\.0\.1:\d{5}\b", "127.0.0.1:[port]"),
    (r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", "[time]"),
    (r"\b[0-9a-f]{12,}\b", "[id]"),
    (r"(memory to (?:build|serve) +)about .*", "${1}[memory]"),
    (r"(target\.hardware: )\w+", "${1}[hardware]"),
    // These two fields of a report describe the machine, on a varying number of lines.
    (r"(?m)^(  (?:tuning|runtime) +).*(?:\n {4,}.*)*", "${1}[machine]"),
    (r" +[\d.]+ s +[\d.]+ [KMG]iB", " [seconds] [memory]"),
    (r"[\d.]+ tokens a second", "[speed] tokens a second"),
    // The last digits of the gate's figures depend on the processor's kernels.
    (r"( is )-?\d+(?:\.\d+)?(?:e-?\d+)?([,;)])", "${1}[figure]${2}"),
    (r"(?m)( is )-?\d+(?:\.\d+)?(?:e-?\d+)?$", "${1}[figure]"),
    (r"\d\.\d{4} +\d\.\d{3}\b", "[kl] [top-1]"),
];

/// Commands and their results, as a terminal would show them.
struct Transcript<'a> {
    home: &'a Home,
    daemon_url: String,
    text: String,
}

impl<'a> Transcript<'a> {
    fn without_daemon(home: &'a Home) -> Self {
        Self { home, daemon_url: home.nowhere.clone(), text: String::new() }
    }

    fn with_daemon(home: &'a Home, daemon: &Daemon) -> Self {
        Self { home, daemon_url: daemon.url.clone(), text: String::new() }
    }

    fn write_file(&mut self, path: &str, contents: &str) {
        self.home.write(path, contents);
        writeln!(self.text, "$ cat {path}\n{contents}").unwrap();
    }

    fn run(&mut self, arguments: &str) {
        let words: Vec<_> = arguments.split(' ').collect();
        let ran = Ran::of(self.home.command(&words).env("ENGINERY_URL", &self.daemon_url), "");
        writeln!(self.text, "$ enginery {arguments}\nexit code: {}", ran.code).unwrap();
        for (stream, printed) in [("stdout", &ran.out), ("stderr", &ran.err)] {
            if !printed.is_empty() {
                write!(self.text, "--- {stream}\n{printed}").unwrap();
            }
        }
        self.text.push('\n');
    }

    fn assert_snapshot(self, name: &str) {
        let folder = self.home.path("").canonicalize().unwrap();
        let text = self.text.replace(folder.to_str().unwrap(), "[home]");
        let mut settings = insta::Settings::clone_current();
        settings.set_prepend_module_to_snapshot(false);
        settings.set_omit_expression(true);
        for (pattern, replacement) in MASKS {
            settings.add_filter(pattern, replacement);
        }
        settings.bind(|| insta::assert_snapshot!(name, text));
    }
}

#[test]
fn help_and_wrong_usage() {
    let home = Home::new();
    let mut transcript = Transcript::without_daemon(&home);
    for arguments in ["--help", "rollback --help", "stauts", "wait", "wait tiny --timeout soon"] {
        transcript.run(arguments);
    }
    transcript.assert_snapshot("usage");
}

#[test]
fn devices() {
    let home = Home::new();
    let mut transcript = Transcript::without_daemon(&home);
    transcript.run("devices");
    transcript.assert_snapshot("devices");
}

#[test]
fn the_plan_of_a_good_spec() {
    let hub = Hub::with(&parrot::new());
    let home = Home::using(&hub);
    let mut transcript = Transcript::without_daemon(&home);
    transcript.write_file("tiny.yaml", "model: acme/tiny");
    transcript.run("plan tiny.yaml");
    transcript.assert_snapshot("plan");
}

#[test]
fn the_plans_of_specs_with_typical_mistakes() {
    let hub = Hub::with(&parrot::new());
    let home = Home::using(&hub);
    let mut transcript = Transcript::without_daemon(&home);
    for spec in [
        "model: acme/tiny\nquantisation: int4",
        "model: acme/tiny\nquantization: int44",
        "model: acme/tiny\ntarget:\n\tbatch_size: 2",
        "model: acme/tiny\ntarget:\n  batch_size: many",
        "model: acme/tiny\ntarget:\n  batch_size: 0",
        "model: acme/tiny\nserve:\n  pinned: true\n  idle_unload: 10m",
        "model: acme/tiny\nmodel: acme/other",
        "quantization: int4",
        "model: acme/missing",
        "model: ./missing",
    ] {
        transcript.write_file("tiny.yaml", spec);
        transcript.run("plan tiny.yaml");
    }
    transcript.run("plan missing.yaml");
    transcript.assert_snapshot("plan_mistakes");
}

#[test]
fn no_daemon() {
    let home = Home::new();
    let mut transcript = Transcript::without_daemon(&home);
    for arguments in ["status", "rollback tiny", "status --json"] {
        transcript.run(arguments);
    }
    transcript.assert_snapshot("no_daemon");
}

#[test]
fn a_job_from_its_first_release_to_a_rollback() {
    let hub = Hub::with(&parrot::new());
    let home = Home::using(&hub);
    let daemon = home.daemon();
    daemon.look();
    let mut transcript = Transcript::with_daemon(&home, &daemon);
    transcript.run("status");

    transcript.write_file("jobs/tiny.yaml", "model: acme/tiny");
    daemon.ready("tiny");
    for arguments in
        ["status", "status tiny", "report tiny", "rollback tiny", "status tinny", "history other"]
    {
        transcript.run(arguments);
    }

    transcript.write_file("jobs/tiny.yaml", "model: acme/tiny\nquantization: float16");
    daemon.ready("tiny");
    transcript.run("rollback tiny");
    daemon.sees("tiny", |job| job["phase"] == "suspended");
    for arguments in ["status", "status tiny", "history tiny", "resume tiny"] {
        transcript.run(arguments);
    }
    transcript.assert_snapshot("job");
}
