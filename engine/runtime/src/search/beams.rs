//! Beam search, as `transformers` does it.

use enginery_model::Problem;

use super::choice::{Hypothesis, no_token_allowed};
use super::rules::ReplyRules;
use super::sampling::Sampler;
use super::scores::token_logprobs;
use crate::{EarlyStopping, ReplyPart, TokenLogprobs};

#[derive(Clone)]
struct Beam {
    /// The sum of the tokens' scores. For a finished beam, the length penalty has been applied to the sum.
    score: f32,
    choice: Hypothesis,
    parts: Vec<ReplyPart>,
}

/// A new beam, made of a running beam and one more token.
pub struct Continuation {
    /// The index of the running beam.
    pub parent: usize,
    pub token: u32,
}

/// A continuation that competes for a place among the next beams.
struct Proposal {
    continuation: Continuation,
    score: f32,
    /// The score, plus noise if the search samples.
    selection_key: f32,
    logprobs: Option<TokenLogprobs>,
}

pub enum BeamStep {
    /// Some running beams have not had their logits yet.
    NeedsMoreLogits,
    /// These are the new running beams, in order.
    Continue(Vec<Continuation>),
    /// The search is over. These are the parts of the best replies, one reply after the other.
    Finished(Vec<ReplyPart>),
}

pub struct BeamSearch {
    sampler: Sampler,
    running: Vec<Beam>,
    /// The finished beams, with the best first.
    finished: Vec<Beam>,
    proposals: Vec<Proposal>,
    /// How many of the running beams have added their proposals.
    beams_with_logits: usize,
}

impl BeamSearch {
    pub fn new(rules: &ReplyRules) -> Self {
        Self {
            sampler: Sampler::new(&rules.request.settings, 0),
            running: vec![Beam { score: 0.0, choice: Hypothesis::new(rules), parts: Vec::new() }],
            finished: Vec::new(),
            proposals: Vec::new(),
            beams_with_logits: 0,
        }
    }

    /// Takes the logits after the running beam with the index `parent`. Once every running beam has had its logits, the
    /// search advances.
    pub fn add_logits(
        &mut self,
        rules: &ReplyRules,
        parent: usize,
        logits: &[f32],
    ) -> Result<BeamStep, Problem> {
        // With this many tokens for each beam, the search can go on even if every beam's best tokens end it.
        let min_tokens = 1 + rules.end_tokens.len().max(1);
        let max_proposals = min_tokens * rules.request.settings.beams();
        // The log-probabilities are computed once, for token 0. Another token's log-probability follows from that by
        // adding the difference between the two logits.
        let base_logprobs = match rules.request.logprobs {
            Some(top_count) => Some(token_logprobs(logits, 0, top_count)?),
            None => None,
        };
        let beam = &mut self.running[parent];
        let scores = beam.choice.next_token_scores(rules, logits)?;
        for candidate in self.sampler.beam_candidates(&scores, max_proposals, min_tokens) {
            let token = candidate.token;
            let difference = logits[token as usize] - logits[0];
            self.proposals.push(Proposal {
                continuation: Continuation { parent, token },
                score: beam.score + candidate.score,
                selection_key: beam.score + candidate.selection_key,
                logprobs: base_logprobs.clone().map(|base| TokenLogprobs {
                    token,
                    logprob: base.logprob + difference,
                    ..base
                }),
            });
        }
        self.beams_with_logits += 1;
        if self.beams_with_logits < self.running.len() {
            return Ok(BeamStep::NeedsMoreLogits);
        }
        self.advance(rules, max_proposals)
    }

    /// Turns the best proposals into the next running beams, or into finished ones.
    fn advance(&mut self, rules: &ReplyRules, max_proposals: usize) -> Result<BeamStep, Problem> {
        let width = rules.request.settings.beams();
        let mut proposals = std::mem::take(&mut self.proposals);
        proposals.sort_by(|a, b| b.selection_key.total_cmp(&a.selection_key));
        proposals.truncate(max_proposals);
        proposals.sort_by(|a, b| b.score.total_cmp(&a.score));

        let mut running = Vec::new();
        let mut continuations = Vec::new();
        for (rank, Proposal { continuation, score, logprobs, .. }) in proposals.into_iter().enumerate() {
            if running.len() == width {
                break;
            }
            let mut beam = Beam { score, ..self.running[continuation.parent].clone() };
            let part = beam.choice.push(rules, continuation.token, logprobs)?;
            let has_ended = part.finish.is_some();
            beam.parts.push(part);
            if !has_ended {
                running.push(beam);
                continuations.push(continuation);
            } else if rank < width {
                beam.score = apply_length_penalty(rules, score, beam.parts.len());
                self.finished.push(beam);
            }
        }
        self.finished.sort_by(|a, b| b.score.total_cmp(&a.score));
        self.finished.truncate(width);
        self.running = running;
        self.beams_with_logits = 0;

        if self.running.is_empty() && self.finished.is_empty() {
            return Err(no_token_allowed());
        }
        if self.may_improve(rules) {
            return Ok(BeamStep::Continue(continuations));
        }
        Ok(BeamStep::Finished(self.best_replies(rules.request.choice_count())))
    }

    /// Whether a running beam may still get among the finished ones, as far as `early_stopping` looks ahead.
    fn may_improve(&self, rules: &ReplyRules) -> bool {
        let settings = &rules.request.settings;
        let Some(best_running) = self.running.first() else { return false };
        let Some(worst_finished) = self.finished.get(settings.beams() - 1) else { return true };
        let favours_length = settings.length_penalty.is_none_or(|power| power > 0.0);
        let assumed_length = match settings.early_stopping {
            Some(EarlyStopping::Early(true)) => return false,
            Some(EarlyStopping::Never) if favours_length => rules.max_new_tokens,
            _ => best_running.parts.len(),
        };
        apply_length_penalty(rules, best_running.score, assumed_length) > worst_finished.score
    }

    /// The parts of the `count` best replies. Replies repeat if a grammar allows too few.
    fn best_replies(&self, count: usize) -> Vec<ReplyPart> {
        let mut parts = Vec::new();
        for (choice, beam) in self.finished.iter().cycle().take(count).enumerate() {
            parts.extend(beam.parts.iter().map(|part| ReplyPart { choice, ..part.clone() }));
        }
        parts
    }
}

fn apply_length_penalty(rules: &ReplyRules, score: f32, length: usize) -> f32 {
    score / (length as f32).powf(rules.request.settings.length_penalty.unwrap_or(1.0))
}
