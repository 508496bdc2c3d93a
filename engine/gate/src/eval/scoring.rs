//! Runs the user's cases on one engine.

use std::sync::Arc;

use enginery_model::Problem;
use enginery_model::text::{ChatEncoder, TextProcessor};
use enginery_runtime::{Backend, InferenceServer, Load, Request, ServerSetup};

use super::cases::{Case, Eval, Metric};
use super::evaluation::CaseScore;
use crate::decode::decode_sequence;
use crate::limits::Limits;
use crate::replies::greedy_request;
use crate::statistics::token_loss;

/// Scores every case, and calls `on_case_done` after each. The first case that cannot be scored ends the run.
pub fn score_cases(
    eval: &Eval,
    mut backend: Box<dyn Backend>,
    text: Arc<TextProcessor>,
    load: Load,
    limits: &Limits,
    on_case_done: &mut dyn FnMut(),
) -> Result<Vec<CaseScore>, Problem> {
    let encoder = limits.chat_encoder(&text)?;
    if eval.metric == Metric::Loss {
        return score_each(&eval.cases, on_case_done, |case| score_loss(case, &encoder, &mut *backend, load));
    }
    // The cases are sent one at a time, since other requests in a batch would shift the logits.
    let server = InferenceServer::start(backend, None, text.clone(), ServerSetup::plain(load))?;
    let scores = score_each(&eval.cases, on_case_done, |case| score_reply(case, &encoder, &server, eval));
    server.stop();
    scores
}

fn score_each(
    cases: &[Case],
    on_case_done: &mut dyn FnMut(),
    mut score_case: impl FnMut(&Case) -> Result<CaseScore, Problem>,
) -> Result<Vec<CaseScore>, Problem> {
    let mut scores = Vec::new();
    for case in cases {
        let result = score_case(case);
        on_case_done();
        match result {
            Ok(score) => scores.push(score),
            Err(Problem { message, hint }) => {
                return Err(Problem::new(format!("{}: {message}", case.id), hint));
            }
        }
    }
    Ok(scores)
}

fn score_reply(
    case: &Case,
    encoder: &ChatEncoder<&TextProcessor>,
    server: &InferenceServer,
    eval: &Eval,
) -> Result<CaseScore, Problem> {
    let (prompt, _) = case.encode(encoder, eval.metric)?;
    let request = Request { is_chat: case.prompt.is_none(), ..greedy_request(prompt, eval.max_new_tokens) };
    let reply = server.generate(request)?.text;
    let is_right = if eval.metric == Metric::Exact {
        reply.trim() == case.expected.trim()
    } else {
        reply.contains(&case.expected)
    };
    Ok(CaseScore { cost: if is_right { 0.0 } else { 1.0 }, weight: 1.0, reply: Some(reply) })
}

/// Computes the negative log-probability of the case's `expected` after its prompt.
fn score_loss(
    case: &Case,
    encoder: &ChatEncoder<&TextProcessor>,
    backend: &mut dyn Backend,
    load: Load,
) -> Result<CaseScore, Problem> {
    let (prompt, expected) = case.encode(encoder, Metric::Loss)?;
    let ids = [prompt.as_slice(), expected.as_slice()].concat();
    if prompt.is_empty() || expected.is_empty() || ids.len() > load.sequence_length {
        let message = format!("the case has {} tokens, and the limit is {}", ids.len(), load.sequence_length);
        return Err(Problem::new(message, "change it, or raise `target.sequence_length`"));
    }
    // Each position predicts the next token. So scoring starts at the prompt's last, and the very last is not run.
    let mut cost = 0.0;
    decode_sequence(backend, &ids[..ids.len() - 1], prompt.len() - 1, &mut |position, logits| {
        cost += token_loss(logits, ids[position + 1]);
    })?;
    if !cost.is_finite() {
        let hint = "try `weights: bfloat16` with `kv_cache: float32`";
        return Err(Problem::new("its loss is NaN or infinite", hint));
    }
    Ok(CaseScore { cost, weight: expected.len() as f64, reply: None })
}
