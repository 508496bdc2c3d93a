//! Where a reply ends, and that its chunks add up. See `support::parrot` for what each prompt gives.

use crate::support::tokenizer::{BOS, THINK};
use crate::support::*;

#[test]
fn the_chunks_add_up_to_the_whole_reply() {
    let cases = [
        ("1", json!({}), "END.", "stop"),
        ("1", json!({ "stop": "END" }), "", "stop"),
        ("1", json!({ "stop": ["END"], "max_tokens": 2 }), "EN", "length"),
        ("1", json!({ "stop": ["x", ".!"] }), "END.", "stop"),
        ("1", json!({ "stop_token_ids": [b'D'] }), "EN", "stop"),
        ("1", json!({ "ignore_eos": true, "max_tokens": 7 }), "END.ab", "length"),
        ("2", json!({ "stop": "\n" }), "W?", "stop"),
        ("3", json!({}), "🙂", "stop"),
        ("3", json!({ "max_tokens": 2 }), "\u{fffd}", "length"),
        ("4", json!({}), "K", "stop"),
        ("5", json!({}), "<think>T", "stop"),
        ("6", json!({}), "F", "stop"),
        ("6", json!({ "temperature": 1, "seed": 1 }), "F", "stop"),
    ];
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    for (prompt, fields, reply, finish) in cases {
        let whole = &daemon.complete(prompt, fields.clone()).ok()["choices"][0];
        assert_eq!([&whole["text"], &whole["finish_reason"]], [reply, finish], "{prompt} {fields}");
        assert_eq!(daemon.stream_completion(prompt, fields).rest(), (reply.into(), finish.into()));
    }
}

#[test]
fn a_prompt_has_one_bos_and_an_added_token_is_one_id() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let tokens = |key: &str, input: Value| {
        ids(&daemon.post("/tokenize", json!({ "model": "tiny", key: input })).ok()["tokens"])
    };
    assert_eq!(tokens("prompt", json!("a<think>")), [BOS, 97, THINK]);
    assert_eq!(tokens("prompt", json!("<s>a")), [BOS, 97]);
    let chat: Vec<u32> = [BOS].into_iter().chain("user=Hi;:".bytes().map(u32::from)).collect();
    assert_eq!(tokens("messages", json!([{ "role": "user", "content": "Hi" }])), chat);
    let usage =
        json!({ "prompt_tokens": chat.len(), "completion_tokens": 4, "total_tokens": chat.len() + 4 });
    let mut found = daemon.chat("tiny").ok()["usage"].take();
    // Whether a token is guessed goes by the step times that were measured here.
    found.as_object_mut().unwrap().remove("completion_tokens_details");
    assert_eq!(found, usage);
}

#[test]
fn the_context_bounds_prompt_and_reply() {
    let home = Home::with_parrot("target: {sequence_length: 128}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    for stream in [false, true] {
        daemon.complete(&"z".repeat(199), json!({ "stream": stream })).refused(400, &["200 tokens", "128"]);
    }
    let full = daemon.complete(&"z".repeat(99), json!({ "max_tokens": 1000 })).ok();
    assert_eq!(
        (&full["usage"]["total_tokens"], &full["choices"][0]["finish_reason"]),
        (&json!(128), &json!("length"))
    );
}

#[test]
fn a_client_that_leaves_frees_its_slot() {
    // Left to run, the first reply would hold the only slot for hours.
    let mut model = parrot::new();
    model.config["max_position_embeddings"] = (1 << 21).into();
    let home = Home::with(&model, "target: {batch_size: 1, sequence_length: 2097152}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    assert_eq!(daemon.stream_completion("z", json!({})).take(3).count(), 3);
    assert_eq!(daemon.chat("tiny").said(), "HI!");

    daemon.abandon("/v1/completions", json!({ "model": "tiny", "prompt": "z" }));
    assert_eq!(daemon.chat("tiny").said(), "HI!");
}
