//! The smallest real model, from the real Hub.

use crate::reference::{distance, logits, open};
use crate::support::*;

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub fn assert_reference_agrees(expected: &Value) {
    let (checkpoint, forward) = (open(&Home::online().fetch(text(&expected["model"]))), &expected["forward"]);
    let distance = distance(&logits(&checkpoint, &ids(&forward["ids"])), forward);
    println!("the reference's logits are within {distance} of those of transformers");
    assert!(distance < 1e-3);
}

pub fn assert_float32_engine_agrees(expected: &Value) {
    let home = Home::online();
    let spec = format!("model: {}\nquantization: float32\nvalidate: {{tokens: 512}}", expected["model"]);
    home.write("jobs/tiny.yaml", spec);
    let daemon = home.daemon();
    daemon.ready("tiny");
    let tokens = |key: &str, input: &Value| {
        daemon.post("/tokenize", json!({ "model": "tiny", key: input })).ok()["tokens"].take()
    };
    for case in list(&expected["texts"]) {
        assert_eq!(tokens("prompt", &case["text"]), case["ids"], "{}", case["text"]);
    }
    let chats = list(&expected["chats"]).iter().map(|case| ("/v1/chat/completions", "messages", case));
    for (path, key, case) in chats.chain([("/v1/completions", "prompt", &expected["completion"])]) {
        assert_eq!(tokens(key, &case[key]), case["ids"]);
        let request = json!({ "model": "tiny", key: case[key], "temperature": 0, "max_tokens": expected["max_tokens"] });
        let reply = daemon.post(path, request.clone());
        assert_eq!(reply.body["usage"]["completion_tokens"], case["tokens"]);
        assert_eq!([reply.said(), daemon.stream(path, request).rest().0], [text(&case["reply"]); 2]);
    }
}

#[test]
fn the_reference_gives_the_logits_of_transformers() {
    assert_reference_agrees(&expected("smollm2"));
}

#[test]
fn a_float32_engine_gives_the_ids_and_the_greedy_replies_of_transformers() {
    assert_float32_engine_agrees(&expected("smollm2"));
}

#[test]
fn gpt2_gives_the_logits_and_the_greedy_replies_of_transformers() {
    assert_reference_agrees(&expected("gpt2"));
    assert_float32_engine_agrees(&expected("gpt2"));
}

#[test]
fn every_example_plans() {
    // Those in examples/targets name models that not every mirror has.
    let specs = names(project("examples"))
        .into_iter()
        .filter(|name| name.ends_with(".yaml") && !name.starts_with('_'));
    let specs: Vec<_> = specs.map(|name| project("examples").join(name)).chain([project("jobs")]).collect();
    let arguments = ["plan", "--json"].into_iter().chain(specs.iter().map(|spec| spec.to_str().unwrap()));
    let plans = Home::online().run(&arguments.collect::<Vec<_>>()).json();
    assert!(specs.len() > 1 && list(&plans["jobs"]).len() >= specs.len());
}

#[test]
fn init_writes_a_starter_that_plans_and_replaces_nothing() {
    let home = Home::online();
    assert_has(home.run(&["init", "new/specs"]).ok(), &["enginery run new/specs"]);
    assert_eq!(home.run(&["plan", "new/specs", "--json"]).json()["jobs"][0]["name"], "smollm2");
    assert_eq!(
        read_json(home.path("new/specs/.job.schema.json")),
        read_json(project("schemas/job.schema.json"))
    );
    home.write("new/specs/smollm2.yaml", "# Mine.");
    home.run(&["init", "new/specs"]).fails(2, &["is there already"]);
    assert_eq!(std::fs::read_to_string(home.path("new/specs/smollm2.yaml")).unwrap(), "# Mine.");
}
