//! One reply as it grows.

use enginery_model::Problem;

use super::decoding::DecodingState;
use super::grammar::GrammarMatcher;
use super::penalties;
use super::rules::ReplyRules;
use super::sampling::Sampler;
use super::scores::{log_sum_exp, require_finite, token_logprobs};
use super::text_stream::TextStream;
use crate::{FinishReason, ReplyPart, Request, TokenLogprobs};

/// One of a request's replies, or one beam.
#[derive(Clone)]
pub struct Hypothesis {
    pub tokens: Vec<u32>,
    text: TextStream,
    matcher: Option<GrammarMatcher>,
}

impl Hypothesis {
    pub fn new(rules: &ReplyRules) -> Self {
        let mut stops = rules.checkpoint_stop_strings().to_vec();
        if rules.request.is_chat && !rules.request.ignore_eos {
            stops.extend_from_slice(&rules.text.ends.texts);
        }
        let answer_stops = rules.request.settings.stop.clone().unwrap_or_default();
        // Following the reasoning takes time, and only these two settings need it.
        let needs_finder = !answer_stops.is_empty() || rules.request.reasoning_budget.is_some();
        let finder = if needs_finder { rules.request.answer_finder.clone() } else { None };
        Self {
            tokens: Vec::new(),
            text: TextStream::new(stops, answer_stops, finder),
            matcher: rules.matcher.clone(),
        }
    }

    /// Applies all rules to the logits for the next token. For beams, it first turns them into log-probabilities.
    pub fn next_token_scores(&mut self, rules: &ReplyRules, logits: &[f32]) -> Result<Vec<f32>, Problem> {
        require_finite(logits)?;
        let Request { settings, prompt, .. } = &rules.request;
        let mut scores = logits.to_vec();
        if settings.beams() > 1 {
            let normalizer = log_sum_exp(logits);
            for score in &mut scores {
                *score -= normalizer;
            }
        }
        rules.vocabulary.apply(&mut scores);
        let state = DecodingState { rules, reply: &self.tokens };
        state.apply_before_penalties(&mut scores);
        penalties::apply(settings, prompt, &self.tokens, &mut scores);
        state.apply_after_penalties(&mut scores);
        if let Some(budget) = &rules.request.reasoning_budget
            && self.text.is_in_reasoning()
            && let Some(token) = budget.forced_token(&self.tokens)
        {
            scores.fill(f32::NEG_INFINITY);
            if let Some(score) = scores.get_mut(token as usize) {
                *score = 0.0;
            }
        } else if let Some(matcher) = &mut self.matcher {
            matcher.mask(&mut scores, &rules.end_tokens)?;
        }
        Ok(scores)
    }

    /// Samples the next token, and adds it to the reply.
    pub fn sample(
        &mut self,
        rules: &ReplyRules,
        sampler: &mut Sampler,
        logits: &[f32],
    ) -> Result<ReplyPart, Problem> {
        let scores = self.next_token_scores(rules, logits)?;
        let token = sampler.choose(&scores).ok_or_else(no_token_allowed)?;
        let logprobs = match rules.request.logprobs {
            Some(top_count) => Some(token_logprobs(logits, token, top_count)?),
            None => None,
        };
        self.push(rules, token, logprobs)
    }

    /// Adds a token to the reply. The caller sets the result's `choice`.
    pub fn push(
        &mut self,
        rules: &ReplyRules,
        token: u32,
        logprobs: Option<TokenLogprobs>,
    ) -> Result<ReplyPart, Problem> {
        let is_forced_end = DecodingState { rules, reply: &self.tokens }.must_end_now();
        self.tokens.push(token);
        let is_end_token = rules.end_tokens.contains(&token);
        let mut text = String::new();
        if !is_end_token && let Some(piece) = rules.text.tokenizer.piece(token) {
            let shows_spelling = rules.request.visible_special_tokens.contains(&token);
            text = self.text.push(if shows_spelling { piece.spelling.as_bytes() } else { &piece.bytes });
            if let Some(matcher) = &mut self.matcher {
                matcher.advance(token)?;
            }
        }
        let finish =
            if is_forced_end { Some(FinishReason::Length) } else { self.finish_reason(rules, is_end_token) };
        if finish.is_some() {
            text += &self.text.flush();
        }
        Ok(ReplyPart { choice: 0, text, logprobs, finish })
    }

    /// Ends the reply, and returns the text that it has held back.
    pub fn withheld_text(mut self) -> String {
        self.text.flush()
    }

    /// Why the reply ends with its last token, if it does.
    fn finish_reason(&self, rules: &ReplyRules, is_end_token: bool) -> Option<FinishReason> {
        if is_end_token || self.matcher.as_ref().is_some_and(GrammarMatcher::is_complete) {
            return Some(FinishReason::EndToken);
        }
        if let Some(stop) = &self.text.matched_stop {
            // To a client, a stop string of the checkpoint or its template is the model's own end.
            let is_from_request =
                rules.request.settings.stop.as_ref().is_some_and(|stops| stops.contains(stop));
            return Some(if is_from_request {
                FinishReason::StopText(stop.clone())
            } else {
                FinishReason::EndToken
            });
        }
        let state = DecodingState { rules, reply: &self.tokens };
        if state.completes_stop_string() {
            return Some(FinishReason::EndToken);
        }
        if self.tokens.len() >= rules.max_new_tokens { Some(FinishReason::Length) } else { None }
    }
}

/// The error for settings that ban every token. It is the only failure of a reply that is the request's fault.
pub fn no_token_allowed() -> Problem {
    Problem::new(
        "the settings allow no further token",
        "leave out `no_repeat_ngram_size` or the output's format",
    )
}
