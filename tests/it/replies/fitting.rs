//! A history that was made with one model goes on with another, and nothing in it is lost.

use enginery_model::text::prompt::{PromptRenderer, messages_of};
use enginery_model::text::{Chat, ChatEncoder, TemplateDate, TextProcessor};

use super::published::{Turn, published_turns, turn_named};
use crate::support::*;

fn history() -> Value {
    let call = |id: &str, name: &str, key: &str, value: &str| json!({ "id": id, "type": "function", "function": { "name": name, "arguments": { key: value } } });
    let calls =
        [call("toolu_01", "write_note", "text", "robin"), call("toolu_02", "write_note", "text", "siskin")];
    json!([
        { "role": "system", "content": "albatross" },
        { "role": "user", "content": "bittern" },
        { "role": "assistant", "content": "curlew", "reasoning_content": "dipper", "tool_calls": calls },
        { "role": "tool", "tool_call_id": "toolu_01", "content": "egret" },
        { "role": "tool", "tool_call_id": "toolu_02", "content": "fulmar" },
        { "role": "assistant", "content": "gannet" },
        { "role": "system", "content": "heron" },
        { "role": "user", "content": "ibis" },
        {
            "role": "assistant", "content": "", "reasoning_content": "jackdaw",
            "tool_calls": [call("call_3", "write_note", "text", "twite")],
        },
        { "role": "tool", "tool_call_id": "call_3", "content": "kestrel" },
    ])
}

fn prompt(text: &TextProcessor, turn: &Turn, messages: Value, is_enabled: Option<bool>) -> Option<String> {
    let format = text.format().unwrap();
    let variables = format.controls.variables(is_enabled, None);
    let chat = Chat { messages, tools: turn.tools.clone().into(), generation_prompt: true, variables };
    let messages = messages_of(&chat);
    let (renderer, _) =
        PromptRenderer::for_chat(text, &format.fit, &chat, messages, false, TemplateDate::Fixed).ok()?;
    Some(renderer.render_prompt(&ChatEncoder::new(text).unwrap(), &chat, messages).ok()?.text)
}

#[test]
fn every_published_template_gets_all_messages_calls_tools_and_the_current_reasoning() {
    let words =
        "albatross bittern curlew robin siskin egret fulmar gannet heron ibis twite kestrel find_notes";
    let mut losses = Vec::new();
    for turn in published_turns() {
        let text = turn.text_processor();
        let prompt = prompt(&text, turn, history(), Some(true)).unwrap_or_default();
        let mut expected: Vec<&str> = words.split(' ').collect();
        if text.format().unwrap().capabilities().reasoning {
            expected.push("jackdaw");
        }
        expected.retain(|word| !prompt.contains(word));
        if !expected.is_empty() {
            losses.push(format!(
                "{}: {}",
                turn.name,
                if prompt.is_empty() { "all".into() } else { expected.join(" ") }
            ));
        }
    }
    let expected = [
        // These templates cut earlier reasoning out on purpose.
        "Apriel-1.6-15b-Thinker-fixed: jackdaw",
        "NVIDIA-Nemotron-Nano-v2: jackdaw",
        "Qwen-QwQ-32B: jackdaw",
        "deepseek-ai-DeepSeek-R1-Distill-Llama-8B: jackdaw",
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B: jackdaw",
        // This one renders no chat without variables of its own.
        "fireworks-ai-llama-3-firefunction-v2: all",
        "llm-jp-llm-jp-4.1-8b-thinking: jackdaw",
    ];
    assert_eq!(losses, expected);
}

#[test]
fn calls_ids_and_reasoning_get_the_form_that_each_template_reads() {
    for (name, parts) in [
        // It writes one call in a message, and reads reasoning from `thinking`.
        (
            "openai-gpt-oss-120b",
            &["egret\"<|end|><|start|>assistant to=functions.write_note", "<|message|>jackdaw"][..],
        ),
        ("meetkai-functionary-medium-v3.2", &[">>>write_note\n{\"text\":\"twite\"}"]),
        ("mistralai-Ministral-3-14B-Reasoning-2512", &["[THINK]\njackdaw\n[/THINK]"]),
        (
            "deepseek-ai-DeepSeek-V3.1",
            &["You can call tools.", "<｜tool▁call▁begin｜>TOOL_NAME<｜tool▁sep｜>"],
        ),
    ] {
        let turn = turn_named(name);
        assert_has(prompt(&turn.text_processor(), turn, history(), None).unwrap(), parts);
    }
}

#[test]
fn reasoning_is_turned_on_and_off_by_each_template_s_own_variables() {
    let question = json!([{ "role": "user", "content": "Hi" }]);
    for name in ["Qwen3.5-4B", "deepseek-ai-DeepSeek-V3.1", "tencent-Hy3", "MiniMax-M3", "Kimi-K3"] {
        let turn = turn_named(name);
        let text = turn.text_processor();
        for is_enabled in [true, false] {
            let prompt = prompt(&text, turn, question.clone(), Some(is_enabled)).unwrap();
            let is_opened = text.format().unwrap().syntax.reasoning_opened_by(&prompt).is_some();
            assert_eq!(is_opened, is_enabled, "{name}");
        }
    }
    for (name, wanted, variable, given) in [
        ("openai-gpt-oss-120b", "max", "reasoning_effort", "high"),
        ("deepseek-ai-DeepSeek-V4", "max", "reasoning_effort", "max"),
        ("Kimi-K3", "medium", "thinking_effort", "low"),
    ] {
        let variables =
            turn_named(name).text_processor().format().unwrap().controls.variables(None, Some(wanted));
        assert_eq!(variables[variable], given, "{name}");
    }
}
