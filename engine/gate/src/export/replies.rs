//! An export's replies: from its runtime's server, or else from the simulation.

use std::time::Instant;

use enginery_model::text::{Date, Message, PieceKind, Text};
use enginery_model::{Files, Problem, Result};
use enginery_reference::Reference;
use serde::{Deserialize, Serialize};

use super::ranks::Ranks;
use crate::behaviour::{self, OPENING, SPEED_TOKENS};
use crate::{Check, Limits, Name, Prompt, Ran, Skip, Trial, Verdict, turns};

/// The server's next token after so many starts of a text is held to the simulation's.
const PROBES: usize = 32;
/// Kernels round otherwise than the reference, so any of the few likeliest tokens within so many nats will do.
const CANDIDATES: usize = 5;
const MARGIN: f32 = 1.0;
const MIN_AGREEMENT: f64 = 0.9;
const NO_SERVER: &str = "the runtime's server has not run the engine";

/// A runtime's OpenAI server, asked for greedy replies.
pub trait Endpoint {
    fn complete(&self, prompt: &[u32], tokens: u32, ignore_eos: bool) -> Result<Reply, Problem>;
    fn chat(&self, question: &str, tokens: u32) -> Result<Reply, Problem>;
}

pub struct Reply {
    pub text: String,
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
}

/// Prompts, each with the tokens that may follow it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Choices(Vec<(Vec<u32>, Vec<u32>)>);

/// From the likeliest.
fn ranked(logits: &[f32], count: usize) -> Vec<u32> {
    let mut all: Vec<u32> = (0..logits.len() as u32).collect();
    all.sort_by(|a, b| logits[*b as usize].total_cmp(&logits[*a as usize]));
    all.truncate(count);
    all
}

impl Choices {
    /// `logits` has a row for each of `ids`.
    pub fn of(logits: &[f32], ids: &[u32]) -> Self {
        let rows =
            logits.chunks(logits.len() / ids.len()).zip(1..ids.len()).step_by(ids.len().div_ceil(PROBES));
        let choices = rows.map(|(row, length)| {
            let mut best = ranked(row, CANDIDATES);
            let least = row[best[0] as usize] - MARGIN;
            best.retain(|token| row[*token as usize] >= least);
            (ids[..length].to_vec(), best)
        });
        Self(choices.collect())
    }

    /// The checks that need the runtime, on an engine that has passed all others. Gives the refusal, if there is one.
    pub fn hold(&self, server: &dyn Endpoint, trial: Trial, vocabulary: usize) -> Result<Option<Problem>> {
        let text = Text::load(&Files::in_folder(trial.engine)?, None)?.fitted(vocabulary);
        let mut verdict = Verdict::new(trial.limits);
        on_runtime(server, &text, self, trial, &mut verdict);
        verdict.passed = !verdict.has_failure();
        Ok(verdict.refusal())
    }

    fn check(&self, server: &dyn Endpoint, text: &Text) -> Result<Check, Problem> {
        // Servers differ in a first space, and in what they make of a part of a character.
        let plain = |text: &str| text.replace('\u{fffd}', "").trim().to_owned();
        let mut agreed = 0;
        for (prompt, tokens) in &self.0 {
            let reply = plain(&server.complete(prompt, 1, false)?.text);
            agreed += usize::from(tokens.iter().any(|token| plain(&spell(text, &[*token])) == reply));
        }
        Ok(Check::at_least(
            Name::Conversion,
            "the share of the runtime's next tokens that are among the simulation's likeliest",
            agreed as f64 / self.0.len() as f64,
            MIN_AGREEMENT,
            "the runtime computes another model than its files hold: try another version of it, or another `quantization`",
        ))
    }
}

fn spell(text: &Text, ids: &[u32]) -> String {
    let shown = ids
        .iter()
        .filter_map(|id| text.tokenizer.piece(*id))
        .filter(|piece| piece.kind != PieceKind::Special);
    String::from_utf8_lossy(&shown.flat_map(|piece| piece.bytes.clone()).collect::<Vec<_>>()).into_owned()
}

/// A vendor's server cannot take a special token's spelling as text, so the daemon refuses such a chat.
fn require_no_special_token(prompt: &Prompt, text: &Text, limits: &Limits) -> Result<(), Problem> {
    let Some(question) = &prompt.chat else { return Ok(()) };
    let encoder = limits.chat_encoder(text)?;
    let written = encoder.write_served(&[Message::new("user", question)], Date::Fixed)?;
    match encoder.spelled_by_client(&written) {
        Some(token) => Err(Problem::new(
            format!(
                "the chat {question:?} spells the special token `{token}`, which this runtime cannot take as text"
            ),
            "remove it, or set `serve.special_tokens: parse` if all clients and their texts are trusted",
        )),
        None => Ok(()),
    }
}

/// `ask` gives the reply to a prompt, of at most so many tokens.
fn converse(text: &Text, trial: Trial, ask: &dyn Fn(&Prompt, u32) -> Result<String, Problem>) -> Vec<Check> {
    let length = trial.load.sequence_length;
    let ask = |prompt: &Prompt| {
        require_no_special_token(prompt, text, trial.limits)?;
        let room = length.saturating_sub(prompt.ids(text, trial.limits)?.len()) as u32;
        ask(prompt, prompt.limit().min(room))
    };
    let spoken = trial.limits.applies(Skip::Generation).then(|| {
        let spoken = ask(&behaviour::greeting(text, length, trial.limits))
            .map(|reply| behaviour::spoken(&reply, trial.load));
        behaviour::or_failed(Name::Generation, spoken)
    });
    let answered = |prompt| {
        behaviour::or_failed(Name::Prompt, ask(prompt).map(|reply| behaviour::answered(prompt, &reply)))
    };
    spoken.into_iter().chain(trial.limits.prompts.iter().map(answered)).collect()
}

pub fn on_runtime(
    server: &dyn Endpoint,
    text: &Text,
    choices: &Choices,
    trial: Trial,
    verdict: &mut Verdict,
) {
    if trial.limits.applies(Skip::Conversion) {
        verdict.replace(behaviour::or_failed(Name::Conversion, choices.check(server, text)));
    }
    let ask = |prompt: &Prompt, tokens| {
        let Some(question) = &prompt.chat else {
            return Ok(server.complete(&prompt.ids(text, trial.limits)?, tokens, false)?.text);
        };
        let expected = text.chat_prompt(&[Message::new("user", question)], Date::Today)?.len();
        match server.chat(question, tokens)? {
            reply if reply.prompt_tokens == expected => Ok(reply.text),
            Reply { prompt_tokens, .. } => Err(Problem::new(
                format!(
                    "the runtime makes {prompt_tokens} tokens of the chat {question:?}, but the model's template {expected}"
                ),
                "it reads the tokenizer or the template otherwise: try another version of it, or `model.chat_template`",
            )),
        }
    };
    converse(text, trial, &ask).into_iter().for_each(|check| verdict.add(check));
    turns::add_check(text, trial.limits, verdict, || turns::exported(text, trial.engine));
    if trial.limits.applies(Skip::Speed) {
        let speed = || {
            let (prompt, start) = (text.tokenizer.encode_prompt(OPENING)?, Instant::now());
            let tokens = SPEED_TOKENS.min(trial.load.sequence_length as u32 - 1);
            let count = server.complete(&prompt[..1], tokens, true)?.completion_tokens;
            Ok(behaviour::rate(
                count as f64 / start.elapsed().as_secs_f64(),
                trial.limits.min_tokens_per_second,
            ))
        };
        let check = behaviour::or_failed(Name::Speed, speed());
        verdict.figures.tokens_per_second = check.value;
        verdict.add(check);
    }
}

pub fn simulated(ranks: &Ranks, text: &Text, trial: Trial, verdict: &mut Verdict) {
    let simulation = Reference::probed(ranks, ranks);
    // The reference has no KV cache, so a reply ends as soon as it has passed.
    let reply = |prompt: &Prompt, tokens: u32| -> Result<String> {
        let mut ids = prompt.ids(text, trial.limits)?;
        let (start, mut reply) = (ids.len(), String::new());
        while ids.len() < start + tokens as usize
            && (reply.trim().is_empty() || !reply.contains(&prompt.contains))
        {
            let states = simulation.states(&[&ids], &mut |_| ())?.concat();
            let logits = simulation.logits(&states[states.len() - ranks.model.hidden..])?;
            let token = ranked(&logits[..text.tokenizer.size().min(logits.len())], 1)[0];
            if text.generation.end_tokens.contains(&token) {
                break;
            }
            ids.push(token);
            reply = spell(text, &ids[start..]);
        }
        Ok(reply)
    };
    let ask =
        |prompt: &Prompt, tokens| reply(prompt, tokens).map_err(|error| Vec::from(error).swap_remove(0));
    converse(text, trial, &ask)
        .into_iter()
        .for_each(|check| verdict.add(Check { ran: Ran::Simulation, ..check }));
    turns::add_check(text, trial.limits, verdict, || turns::exported(text, trial.engine));
    if trial.limits.min_tokens_per_second.is_some() {
        let hint = "name the runtime under `tools` in the daemon's config, or remove `validate.min_tokens_per_second`";
        verdict.add(Check { ran: Ran::Simulation, ..Check::new(Name::Speed, false, NO_SERVER, hint) });
    }
    verdict.skip_if(true, &[Name::Conversion, Name::Speed], NO_SERVER);
}
