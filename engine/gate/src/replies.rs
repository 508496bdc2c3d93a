//! The checks on greedy replies: `generation` wants any reply, and `prompt` wants one that contains the user's text or call.

use enginery_model::Problem;
use enginery_model::text::TextProcessor;
use enginery_model::text::reply::{ReplyParser, ReplyShape};
use enginery_runtime::{Generation, InferenceServer, Load, Request};

use crate::check::{Check, CheckName};
use crate::limits::Limits;
use crate::prompts::PromptCheck;

const GREETING: &str = "Say hello.";
/// A text to continue, where no chat can be sent.
pub const PLAIN_PROMPT: &str = "The town stands where";
const PROMPT_HINT: &str = "use more bits in `quantization`, or correct `validate.prompts`";
const GENERATION_TOKENS: u32 = 24;
/// The greeting is sent as a chat only if the context leaves this many tokens for the reply.
const MIN_REPLY_TOKENS: usize = 8;

pub fn greedy_request(prompt: Vec<u32>, max_new_tokens: u32) -> Request {
    let settings = Generation {
        temperature: Some(0.0),
        num_beams: Some(1),
        max_new_tokens: Some(max_new_tokens),
        ..Generation::default()
    };
    Request { prompt, settings, ..Request::default() }
}

/// Returns the prompt of the check `generation`: a chat if the model can take one, and otherwise a plain text.
pub fn generation_prompt(text: &TextProcessor, sequence_length: usize, limits: &Limits) -> PromptCheck {
    let chat = PromptCheck {
        chat: Some(GREETING.into()),
        max_new_tokens: Some(GENERATION_TOKENS),
        ..PromptCheck::default()
    };
    // A chat that the template refuses is sent all the same, so that the check fails with that error.
    let is_too_long = |ids: Vec<u32>| ids.len() + MIN_REPLY_TOKENS > sequence_length;
    if text.template.is_none() || chat.encode(text, limits).is_ok_and(is_too_long) {
        return PromptCheck { chat: None, prompt: Some(PLAIN_PROMPT.into()), ..chat };
    }
    chat
}

pub fn check_generation(server: &InferenceServer, limits: &Limits) -> Result<Check, Problem> {
    let prompt = generation_prompt(&server.text, server.load.sequence_length, limits);
    let reply = generate_reply(server, &prompt, limits, Vec::new())?;
    Ok(check_reply_is_not_blank(&reply, server.load))
}

pub fn check_prompt(
    server: &InferenceServer,
    prompt: &PromptCheck,
    limits: &Limits,
) -> Result<Check, Problem> {
    let (Some(expected), Some(format)) = (&prompt.call, server.text.format()) else {
        return Ok(check_reply_contains(prompt, &generate_reply(server, prompt, limits, Vec::new())?));
    };
    let rendered = prompt.render(&server.text, limits)?;
    let shape = ReplyShape {
        tools: prompt.callable_tools(),
        ..ReplyShape::after_prompt(format.syntax.clone(), &rendered.text)
    };
    let reply = generate_reply(server, prompt, limits, shape.markup_tokens(&server.text.tokenizer))?;
    if !reply.contains(prompt.expected_text()) {
        return Ok(check_reply_contains(prompt, &reply));
    }
    let calls = ReplyParser::new(shape, false).parse_whole(&reply).calls;
    let passed = calls.iter().any(|call| expected.is_met_by(call));
    let verb = if passed { "calls" } else { "does not call" };
    let arguments = serde_json::json!(expected.arguments);
    let detail = format!(
        "the reply to {:?} {verb} `{}` with {arguments}: {reply:?}",
        prompt.question(),
        expected.name
    );
    Ok(Check::new(CheckName::Prompt, passed, detail, PROMPT_HINT))
}

fn generate_reply(
    server: &InferenceServer,
    prompt: &PromptCheck,
    limits: &Limits,
    visible_special_tokens: Vec<u32>,
) -> Result<String, Problem> {
    let request = greedy_request(prompt.encode(&server.text, limits)?, prompt.max_reply_tokens());
    let reply =
        server.generate(Request { is_chat: prompt.chat.is_some(), visible_special_tokens, ..request })?;
    Ok(reply.text)
}

pub fn check_reply_is_not_blank(reply: &str, load: Load) -> Check {
    let hint = "the model ends at once or says nothing: check its chat template and its end tokens";
    let detail = format!("with the {} KV cache, the reply is {reply:?}", load.kv_cache);
    Check::new(CheckName::Generation, !reply.trim().is_empty(), detail, hint)
}

pub fn check_reply_contains(prompt: &PromptCheck, reply: &str) -> Check {
    let passed = reply.contains(prompt.expected_text());
    let verb = if passed { "contains" } else { "lacks" };
    let detail =
        format!("the reply to {:?} {verb} {:?}: {reply:?}", prompt.question(), prompt.expected_text());
    Check::new(CheckName::Prompt, passed, detail, PROMPT_HINT)
}
