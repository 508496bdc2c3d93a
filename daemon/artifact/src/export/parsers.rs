//! Chooses vLLM's parsers for a model's tool calls and reasoning. Without them, vLLM refuses requests with tools.

use enginery_model::text::reply::ReplySyntax;
use enginery_model::text::{Template, TextProcessor, ToolSupport};

/// The parsers for calls, each with a part of the markup that only its calls have. The first that fits counts.
const CALL_PARSERS: [(&str, &str); 18] = [
    ("to=functions.", "openai"),
    ("<|tool_call>call:", "gemma4"),
    ("<seed:tool_call>", "seed_oss"),
    ("<tool_call><function=", "qwen3_coder"),
    ("<tool_call>⟨name⟩\n", "glm45"),
    ("<tool_call>⟨name⟩", "glm47"),
    ("<minimax:tool_call>", "minimax_m2"),
    ("]<]minimax[>[", "minimax_m3"),
    ("<|tool_calls_section_begin|>", "kimi_k2"),
    ("<|tool_call_start|>", "lfm2"),
    ("<｜DSML｜function_calls>", "deepseek_v32"),
    ("<｜DSML｜tool_calls>", "deepseek_v4"),
    ("<｜tool▁call▁begin｜>function", "deepseek_v3"),
    ("<｜tool▁call▁begin｜>", "deepseek_v31"),
    ("[TOOL_CALLS]", "mistral"),
    ("<|tool_call|>", "granite"),
    ("<tool_call>{", "hermes"),
    ("{\"name\": \"⟨name⟩\", \"parameters\"", "llama3_json"),
];
/// The parsers for reasoning that is not marked by `<think>`.
const REASONING_PARSERS: [(&str, &str); 4] = [
    ("<|channel|>analysis<|message|>", "openai_gptoss"),
    ("<|channel>thought", "gemma4"),
    ("<seed:think>", "seed_oss"),
    ("<mm:think>", "minimax_m3"),
];

pub fn vllm_parser_flags(text: &TextProcessor) -> Vec<String> {
    let (Some(template), Some(format)) = (&text.template, text.format()) else { return Vec::new() };
    let mut flags = Vec::new();
    // vLLM describes no tools for a template that lists none.
    if format.capabilities().tools == ToolSupport::Native
        && let Some(parser) = call_parser(&format.syntax)
    {
        flags.extend(["--enable-auto-tool-choice", "--tool-call-parser", parser]);
    }
    // vLLM does not start if a parser's tags are no tokens.
    let has_tags = format.syntax.reasoning_tags().iter().take(2).all(|tag| text.tokenizer.id(tag).is_some());
    if has_tags && let Some(parser) = reasoning_parser(&format.syntax, template) {
        flags.extend(["--reasoning-parser", parser]);
    }
    flags.into_iter().map(String::from).collect()
}

fn call_parser(syntax: &ReplySyntax) -> Option<&'static str> {
    let opener = syntax.calls.as_ref()?.openers[0].to_string().replace(">\n", ">");
    CALL_PARSERS.into_iter().find(|(markup, _)| opener.contains(markup)).map(|(_, parser)| parser)
}

fn reasoning_parser(syntax: &ReplySyntax, template: &Template) -> Option<&'static str> {
    let open = syntax.reasoning.first()?.open.to_string();
    if open != "<think>" {
        return REASONING_PARSERS.into_iter().find(|(markup, _)| open == *markup).map(|(_, parser)| parser);
    }
    // These parsers take a reply without `</think>` for reasoning, unless the request has turned reasoning off. So each
    // fits only a template that reasons when the parser expects it to.
    let usual = template.prompt_with("unused", &true.into())?;
    let with = |variable, is_on: bool| template.prompt_with(variable, &is_on.into());
    let changes_prompt = |variable, is_on| with(variable, is_on).is_some_and(|prompt| prompt != usual);
    if changes_prompt("enable_thinking", false) {
        Some("qwen3")
    } else if changes_prompt("thinking", true) {
        Some("deepseek_v3")
    } else if syntax.reasoning_opened_by(&usual).is_some() {
        Some("deepseek_r1")
    } else {
        None
    }
}
