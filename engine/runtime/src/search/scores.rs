//! Passes over a whole row of logits. None of them sorts the row, which would be slow.

use std::cmp::Ordering;

use enginery_model::Problem;
use enginery_model::text::Tokenizer;

use crate::{ScoredToken, TokenLogprobs};

const SIMD_LANES: usize = 16;
/// A million tokens whose logits are this far below the highest together hold too little probability to change the
/// likeliest token's in an f32.
pub const NEGLIGIBLE_LOGIT_GAP: f32 = 32.0;

/// A token that may be chosen.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Candidate {
    /// This is the token's score at first. The sampler turns it into a weight, proportional to the probability.
    pub value: f32,
    pub token: u32,
}

/// Rules out the ids that have a row in the model's embedding, but no token in the tokenizer.
pub struct VocabularyMask {
    size: usize,
    /// The ids below `size` that have no token.
    unused_ids: Vec<usize>,
}

impl VocabularyMask {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        let size = tokenizer.size();
        let unused_ids = (0..size).filter(|id| tokenizer.piece(*id as u32).is_none()).collect();
        Self { size, unused_ids }
    }

    /// Resizes the scores to the vocabulary, and bans the unused ids within it.
    pub fn apply(&self, scores: &mut Vec<f32>) {
        scores.resize(self.size, f32::NEG_INFINITY);
        for id in &self.unused_ids {
            scores[*id] = f32::NEG_INFINITY;
        }
    }
}

pub fn require_finite(logits: &[f32]) -> Result<(), Problem> {
    // Unlike `all`, a fold has no early exit, so it vectorizes.
    if logits.iter().fold(true, |all_finite, logit| all_finite & logit.is_finite()) {
        return Ok(());
    }
    let hint = "build it at a higher precision, or with `kv_cache: float32`";
    Err(Problem::new("the engine gave a NaN or infinite logit", hint))
}

pub fn max_score(scores: &[f32]) -> f32 {
    let (chunks, rest) = scores.as_chunks::<SIMD_LANES>();
    let mut maxima = [f32::NEG_INFINITY; SIMD_LANES];
    for chunk in chunks {
        for (maximum, score) in maxima.iter_mut().zip(chunk) {
            *maximum = if *score > *maximum { *score } else { *maximum };
        }
    }
    maxima.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// The logarithm of softmax's denominator. Subtracting it from a logit gives the log-probability.
pub fn log_sum_exp(logits: &[f32]) -> f32 {
    let maximum = max_score(logits);
    let significant = logits.iter().filter(|logit| **logit > maximum - NEGLIGIBLE_LOGIT_GAP);
    let sum: f64 = significant.map(|logit| f64::from((logit - maximum).exp())).sum();
    maximum + sum.ln() as f32
}

/// The sum over candidates whose values are weights.
pub fn total_weight(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.value)).sum()
}

/// Orders by descending value, and then by ascending id.
pub fn likeliest_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.value.total_cmp(&a.value).then(a.token.cmp(&b.token))
}

/// The `count` tokens with the highest scores above `floor`, in no order.
pub fn top_candidates(scores: &[f32], count: usize, mut floor: f32) -> Vec<Candidate> {
    let buffer_size = count.saturating_mul(2).saturating_add(SIMD_LANES);
    let mut candidates = Vec::new();
    for (score, token) in scores.iter().zip(0..) {
        if *score > floor {
            candidates.push(Candidate { value: *score, token });
            if candidates.len() > buffer_size {
                floor = keep_best(&mut candidates, count);
            }
        }
    }
    if candidates.len() > count {
        keep_best(&mut candidates, count);
    }
    candidates
}

/// Keeps the best `count` candidates, and returns the highest value that it dropped. There must be more than `count`.
fn keep_best(candidates: &mut Vec<Candidate>, count: usize) -> f32 {
    let (_, best_dropped, _) = candidates.select_nth_unstable_by(count, likeliest_first);
    let value = best_dropped.value;
    candidates.truncate(count);
    value
}

/// The log-probabilities of `token`, and of the `top_count` likeliest tokens.
pub fn token_logprobs(logits: &[f32], token: u32, top_count: usize) -> Result<TokenLogprobs, Problem> {
    require_finite(logits)?;
    let normalizer = log_sum_exp(logits);
    let mut top = top_candidates(logits, top_count, f32::NEG_INFINITY);
    top.sort_unstable_by(likeliest_first);
    Ok(TokenLogprobs {
        token,
        logprob: logits.get(token as usize).map_or(f32::MIN, |logit| logit - normalizer),
        top_logprobs: top
            .into_iter()
            .map(|candidate| ScoredToken { token: candidate.token, logprob: candidate.value - normalizer })
            .collect(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(5),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        // Few different scores make for many ties.
        #[test]
        fn the_top_candidates_are_those_of_a_sort(
            scores in prop::collection::vec((0..40u8).prop_map(f32::from), 1..300),
            count in prop::sample::select(vec![0, 1, 2, 7, 50, 300, usize::MAX]),
        ) {
            let mut sorted: Vec<Candidate> =
                scores.iter().zip(0..).map(|(score, token)| Candidate { value: *score, token }).collect();
            sorted.sort_by(likeliest_first);
            prop_assert_eq!(max_score(&scores), sorted[0].value);
            sorted.truncate(count);
            let mut top = top_candidates(&scores, count, f32::NEG_INFINITY);
            top.sort_by(likeliest_first);
            prop_assert_eq!(top, sorted);
        }
    }

    #[test]
    fn log_probabilities_are_the_models_own() {
        let logits = [0.1f32, 0.6, 0.3].map(|probability| probability.ln() + 7.0);
        let logprobs = token_logprobs(&logits, 0, 2).unwrap();
        assert!((logprobs.logprob - 0.1f32.ln()).abs() < 1e-5);
        let [first, second] = logprobs.top_logprobs[..] else { panic!("{logprobs:?}") };
        assert_eq!([first.token, second.token], [1, 2]);
        assert!((second.logprob - 0.3f32.ln()).abs() < 1e-5);
        assert!(token_logprobs(&[1.0, f32::NAN], 0, 0).is_err());
    }
}
