//! The files in schemas/ are current, and agree with the daemon as another validator reads them.

use crate::support::*;

#[test]
fn the_schemas_are_those_that_the_types_give() {
    for (which, file) in [("job", "schemas/job.schema.json"), ("openapi", "schemas/openapi.json")] {
        let current = Home::new().run(&["schema", which]).json();
        assert!(current == read_json(project(file)), "run: scripts/enginery schema {which} >{file}");
    }
}

#[test]
fn every_key_has_help_text_and_is_in_the_manual() {
    fn walk(schema: &Value, manual: &str) {
        let forms = schema["anyOf"].as_array().into_iter().flatten();
        forms.chain(schema.get("items")).for_each(|form| walk(form, manual));
        for (key, schema) in schema["properties"].as_object().into_iter().flatten() {
            assert!(schema["description"].is_string(), "{key}");
            assert!(manual.contains(&format!("{key}:")), "docs/spec.md lacks `{key}`");
            walk(schema, manual);
        }
    }
    let manual = std::fs::read_to_string(project("docs/spec.md")).unwrap();
    walk(&read_json(project("schemas/job.schema.json")), &manual);
}

#[test]
fn an_editor_accepts_the_examples_and_marks_what_the_daemon_refuses() {
    python("job_schema.py", &[env!("CARGO_MANIFEST_DIR")]);
}

#[test]
fn replies_have_the_form_that_the_openapi_document_gives() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    python("openapi_replies.py", &[env!("CARGO_MANIFEST_DIR"), &daemon.url]);
}

fn meet_generated_requests(phases: &str) {
    let home = Home::with_parrot("target: {sequence_length: 64}\nvalidate: {tokens: 64, skip: [speed]}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    python("generated_requests.py", &[env!("CARGO_MANIFEST_DIR"), &daemon.url, phases]);
    assert!(!daemon.log().contains("panicked") && !daemon.log().contains("ended unexpectedly"));
}

#[test]
fn every_route_meets_the_edge_cases_of_its_schema() {
    meet_generated_requests("coverage");
}

#[test]
#[ignore = "slow"]
fn every_route_meets_fuzzed_requests() {
    meet_generated_requests("fuzzing");
}
