//! Replies with a structure: JSON, tool calls and reasoning, in both APIs and on the command line.

use crate::support::*;

/// It writes the prompt's tools and calls, and has the marks of a family in a comment.
fn template(marks: &str) -> String {
    let tools = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}";
    format!("{{# {marks} #}}{tools}{}", tokenizer::TEMPLATE)
}

#[test]
fn the_official_clients_get_reasoning_and_tool_calls() {
    let script = [
        "<think>",
        "Wet?",
        "</think>",
        "Looking",
        "<tool_call>",
        r#"{"name": "rain", "#,
        r#""arguments": {"city": "#,
        r#""Oslo"}}"#,
        "</tool_call>",
    ];
    let home = Home::with(&parrot::scripted(&script, &template("</think> <tool_call>")), "")
        .set("ENGINERY_API_KEY", "sesame");
    let daemon = home.daemon();
    daemon.ready("tiny");
    python("structured_replies.py", &[&daemon.url, "sesame"]);
    let said = daemon.cli(&["generate", "tiny", "Hi", "--chat", "--max-tokens", "4"]);
    assert_eq!((said.out.as_str(), said.err.as_str()), ("Looking\n", "Wet?\n"));
}

#[test]
fn a_model_that_knows_nothing_is_held_to_a_schema_and_to_each_family_s_calls() {
    let schema = json!({
        "type": "object", "required": ["city", "days"], "additionalProperties": false,
        "properties": { "city": { "enum": ["Oslo", "Tromsø"] }, "days": { "type": "integer", "minimum": 1, "maximum": 9 } },
    });
    let is_right = |text: &str| {
        let found: Value = text.parse().unwrap_or_else(|_| panic!("no JSON: {text}"));
        ["Oslo", "Tromsø"].iter().any(|city| found["city"] == *city)
            && (1..=9).any(|days| found["days"] == days)
    };
    let tools = ["rain", "snow"]
        .map(|name| json!({ "type": "function", "function": { "name": name, "parameters": schema } }));
    for marks in ["<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "[TOOL_CALLS][ARGS]", "ipython", "unknown"]
    {
        let mut model = Tiny::with(json!({ "max_position_embeddings": 2048 }));
        model.edit("tokenizer_config.json", |config| config["chat_template"] = template(marks).into());
        let home =
            Home::with(&model, "target: {sequence_length: 2048}\nvalidate: {skip: [generation], tokens: 16}");
        let daemon = home.daemon();
        daemon.ready("tiny");
        let ask = |mut fields: Value| {
            (fields["model"], fields["messages"]) =
                ("tiny".into(), json!([{ "role": "user", "content": "Hi" }]));
            daemon.post("/v1/chat/completions", fields)
        };
        let format = json!({ "type": "json_schema", "json_schema": { "name": "w", "schema": schema } });
        for more in [json!(1), json!(4)] {
            let reply = ask(json!({ "response_format": format, "n": 4, "num_beams": more, "seed": 1 })).ok();
            assert!(
                list(&reply["choices"]).iter().all(|choice| is_right(text(&choice["message"]["content"]))),
                "{reply}"
            );
        }
        for (choice, names) in [
            (json!("required"), "rain snow"),
            (json!({ "type": "function", "function": { "name": "snow" } }), "snow"),
        ] {
            let reply = ask(json!({ "tools": tools, "tool_choice": choice, "parallel_tool_calls": false, "n": 4, "seed": 1 })).ok();
            for choice in list(&reply["choices"]) {
                let ([call], true) =
                    (list(&choice["message"]["tool_calls"]), choice["finish_reason"] == "tool_calls")
                else {
                    panic!("{choice}")
                };
                assert!(
                    choice["message"].get("content") == Some(&Value::Null)
                        && names.contains(text(&call["function"]["name"]))
                        && is_right(text(&call["function"]["arguments"]))
                );
            }
        }
        ask(json!({ "tools": tools, "max_tokens": 1 })).ok();
        ask(json!({ "tool_choice": "required" })).refused(400, &["needs `tools`"]);
        let same = json!({ "type": "json_schema", "json_schema": { "schema": { "const": "aaaa" } } });
        ask(json!({ "response_format": same, "no_repeat_ngram_size": 1 }))
            .refused(400, &["no further token"]);
        ask(json!({ "max_tokens": -1 })).refused(400, &["expected a count"]);
        ask(json!({ "logit_bias": { "1": 1, "x": 2 } })).refused(400, &["not `x: 2`"]);
        let odd = json!({ "type": "json_schema", "json_schema": { "schema": { "$ref": "#/nowhere" } } });
        ask(json!({ "response_format": odd })).refused(400, &["cannot be held to this format: failed to"]);
    }
}

#[test]
fn odd_but_lawful_requests_get_whole_replies() {
    let script = ["<tool_call>", r#"[{"name": "rain", "arguments": "#, r#"{"city": 7"#, "}}]"];
    let mut model = parrot::scripted(&script, &template("<|tool_call|>"));
    model.edit("generation_config.json", |config| {
        (config["num_beams"], config["max_length"]) = (40.into(), 9.into())
    });
    let home = Home::with(&model, "target: {batch_size: 1, sequence_length: 256}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let plain = |fields: Value| {
        let mut body = json!({ "model": "tiny", "prompt": "z" });
        body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        daemon.post("/v1/completions", body)
    };
    // The checkpoint's length holds, and its beams give way.
    assert_eq!(plain(json!({})).ok()["usage"]["total_tokens"], 9);
    assert_eq!(plain(json!({ "max_tokens": 250 })).ok()["usage"]["completion_tokens"], 250);

    let format = |schema| json!({ "type": "json_schema", "json_schema": { "schema": schema } });
    let few = plain(json!({ "response_format": format(json!({ "const": 1 })), "num_beams": 3, "n": 3 })).ok();
    assert!(list(&few["choices"]).iter().all(|choice| choice["text"] == "1"), "{few}");
    let links =
        (0..7000).map(|link| (format!("a{link}"), json!({ "$ref": format!("#/$defs/a{}", link + 1) })));
    let mut chain = json!({ "$ref": "#/$defs/a0", "$defs": Value::from_iter(links) });
    chain["$defs"]["a7000"] = json!({ "const": 2 });
    assert_eq!(plain(json!({ "response_format": format(chain) })).ok()["choices"][0]["text"], "2");

    let city = json!({ "properties": { "city": { "const": "Oslo" } }, "required": ["city"] });
    let mut body = json!({
        "model": "tiny", "num_beams": 1, "max_tokens": 99, "parallel_tool_calls": false, "stop": "7",
        "messages": [{ "role": "user", "content": "Hi" }],
        "tools": [{ "type": "function", "function": { "name": "rain", "parameters": city } }],
    });
    let cut = daemon.post("/v1/chat/completions", body.clone()).ok()["choices"][0].take();
    assert_eq!(cut["finish_reason"], "stop");
    body["tools"][0]["function"]["strict"] = true.into();
    let held = daemon.post("/v1/chat/completions", body.clone()).ok()["choices"][0].take();
    assert_has(&held["message"]["tool_calls"][0]["function"], &["Oslo"]);

    // The template has no word of calls, and one that was cut short may come back.
    for (choice, shown) in [(held, "Oslo"), (cut, "city")] {
        let messages = json!([body["messages"][0], choice["message"]]);
        let ids = daemon.post("/tokenize", json!({ "model": "tiny", "messages": messages })).ok();
        let bytes = list(&ids["tokens"]).iter().filter_map(|id| u8::try_from(id.as_u64()?).ok());
        assert_has(String::from_utf8_lossy(&bytes.collect::<Vec<_>>()), &["<|tool_call|>", shown]);
    }
}

#[test]
fn generate_and_chat_offer_each_strategy() {
    let home = Home::with_parrot("serve: {defaults: {early_stopping: True, max_length: 64}}");
    home.write("word.json", r#"{"enum": ["yes"]}"#);
    let daemon = home.daemon();
    daemon.ready("tiny");
    for (arguments, reply) in [
        ("generate tiny 1", "END.\n"),
        ("generate -p z --max-length 5 --echo", "zabc\n"),
        ("generate --prompt-ids 49 --stop N", "E\n"),
        ("generate tiny 7 --num-beams 3 -n 2 --max-new-tokens 2 --early-stopping=never", "Aa\n---\nBa\n"),
        ("generate tiny 7 --logit-bias 71=5 --max-tokens 1", "G\n"),
        ("generate tiny Hi --chat --schema word.json", "\"yes\"\n"),
        ("chat -m Hi --num-beams 2 --do-sample --min-p 0.1 --presence-penalty -0.5", "HI!\n"),
    ] {
        assert_eq!(daemon.cli(&arguments.split(' ').collect::<Vec<_>>()).ok(), reply, "{arguments}");
    }
    assert_eq!(daemon.cli_with_input(&["generate"], "1").ok(), "END.\n");
    let scored =
        daemon.cli(&["generate", "tiny", "7", "--max-tokens", "1", "--logprobs", "2", "--json"]).json();
    assert!(
        (scored["choices"][0]["logprobs"]["top_logprobs"][0]["B"].as_f64().unwrap() - 0.3f64.ln()).abs()
            < 0.1
    );
    daemon.cli(&["generate"]).fails(2, &["no prompt"]);
    daemon
        .cli(&["generate", "tiny", "1", "--num-beams", "17"])
        .fails(1, &["`num_beams` must be from 1 to 16"]);
}

#[test]
fn fields_that_clients_send_unasked_are_accepted_unless_they_would_change_the_prompt() {
    let home =
        Home::with(&parrot::scripted(&["Yes"], &template("<tool_call>")), "target: {sequence_length: 512}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let hi = json!({ "role": "user", "content": "Hi" });
    let mut body = json!({
        "model": "tiny", "max_tokens": 9, "system": "Be brief.", "messages": [hi, { "role": "system", "content": "Be kind." }],
        "tools": [{ "name": "rain", "input_schema": {}, "eager_input_streaming": true }],
        "thinking": { "type": "enabled", "budget_tokens": 1024 }, "output_config": { "effort": "max" },
        "context_management": { "edits": [{ "type": "clear_thinking_20251015", "keep": "all" }] },
    });
    assert_eq!(daemon.post("/v1/messages", body.clone()).ok()["content"][0]["text"], "Yes");
    for (place, value, words) in [
        ("/context_management/edits/0/type", json!("clear_tool_uses_20250919"), "context_management"),
        ("/system", json!("7".repeat(600)), "prompt is too long"),
    ] {
        let mut body = body.clone();
        *body.pointer_mut(place).unwrap() = value;
        daemon.post("/v1/messages", body).refused(400, &[words]);
    }
    let count = |body: &Value| daemon.post("/v1/messages/count_tokens", body.clone()).ok();
    assert_eq!(count(&body)["input_tokens"], 1 + "rainsystem=Be brief.;user=Hi;system=Be kind.;:".len());
    body["messages"] = json!([{ "role": "system", "content": "Be kind." }, hi]);
    assert_eq!(count(&body)["input_tokens"], 1 + "rainsystem=Be brief.\nBe kind.;user=Hi;:".len());
    let both = json!({ "role": "assistant", "content": "No", "reasoning": "Hm", "reasoning_content": "Hm" });
    daemon.post("/v1/chat/completions", json!({ "model": "tiny", "messages": [hi, both, hi] })).ok();
    let plain = json!({ "stream_options": { "include_obfuscation": false } });
    assert_eq!(daemon.stream_completion("1", plain).rest().0, "END.");
}
