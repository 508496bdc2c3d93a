//! Reasoning and calls through the gate and the server, on parrots.

use super::published::turn_named;
use crate::support::*;

fn published(name: &str) -> String {
    std::fs::read_to_string(&turn_named(name).path).unwrap()
}

/// A parrot that says these words after a prompt that ends in the first. Those in `<|` and `|>` are special tokens.
fn parrot_after(words: &[&str], template: &str) -> Tiny {
    let mut model = parrot::scripted(words, template);
    model.edit("tokenizer.json", |tokenizer| {
        for token in tokenizer["added_tokens"].as_array_mut().unwrap() {
            if text(&token["content"]).starts_with("<|") {
                token["special"] = true.into();
            }
        }
    });
    model
}

fn rain() -> Value {
    let properties = json!({ "city": { "type": "string" }, "days": { "type": "integer" } });
    let parameters = json!({ "type": "object", "properties": properties });
    json!([{ "type": "function", "function": { "name": "rain", "description": "Rain", "parameters": parameters } }])
}

fn ask(daemon: &Daemon, mut fields: Value) -> Value {
    fields["model"] = "tiny".into();
    fields["messages"] = json!([{ "role": "user", "content": "Hi" }]);
    daemon.post("/v1/chat/completions", fields).ok()["choices"][0].take()
}

const XML_SCRIPT: [&str; 7] = [
    "<think>\n",
    "Wet?\nYes.",
    "\n</think>\n\n",
    "Looking.\nWait.\n\n",
    "<tool_call>\n<function=rain>\n<parameter=city>\n",
    "42\n</parameter>\n<parameter=days>\n",
    "3\n</parameter>\n</function>\n</tool_call>",
];
const PROMPT_WITH_CALL: &str = "target: {sequence_length: 4096}\nvalidate: {tokens: 16, prompts: [{chat: Hi, tools: \
    [{name: rain, parameters: {properties: {city: {type: string}}}}], call: {name: rain, arguments: ARGUMENTS}}]}";

#[test]
fn xml_calls_get_their_types_and_the_gate_can_expect_one() {
    let spec = PROMPT_WITH_CALL.replace("ARGUMENTS", "{city: '42', days: 3.0}");
    let home = Home::with(&parrot_after(&XML_SCRIPT, &published("Qwen3.5-4B")), &spec);
    assert_has(home.run(&["plan", "jobs"]).ok(), &["tools, reasoning, system messages"]);
    let daemon = home.daemon();
    daemon.ready("tiny");
    let report = daemon.cli(&["report", "tiny", "--json"]).json();
    assert_eq!(report["capabilities"], json!({ "tools": "native", "reasoning": true, "system": true }));
    assert_has(&check(&report, "calls")["detail"], &["<function=", "read back whole"]);
    assert_has(&check(&report, "prompt")["detail"], &["calls `rain`"]);

    let choice = ask(&daemon, json!({ "tools": rain() }));
    assert_eq!(choice["finish_reason"], "tool_calls");
    let message = &choice["message"];
    assert_eq!([&message["reasoning_content"], &message["content"]], ["Wet?\nYes.", "Looking.\nWait."]);
    assert_eq!(message["tool_calls"][0]["function"]["arguments"], r#"{"city": "42", "days": 3}"#);

    // The stop string is in the reasoning and in the markup after it too.
    let message = ask(&daemon, json!({ "stop": "\n" }))["message"].take();
    assert_eq!([&message["reasoning_content"], &message["content"]], ["Wet?\nYes.", "Looking."]);

    home.spec("tiny.yaml", &PROMPT_WITH_CALL.replace("ARGUMENTS", "{city: 42}"));
    daemon.wait("tiny").fails(1, &["does not call `rain` with {\"city\":42}"]);
    home.spec("tiny.yaml", "validate: {prompts: [{chat: Hi, call: {name: rain}}]}");
    home.run(&["plan", "jobs"]).fails(1, &["a tool that its `tools` do not have"]);
    home.spec("tiny.yaml", "validate: {prompts: [{chat: Hi}]}");
    home.run(&["plan", "jobs"]).fails(1, &["needs `contains` or `call`"]);
}

/// It reasons in a message of its own, whose markup is special tokens.
const CHANNELS: &str = "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role != 'assistant' %}{{ m.content }}\
    {% else %}:{% if m.thinking %}<|muse|>{{ m.thinking }}<|end|><|again|>{% endif %}{% if m.tool_calls %}\
    <|to|>{{ m.tool_calls[0].function.name }}<|with|>{{ m.tool_calls[0].function.arguments | tojson }}\
    {% else %}<|say|>{{ m.content }}{% endif %}</s>{% endif %}{% endfor %}{% if add_generation_prompt %}:{% endif %}";

#[test]
fn a_budget_ends_reasoning_whose_end_is_several_special_tokens() {
    let script = ["<|muse|>", "One, ", "two.", "<|end|>", "<|again|>", "<|say|>", "Yes"];
    let home = Home::with(&parrot_after(&script, CHANNELS), "validate: {tokens: 16}");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let message = ask(&daemon, json!({}))["message"].take();
    assert_eq!([&message["reasoning_content"], &message["content"]], ["One, two.", "Yes"]);
    let message = ask(&daemon, json!({ "reasoning_effort": "none" }))["message"].take();
    assert_eq!(message, json!({ "role": "assistant", "content": "Yes" }));
}

#[test]
fn the_gate_refuses_an_engine_whose_end_token_would_cut_its_calls() {
    let template = format!("{{# <|tool_call|> #}}{{{{ tools | tojson if tools }}}}{}", tokenizer::TEMPLATE);
    let mut model = parrot_after(&["Yes", "<|tool_call|>"], &template);
    let end_tokens = json!([tokenizer::EOS, tokenizer::THINK + 2]);
    model.edit("generation_config.json", |config| config["eos_token_id"] = end_tokens);
    let home = Home::with(&model, "validate: {tokens: 16}");
    home.build().fails(1, &["calls: the calls", "an end token may stand within a call"]);
    home.spec("tiny.yaml", "validate: {tokens: 16, skip: [calls]}");
    assert_eq!(check(&home.build().json(), "calls")["ran"], "skipped");
}

#[test]
fn tools_for_a_template_without_any_are_described_and_their_calls_are_read() {
    let script = ["<tool_call>\n{\"name\": \"rain\", \"arguments\": {}", "}\n</tool_call> "];
    let home = Home::with(&parrot::scripted(&script, tokenizer::TEMPLATE), "validate: {tokens: 16}");
    assert_has(home.run(&["plan", "jobs"]).ok(), &["tools only as described in the prompt, no reasoning"]);
    let daemon = home.daemon();
    daemon.ready("tiny");
    assert_eq!(
        ask(&daemon, json!({ "tools": rain() }))["message"]["tool_calls"][0]["function"]["name"],
        "rain"
    );

    let messages = json!([{ "role": "system", "content": "Be dry." }, { "role": "user", "content": "Hi" }]);
    let reply =
        daemon.post("/tokenize", json!({ "model": "tiny", "messages": messages, "tools": rain() })).ok();
    let bytes: Vec<u8> = ids(&reply["tokens"]).into_iter().filter_map(|id| u8::try_from(id).ok()).collect();
    let parts =
        ["system=Be dry.\n\nYou can call tools.", r#"{"name":"rain","description":"Rain""#, "TOOL_NAME"];
    assert_has(String::from_utf8_lossy(&bytes), &parts);
}

#[test]
fn a_vllm_export_is_launched_with_the_parsers_for_its_template() {
    for (name, calls, reasoning) in [
        ("Qwen3.5-4B", "qwen3_coder", Some("qwen3")),
        ("Qwen-Qwen3-0.6B", "hermes", Some("qwen3")),
        ("Qwen-Qwen2.5-7B-Instruct", "hermes", None),
        ("GLM-4.6", "glm45", Some("qwen3")),
        ("MiniMax-M2", "minimax_m2", Some("deepseek_r1")),
        ("deepseek-ai-DeepSeek-V3.2", "deepseek_v32", Some("deepseek_v3")),
        ("openai-gpt-oss-120b", "openai", Some("openai_gptoss")),
        ("google-gemma-4-31B-it", "gemma4", Some("gemma4")),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama3_json", None),
    ] {
        let mut expected = vec!["--enable-auto-tool-choice", "--tool-call-parser", calls];
        expected.extend(reasoning.into_iter().flat_map(|parser| ["--reasoning-parser", parser]));
        assert_eq!(
            enginery_artifact::export::vllm_parser_flags(&turn_named(name).text_processor()),
            expected,
            "{name}"
        );
    }
    let spec = "target: {runtime: vllm, hardware: cuda, device: l4, sequence_length: 512}\n\
                validate: {tokens: 16, skip: [generation]}";
    let home = Home::with(&parrot::scripted(&["Yes"], &published("Qwen-Qwen2.5-7B-Instruct")), spec);
    home.build().ok();
    assert_has(
        read_json(home.path("out/launch.json"))["launch"].take(),
        &[r#""--tool-call-parser","hermes""#],
    );
}
