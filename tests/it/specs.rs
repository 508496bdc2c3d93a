//! What a spec file may hold, and what is said of one that is wrong.

use crate::support::*;

fn planned(home: &Home, contents: impl AsRef<[u8]>) -> Value {
    home.write("jobs/tiny.yaml", contents);
    home.run(&["plan", "jobs", "--json"]).json()["jobs"].take()
}

#[test]
fn a_wrong_spec_is_named_by_file_line_and_key() {
    let cases: &[(&str, &[&str])] = &[
        (
            "quantisation: int4",
            &["tiny.yaml:2", "unknown key `quantisation`", "did you mean `quantization`?"],
        ),
        ("target:\n  batchsize: 2", &["tiny.yaml:3", "`target.batchsize`", "did you mean `batch_size`?"]),
        ("batch_size: 2", &["tiny.yaml:2", "did you mean `target.batch_size`?"]),
        ("quantization: itn4", &["tiny.yaml:2", "did you mean `int4`?"]),
        ("name: a\nname: b", &["tiny.yaml:3", "`name` is given twice", "line 2"]),
        ("target:\n\tbatch_size: 2", &["tiny.yaml:3", "a tab is used as indent"]),
        ("name:\u{a0}a\nserve: false", &["tiny.yaml:2", "non-breaking space"]),
        ("```", &["tiny.yaml:2", "Markdown fence"]),
        ("target: {batch_size: 0}", &["tiny.yaml:2", "`target.batch_size`", "from 1 to 256"]),
        ("target: {batch_size: many}", &["tiny.yaml:2", "whole number", "`many`"]),
        ("validate: {max_kl: .nan}", &["tiny.yaml:2", "`validate.max_kl`"]),
        ("version: 2", &["tiny.yaml:2", "`version` must be 1"]),
        ("name: ../up", &["tiny.yaml:2", "cannot be a job's `name`"]),
        ("serve: {aliases: [a", &["tiny.yaml:2", "not valid YAML"]),
        ("name: !secret x", &["tiny.yaml:2", "tags are not supported"]),
        ("validate: {file: ./lost.txt}", &["tiny.yaml:2", "`validate.file`", "lost.txt"]),
        ("validate:\n  prompts:\n  - contains: x", &["tiny.yaml:4", "either `chat` or `prompt`"]),
    ];
    let home = Home::with_parrot("");
    for (spec, words) in cases {
        home.spec("tiny.yaml", spec);
        home.run(&["plan", "jobs/tiny.yaml"]).fails(1, words);
        home.build().fails(1, words);
    }
    assert_eq!(names(home.path("state/engines")), [""; 0], "nothing is built on defaults");
}

#[test]
fn a_key_that_would_have_no_effect_is_refused() {
    let cases = [
        ("publish: {hub: b}", "`publish.hub` cannot be `b`"),
        ("target: {hardware: tpu}", "`target.hardware` cannot be `tpu`"),
        ("parallelism: {tensor: 0}", "`parallelism.tensor` must be a whole number from 1"),
        ("quantization: {weights: float16, method: rtn}", "no effect on float weights"),
        ("validate: {max_kl: 1, skip: [kl]}", "`validate.skip` names its check"),
    ];
    let home = Home::with_parrot("");
    for (spec, words) in cases {
        home.spec("tiny.yaml", spec);
        home.run(&["plan", "jobs"]).fails(1, &["tiny.yaml:2", words]);
    }
    home.write("jobs/tiny.yaml", "model: {path: ../model, revision: main}");
    home.run(&["plan", "jobs"]).fails(1, &["no effect on a folder"]);
}

#[test]
fn every_fault_is_told_at_once() {
    let home = Home::with_parrot("quantisation: int4\ntarget: {batch_size: 0}\nserve: {alias: [a]}");
    home.run(&["plan", "jobs"]).fails(1, &["tiny.yaml:2", "tiny.yaml:3", "tiny.yaml:4"]);
}

#[test]
fn a_spec_as_people_save_it_is_the_same_job() {
    let home = Home::with_parrot("");
    let clean = "model: ../model\nquantization: int4\ntarget:\n  hardware: cpu\n";
    let expected = planned(&home, clean);
    assert_eq!(expected[0]["precision"]["weights"], "q4_k");
    let wide: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(planned(&home, wide), expected);
    for saved in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace("int4", "INT4").replace("cpu", "Cpu"),
        clean.replace("int4", "{weights: 'Int4'}  # small"),
        format!("%YAML 1.2\n---\n{clean}validate:\n  # max_kl: 1\n...\n---\n"),
        r#"{"model": {"path": "../model"}, "quantization": "int4", "target": {"hardware": "cpu"}}"#.into(),
    ] {
        assert_eq!(planned(&home, &saved), expected, "{saved}");
    }
}

#[test]
fn a_revision_that_looks_like_a_number_is_kept_as_typed() {
    let hub = hub::Hub::with(&Tiny::llama());
    let home = Home::using(&hub);
    for revision in ["12345e7", "0012345", "1.10"] {
        let mut files = Tiny::llama().files();
        files.insert("README.md".into(), revision.into());
        let commit = hub.push("acme/tiny", revision, files);
        let jobs = planned(&home, format!("model:\n  hub: acme/tiny\n  revision: {revision}\n"));
        assert_eq!(jobs[0]["commit"], commit);
    }
}

#[test]
fn a_merge_is_applied_and_local_keys_win() {
    let spec =
        "model: ../model\ntarget:\n  <<: &usual {batch_size: 2, sequence_length: 64}\n  batch_size: 3\n";
    let load = &planned(&Home::with_parrot(""), spec)[0]["load"];
    assert_eq!((&load["batch_size"], &load["sequence_length"]), (&json!(3), &json!(64)));
}

#[test]
fn every_prefix_of_a_spec_is_planned_or_refused() {
    let spec = "name: \"é\"\ntarget: {batch_size: &n 2}\nserve:\n  aliases: ['x', *n]\n  defaults:\n    stop:\n    - |\n      a\n";
    let home = Home::with_parrot("");
    for end in 0..=spec.len() {
        home.write(&format!("jobs/{end}.yaml"), [b"model: ../model\n", &spec.as_bytes()[..end]].concat());
    }
    let ran = home.run(&["plan", "jobs", "--json"]).fails(1, &[]);
    let answer: Value = serde_json::from_str(&ran.out).unwrap();
    assert!(list(&answer["jobs"]).iter().all(|job| (job["ok"] == true) == list(&job["problems"]).is_empty()));
}
