//! Numbers keep Python's spelling from a request's JSON to the prompt.

use reqwest::Method;

use crate::support::*;

/// The bodies are written as text, since `serde_json` would round their integers.
#[test]
fn a_template_prints_a_requests_numbers_as_transformers_does() {
    let case = read_json(cases_folder().join("numerals/case.json"));
    let mut model = parrot::new();
    model.edit("tokenizer_config.json", |config| config["chat_template"] = case["template"].clone());
    let home = Home::with(&model, "target: {sequence_length: 8192}\nvalidate: {skip: [generation, speed]}");
    let daemon = home.daemon();
    daemon.ready("tiny");

    let call =
        json!({ "id": "a", "type": "function", "function": { "name": "f", "arguments": case["arguments"] } });
    let body = json!({
        "model": "tiny",
        "messages": [{ "role": "user", "content": "Hi" }, { "role": "assistant", "content": "", "tool_calls": [call] }],
        "tools": [{ "type": "function", "function": { "name": "f", "parameters": "SCHEMA" } }],
        "chat_template_kwargs": { "listed": "LISTED" },
    });
    let body = body.to_string().replace("\"SCHEMA\"", text(&case["schema"]));
    let body = body.replace("\"LISTED\"", text(&case["listed"]));
    let found = daemon.send(Method::POST, "/tokenize", body).ok();
    let expected = daemon.post("/tokenize", json!({ "model": "tiny", "prompt": case["text"] })).ok();
    let spell =
        |reply: &Value| -> String { ids(&reply["tokens"]).into_iter().filter_map(char::from_u32).collect() };
    // A plain prompt gets a start token, which this template does not write.
    assert_eq!(spell(&found), spell(&expected).chars().skip(1).collect::<String>());
}

#[test]
fn a_long_integer_in_a_models_call_keeps_its_digits() {
    const NUMBER: &str = "123456789012345678901234567890";
    let call = format!(r#"{{"arguments": {{"n": {NUMBER}}}, "name": "count"}}"#);
    let template = "{{ tools | tojson }}{# <tool_call> #}{{ messages[0].content }}:";
    let home = Home::with(&parrot::scripted(&["<tool_call>", &call, "</tool_call>"], template), "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let body = json!({
        "model": "tiny", "max_tokens": 9, "messages": [{ "role": "user", "content": "Hi" }],
        "tools": [{ "name": "count", "input_schema": { "type": "object" } }],
    });
    let reply = daemon.post_for_text("/v1/messages", body);
    assert_has(reply, &[&format!(r#""input":{{"n":{NUMBER}}}"#)]);
}
