//! What clients send in each API's dialect, from their real libraries and field by field.

use crate::support::*;

/// It writes all that a conversation has. After a tool's result it ends in `1`, to which a parrot says `END.`.
const TEMPLATE: &str = "{# </think> #}\
    {% if reasoning_effort is defined %}\
        {% if reasoning_effort == 'medium' %}{{ raise_exception('low or high') }}{% endif %}({{ reasoning_effort }})\
    {% endif %}\
    {% for tool in tools or [] %}{{ tool.function.name }},{% endfor %}\
    {% for message in messages %}{{ message.role }}=\
        {% if message.reasoning_content %}[{{ message.reasoning_content }}]{% endif %}{{ message.content }}\
        {% for call in message.tool_calls or [] %}<tool_call>\
            {{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>\
        {% endfor %};\
    {% endfor %}\
    {% if add_generation_prompt %}{{ '1' if 'tool' in messages | map(attribute='role') | list else ':' }}{% endif %}";

/// A parrot that reasons, says `Looking`, and calls a tool with one argument. `value` is the inside of a JSON text.
pub fn calling_parrot(tool: &str, key: &str, value: &str) -> Tiny {
    let name = format!(r#"{{"name": "{tool}", "#);
    let key = format!(r#""arguments": {{"{key}": "#);
    let value = format!(r#""{value}"}}}}"#);
    let script =
        ["<think>", "Wet?", "</think>", "Looking", "<tool_call>", &name, &key, &value, "</tool_call>"];
    parrot::scripted(&script, TEMPLATE)
}

fn ignored(reply: &Reply) -> &str {
    assert_eq!(reply.status, 200, "{}", reply.body);
    reply.headers.get("x-enginery-ignored").map_or("", |value| value.to_str().unwrap())
}

/// The length of a prompt, in which each byte is a token.
fn prompt_tokens(web: &Web, path: &str, body: Value) -> usize {
    let usage = web.post(path, body).ok()["usage"].take();
    let keys = ["prompt_tokens", "input_tokens", "cache_read_input_tokens"];
    keys.iter().filter_map(|key| usage[key].as_u64()).sum::<u64>() as usize
}

#[test]
fn the_libraries_of_openai_and_ollama_finish_a_task_with_a_tool() {
    let home = Home::with(&calling_parrot("rain", "city", "Oslo"), "")
        .set("ENGINERY_API_KEY", "sesame")
        .set("ENGINERY_ADMIN_KEY", "other");
    let vectors = cases_folder().join("embeddings/bert-mean/model");
    home.write("jobs/vectors.yaml", format!("model: {}\nquantization: q8_0", vectors.display()));
    let daemon = home.daemon();
    daemon.ready("tiny");
    daemon.ready("vectors");
    python("responses_client.py", &[&daemon.url, "sesame"]);
    python("ollama_client.py", &[&daemon.url, "sesame"]);
    drop(daemon);

    home.build().ok();
    let alone = Daemon::start(&home, &["serve", "out"]);
    python("responses_client.py", &[&alone.url, "sesame"]);
}

pub fn assert_agent_runs_a_command(agent: &str, tool: &str, key: &str) {
    // Each byte of the agent's instructions is a token.
    let spec = "target: {batch_size: 1, sequence_length: 65536}";
    let home = Home::with(&calling_parrot(tool, key, "seq 41 42"), spec);
    let daemon = home.daemon();
    daemon.ready("tiny");
    python("coding_agent.py", &[agent, &daemon.url]);
}

#[test]
fn codex_finishes_a_task_with_a_tool() {
    assert_agent_runs_a_command("codex", "exec_command", "cmd");
}

#[test]
fn claude_code_finishes_a_task_with_a_tool() {
    assert_agent_runs_a_command("claude", "Bash", "command");
}

#[test]
fn responses_have_custom_tools_and_namespaces_and_leave_hosted_tools_out() {
    let home = Home::with(&calling_parrot("files__patch", "input", r#"a \"b\"\nc"#), "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let files =
        json!({ "type": "namespace", "name": "files", "tools": [{ "type": "custom", "name": "patch" }] });
    let mut body = json!({
        "model": "tiny", "instructions": "Be brief", "input": "Hi", "tools": [{ "type": "web_search" }, files],
        "include": ["reasoning.encrypted_content"], "client_metadata": {}, "prompt_cache_key": "a",
    });
    let reply = daemon.post("/v1/responses", body.clone());
    assert_eq!(ignored(&reply), "tools[].type=web_search");
    let [thought, said, call] = list(&reply.body["output"]) else { panic!("{}", reply.body) };
    assert_eq!(
        ["type", "namespace", "name", "input"].map(|key| text(&call[key])),
        ["custom_tool_call", "files", "patch", "a \"b\"\nc"]
    );

    let packed =
        json!({ "type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"] });
    let output = json!([{ "type": "input_text", "text": "done" }]);
    let result = json!({ "type": "custom_tool_call_output", "call_id": call["call_id"], "output": output });
    body["input"] = json!([{ "role": "user", "content": "Hi" }, packed, said, call, result]);
    // Each word of the parrot's script is one token, so its call is five.
    let prompt = "files__patch,system=Be brief;user=Hi;assistant=[W]L<NAV>;tool=done;1";
    assert_eq!(prompt_tokens(&daemon, "/v1/responses", body.clone()), prompt.len());

    let picture = json!([{ "role": "user", "content": [{ "type": "input_image", "image_url": "a.png" }] }]);
    for (key, value, words) in [
        ("tool_choice", json!({ "type": "web_search" }), "no hosted tools"),
        ("background", json!(true), "can only be false"),
        ("input", picture, "parts that are text"),
        ("input", json!([{ "type": "compaction", "encrypted_content": "a" }]), "`compaction`"),
    ] {
        let mut body = body.clone();
        body[key] = value;
        daemon.post("/v1/responses", body).refused(400, &[words]);
    }
}

#[test]
fn a_chain_of_responses_outlasts_its_replica_and_has_a_limit() {
    let home = Home::with_parrot("serve: {idle_unload: 1s}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let first =
        daemon.post("/v1/responses", json!({ "model": "tiny", "instructions": "Once", "input": "A" })).ok();
    until(|| daemon.children(), Vec::is_empty);
    assert_eq!(daemon.get("/api/ps").ok()["models"], json!([]));
    let body = json!({ "model": "tiny", "input": "B", "previous_response_id": first["id"] });
    assert_eq!(prompt_tokens(&daemon, "/v1/responses", body), 1 + "user=A;assistant=HI!;user=B;:".len());

    let reference = json!({ "type": "item_reference", "id": first["output"][0]["id"] });
    let body = json!({ "model": "tiny", "input": vec![reference; 40_000] });
    daemon.post("/v1/responses", body).refused(413, &["the history is larger"]);
}

#[test]
fn an_advisory_field_is_accepted_and_an_unknown_one_is_named_and_logged_once() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let mut body = json!({
        "model": "tiny", "messages": [{ "role": "user", "content": [{ "type": "text", "text": "Hi", "id": "1" }] }],
        "reasoning_effort": "high", "metadata": { "a": "b" }, "service_tier": "auto", "safety_identifier": "a",
        "modalities": ["text"], "store": true, "keep_alive": "5m", "best_of": 1.0,
    });
    assert_eq!(ignored(&daemon.post("/v1/chat/completions", body.clone())), "");
    body["temprature"] = 1.into();
    body["messages"][0]["mood"] = "glad".into();
    for _ in 0..2 {
        assert_eq!(
            ignored(&daemon.post("/v1/chat/completions", body.clone())),
            "messages[].mood, temprature"
        );
    }
    daemon.complete("1", json!({ "sentinel": 1 })).ok();
    let log = until(|| daemon.log(), |log| log.contains("`sentinel`"));
    assert_eq!(log.matches("`temprature`").count(), 1, "{log}");

    for (key, value) in [("modalities", json!(["audio"])), ("guided_regex", json!("a+"))] {
        let mut body = body.clone();
        body[key] = value;
        daemon.post("/v1/chat/completions", body).refused(400, &[key, "not supported"]);
    }
    daemon.get("/health").ok();
}

#[test]
fn each_prompt_of_a_list_gets_its_replies_and_every_chunk_its_usage() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let ask = |body: Value| daemon.post("/v1/completions", body);
    let texts = |reply: &Value| Vec::from_iter(list(&reply["choices"]).iter().map(|one| one["text"].clone()));
    let reply = ask(json!({ "model": "tiny", "prompt": ["1", "zz6"], "n": 2, "seed": 1 })).ok();
    assert_eq!(texts(&reply), ["END.", "END.", "F", "F"]);
    assert_eq!(
        (&reply["usage"]["prompt_tokens"], &reply["usage"]["completion_tokens"]),
        (&json!(6), &json!(14))
    );
    let scored = json!({ "model": "tiny", "prompt": [[97, 98], [49, 69, 78]], "echo": true, "max_tokens": 0, "logprobs": 0 });
    let reply = ask(scored).ok();
    assert_eq!(texts(&reply), ["ab", "1EN"]);
    assert_eq!(reply["choices"][1]["logprobs"]["tokens"], json!(["1", "E", "N"]));
    ask(json!({ "model": "tiny", "prompt": vec!["1"; 65], "n": 2 })).refused(400, &["128 replies"]);
    ask(json!({ "model": "tiny", "prompt": [] })).refused(400, &["prompt"]);

    let longer = daemon.complete("1", json!({ "min_tokens": 6, "max_tokens": 6 })).ok();
    assert_eq!(longer["usage"]["completion_tokens"], 6);
    daemon.complete("1", json!({ "min_tokens": 7, "max_tokens": 6 })).refused(400, &["min_tokens"]);
    daemon.complete("1", json!({ "suffix": "b" })).refused(400, &["filling in"]);

    let options = json!({ "stream_options": { "include_usage": true, "continuous_usage_stats": true } });
    let counts =
        daemon.stream_completion("1", options).map(|chunk| chunk["usage"]["completion_tokens"].clone());
    assert_eq!(Vec::from_iter(counts), [1, 2, 3, 4, 5, 5]);
}

#[test]
fn a_chat_s_first_chunk_waits_for_its_first_token() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let body = json!({
        "model": "tiny", "messages": [{ "role": "user", "content": "Hi" }],
        "stream_options": { "include_usage": true, "continuous_usage_stats": true },
    });
    let first = daemon.stream("/v1/chat/completions", body).next().unwrap();
    assert_eq!(first["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(first["usage"]["completion_tokens"], 1);
}

#[test]
fn a_suffix_gives_the_prompt_for_filling_in_whose_reply_ends_with_the_file() {
    // The parrot goes through these words in order, so it continues the prompt with the last three.
    let words = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "return", "<|fim_pad|>", "more"];
    let home = Home::with(&parrot::scripted(&words, tokenizer::TEMPLATE), "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let reply = daemon.complete("ab", json!({ "suffix": "c" }));
    assert_eq!(reply.body["usage"]["prompt_tokens"], 1 + 3 + "abc".len());
    assert_eq!(reply.said(), "return");
    let body = json!({ "model": "tiny", "prompt": "ab", "suffix": "c", "stream": false });
    assert_eq!(daemon.post("/api/generate", body).ok()["response"], "return");
}

#[test]
fn an_effort_reaches_the_template_that_knows_it_and_none_ends_the_reasoning() {
    let home = Home::with(&calling_parrot("rain", "city", "Oslo"), "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let chat = |effort: &str| json!({ "model": "tiny", "messages": [{ "role": "user", "content": "Hi" }], "reasoning_effort": effort });
    for (effort, prompt) in
        [("max", "(high)user=Hi;:"), ("minimal", "(low)user=Hi;:"), ("medium", "(low)user=Hi;:")]
    {
        assert_eq!(prompt_tokens(&daemon, "/v1/chat/completions", chat(effort)), prompt.len(), "{effort}");
    }
    for (effort, reasoning) in [("low", json!("Wet?")), ("none", Value::Null)] {
        let reply = daemon.post("/v1/chat/completions", chat(effort)).ok();
        assert_eq!(reply["choices"][0]["message"]["reasoning_content"], reasoning);
    }
}

#[test]
fn omitted_thinking_comes_back_and_a_billing_header_leaves_the_prompt_cached() {
    let home = Home::with(&calling_parrot("rain", "city", "Oslo"), "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let rules = "7".repeat(600);
    let request = |mark: &str, messages: Value| {
        let billing = format!("x-anthropic-billing-header: cc_version=2; cch={mark};");
        json!({
            "model": "tiny", "max_tokens": 32_000, "messages": messages,
            "system": [{ "type": "text", "text": billing }, { "type": "text", "text": rules }],
            "tools": [{ "name": "rain", "input_schema": {} }, { "name": "web", "type": "web_search_20250305" }],
            "thinking": { "type": "adaptive", "display": "omitted" }, "output_config": { "effort": "low" },
        })
    };
    let hi = json!({ "role": "user", "content": "Hi" });
    let first = daemon.post("/v1/messages", request("a1", json!([hi])));
    assert_eq!(ignored(&first), "tools[].type=web_search_20250305");
    let content = &first.body["content"];
    assert_eq!(content[0]["thinking"], "");

    let result = json!([{ "type": "tool_result", "tool_use_id": content[2]["id"], "content": "no" }]);
    let turns =
        json!([hi, { "role": "assistant", "content": content }, { "role": "user", "content": result }]);
    let usage = daemon.post("/v1/messages", request("b2", turns.clone())).ok()["usage"].take();
    assert!(usage["cache_read_input_tokens"].as_u64().unwrap() > 600, "{usage}");
    let prompt = format!("(low)rain,system={rules};user=Hi;assistant=[W]L<NAV>;tool=no;1");
    assert_eq!(prompt_tokens(&daemon, "/v1/messages", request("c3", turns)), prompt.len());
}

#[test]
fn anthropic_s_turns_add_and_remove_tools() {
    let home = Home::with(&calling_parrot("rain", "city", "Oslo"), "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let snow = json!({ "type": "tool_definition", "definition": { "name": "snow", "input_schema": {} } });
    let changes = json!([
        { "type": "tool_addition", "tool": snow },
        { "type": "tool_removal", "tool": { "type": "tool_reference", "name": "hail" } },
    ]);
    let body = json!({
        "model": "tiny", "max_tokens": 1,
        "tools": [{ "name": "hail", "input_schema": {} }, { "name": "rain", "input_schema": {}, "defer_loading": true }],
        "messages": [{ "role": "user", "content": "Hi" }, { "role": "system", "content": changes }],
    });
    let notes = "The tool `snow` is available.\nThe tool `hail` is no longer available.";
    assert_eq!(
        prompt_tokens(&daemon, "/v1/messages", body),
        format!("rain,snow,user=Hi;system={notes};:").len()
    );
}

#[test]
fn serve_system_is_the_system_message_of_a_chat_without_one_and_needs_no_build() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let engine = daemon.ready("tiny")["release"].take();
    home.spec("tiny.yaml", "serve: {system: Be kind}");
    assert_eq!(daemon.ready("tiny")["release"], engine);
    let length = |messages: Value| {
        prompt_tokens(&daemon, "/v1/chat/completions", json!({ "model": "tiny", "messages": messages })) - 1
    };
    let hi = json!({ "role": "user", "content": "Hi" });
    assert_eq!(length(json!([hi])), "system=Be kind;user=Hi;:".len());
    assert_eq!(length(json!([{ "role": "developer", "content": "No" }, hi])), "system=No;user=Hi;:".len());

    // The gate's own chats get it too, and with this one they no longer fit.
    let long = "7".repeat(600);
    let cases = "validate: {prompts: [{chat: Hi, contains: HI}]}\ntarget: {sequence_length: 512}";
    home.spec("tiny.yaml", &format!("serve: {{system: '{long}'}}\n{cases}"));
    home.run(&["plan", "jobs"]).fails(1, &["validate.prompts"]);
}
