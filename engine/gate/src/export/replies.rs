//! The checks on an export's replies, which come from its runtime's server or else from the simulation.

use std::time::Instant;

use enginery_model::text::{Message, TemplateDate, TextProcessor};
use enginery_model::{Files, Problem, Result};

use super::endpoint::RuntimeEndpoint;
use super::probes::{NextTokenProbes, detokenize, likeliest_tokens};
use super::ranks::Ranks;
use crate::check::{Check, CheckName, into_problem};
use crate::limits::{Limits, Skip};
use crate::prompts::PromptCheck;
use crate::replies::{PLAIN_PROMPT, check_reply_contains, check_reply_is_not_blank, generation_prompt};
use crate::setup::GateSetup;
use crate::verdict::Verdict;
use crate::{speed, turns};

/// Gives the reply to a prompt, of at most so many tokens.
type Generate<'a> = &'a dyn Fn(&PromptCheck, u32) -> Result<String, Problem>;

impl NextTokenProbes {
    /// Runs the checks that need the runtime's server, for an engine that has passed all others. Returns the refusal
    /// if one fails.
    pub fn verify_server(
        &self,
        server: &dyn RuntimeEndpoint,
        setup: GateSetup,
        vocabulary: usize,
    ) -> Result<Option<Problem>> {
        let text =
            TextProcessor::load(&Files::in_folder(setup.engine)?, None)?.truncated_to_embedding(vocabulary);
        let mut verdict = Verdict::new(setup.limits);
        add_server_checks(server, &text, self, &setup, &mut verdict);
        verdict.passed = !verdict.has_failure();
        Ok(verdict.refusal())
    }
}

/// Adds `conversion`, `generation`, `prompt`, `turns` and `speed`, with replies from the runtime's server.
pub fn add_server_checks(
    server: &dyn RuntimeEndpoint,
    text: &TextProcessor,
    probes: &NextTokenProbes,
    setup: &GateSetup,
    verdict: &mut Verdict,
) {
    let limits = setup.limits;
    if limits.applies(Skip::Conversion) {
        verdict.replace(Check::or_failed(CheckName::Conversion, probes.check_conversion(server, text)));
    }
    let generate = |prompt: &PromptCheck, max_tokens| request_reply(server, text, limits, prompt, max_tokens);
    for check in check_replies(text, setup, &generate) {
        verdict.add(check);
    }
    turns::add_check(text, limits, verdict, || turns::check_export(text, setup.engine));
    if limits.applies(Skip::Speed) {
        verdict.add_speed(Check::or_failed(CheckName::Speed, check_speed(server, text, setup)));
    }
}

/// Adds `generation`, `prompt` and `turns`, with replies from the simulation. The other checks need a server.
pub fn add_simulated_checks(ranks: &Ranks, text: &TextProcessor, setup: &GateSetup, verdict: &mut Verdict) {
    let limits = setup.limits;
    let generate = |prompt: &PromptCheck, max_tokens| {
        simulate_reply(ranks, text, limits, prompt, max_tokens).map_err(into_problem)
    };
    for check in check_replies(text, setup, &generate) {
        verdict.add(check.in_simulation());
    }
    turns::add_check(text, limits, verdict, || turns::check_export(text, setup.engine));

    let reason = "the runtime's server has not run the engine";
    if limits.min_tokens_per_second.is_some() {
        let hint = "name the runtime under `tools` in the daemon's config, or remove `validate.min_tokens_per_second`";
        verdict.add(Check::failed(CheckName::Speed, reason, hint).in_simulation());
    }
    verdict.skip_missing(&[CheckName::Conversion, CheckName::Speed], reason);
}

/// Makes the check `generation`, and a check `prompt` for each of the spec's prompts.
fn check_replies(text: &TextProcessor, setup: &GateSetup, generate: Generate) -> Vec<Check> {
    let limits = setup.limits;
    let sequence_length = setup.load.sequence_length;
    let reply_to = |prompt: &PromptCheck| {
        require_no_special_token(prompt, text, limits)?;
        let free_positions = sequence_length.saturating_sub(prompt.encode(text, limits)?.len());
        generate(prompt, prompt.max_reply_tokens().min(free_positions as u32))
    };

    let mut checks = Vec::new();
    if limits.applies(Skip::Generation) {
        let reply = reply_to(&generation_prompt(text, sequence_length, limits));
        let check = reply.map(|reply| check_reply_is_not_blank(&reply, setup.load));
        checks.push(Check::or_failed(CheckName::Generation, check));
    }
    for prompt in &limits.prompts {
        let check = reply_to(prompt).map(|reply| check_reply_contains(prompt, &reply));
        checks.push(Check::or_failed(CheckName::Prompt, check));
    }
    checks
}

/// A vendor's server cannot take a special token's spelling as text, so the daemon refuses such a chat.
fn require_no_special_token(
    prompt: &PromptCheck,
    text: &TextProcessor,
    limits: &Limits,
) -> Result<(), Problem> {
    let Some(question) = &prompt.chat else { return Ok(()) };
    let encoder = limits.chat_encoder(text)?;
    let rendered = prompt.render(text, limits)?;
    let Some(token) = encoder.spelled_by_client(&rendered) else { return Ok(()) };
    Err(Problem::new(
        format!(
            "the chat {question:?} spells the special token `{token}`, which this runtime cannot take as text"
        ),
        "remove it, or set `serve.special_tokens: parse` if all clients and their texts are trusted",
    ))
}

/// Gets a reply from the server. For a chat, the server must make as many tokens of it as the model's template does.
fn request_reply(
    server: &dyn RuntimeEndpoint,
    text: &TextProcessor,
    limits: &Limits,
    prompt: &PromptCheck,
    max_tokens: u32,
) -> Result<String, Problem> {
    let Some(question) = &prompt.chat else {
        return Ok(server.complete(&prompt.encode(text, limits)?, max_tokens, false)?.text);
    };
    let expected_tokens = text.chat_prompt(&[Message::new("user", question)], TemplateDate::Today)?.len();
    let reply = server.chat(question, max_tokens)?;
    if reply.prompt_tokens != expected_tokens {
        return Err(Problem::new(
            format!(
                "the runtime makes {} tokens of the chat {question:?}, but the model's template {expected_tokens}",
                reply.prompt_tokens
            ),
            "it reads the tokenizer or the template otherwise: try another version of it, or `model.chat_template`",
        ));
    }
    Ok(reply.text)
}

/// Generates a greedy reply on the reference.
fn simulate_reply(
    ranks: &Ranks,
    text: &TextProcessor,
    limits: &Limits,
    prompt: &PromptCheck,
    max_tokens: u32,
) -> Result<String> {
    let simulation = ranks.simulation();
    let mut ids = prompt.encode(text, limits)?;
    let prompt_length = ids.len();
    let mut reply = String::new();
    for _ in 0..max_tokens {
        let states = simulation.states(&[&ids], &mut |_| ())?.concat();
        let logits = simulation.logits(&states[states.len() - ranks.model.hidden..])?;
        let unpadded_logits = &logits[..text.tokenizer.size().min(logits.len())];
        let token = likeliest_tokens(unpadded_logits, 1)[0];
        if text.generation.end_tokens.contains(&token) {
            break;
        }
        ids.push(token);
        reply = detokenize(text, &ids[prompt_length..]);
        // The reference has no KV cache and so is slow. The reply ends as soon as it would pass its check.
        if !reply.trim().is_empty() && reply.contains(prompt.expected_text()) {
            break;
        }
    }
    Ok(reply)
}

fn check_speed(
    server: &dyn RuntimeEndpoint,
    text: &TextProcessor,
    setup: &GateSetup,
) -> Result<Check, Problem> {
    let prompt = text.tokenizer.encode_prompt(PLAIN_PROMPT)?;
    let max_tokens = speed::TIMED_TOKENS.min(setup.load.sequence_length as u32 - 1);
    let start = Instant::now();
    // The prompt has one token, so that all the time is spent on decoding.
    let reply = server.complete(&prompt[..1], max_tokens, true)?;
    Ok(speed::check_rate(reply.completion_tokens, start.elapsed(), setup.limits))
}
