//! Passes over a whole row of logits. None sorts it.

use std::cmp::Ordering;

use enginery_model::Problem;
use enginery_model::text::Tokenizer;

use crate::Scored;

const LANES: usize = 16;
/// A million tokens this far below the peak hold less than f32 can add to it.
pub const NEGLIGIBLE: f32 = 32.0;

pub type Candidate = (f32, u32);

pub struct Vocabulary {
    size: usize,
    /// Ids that only pad the embedding.
    filler: Vec<usize>,
}

impl Vocabulary {
    pub fn of(tokenizer: &Tokenizer) -> Self {
        let size = tokenizer.size();
        Self { size, filler: (0..size).filter(|id| tokenizer.piece(*id as u32).is_none()).collect() }
    }

    /// Drops the filler, or makes it impossible.
    pub fn confine(&self, scores: &mut Vec<f32>) {
        scores.resize(self.size, f32::NEG_INFINITY);
        self.filler.iter().for_each(|id| scores[*id] = f32::NEG_INFINITY);
    }
}

pub fn finite(logits: &[f32]) -> Result<&[f32], Problem> {
    // Without an early exit this vectorizes.
    if logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
        return Ok(logits);
    }
    let hint = "build it at a higher precision, or with `kv_cache: float32`";
    Err(Problem::new("the engine gave a NaN or infinite logit", hint))
}

pub fn peak(scores: &[f32]) -> f32 {
    let (chunks, rest) = scores.as_chunks::<LANES>();
    let mut peaks = [f32::NEG_INFINITY; LANES];
    for chunk in chunks {
        peaks
            .iter_mut()
            .zip(chunk)
            .for_each(|(peak, score)| *peak = if score > peak { *score } else { *peak });
    }
    peaks.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// What a logit exceeds its log-probability by.
pub fn log_sum(logits: &[f32]) -> f32 {
    let peak = peak(logits);
    let near = logits.iter().filter(|logit| **logit > peak - NEGLIGIBLE);
    peak + near.map(|logit| f64::from((logit - peak).exp())).sum::<f64>().ln() as f32
}

/// For candidates whose scores are weights.
pub fn mass(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|(weight, _)| f64::from(*weight)).sum()
}

pub fn likeliest_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

/// The highest scores above `floor`, in no order.
pub fn highest(scores: &[f32], count: usize, mut floor: f32) -> Vec<Candidate> {
    let mut kept = Vec::new();
    let thin = |kept: &mut Vec<Candidate>| {
        let first_lost = kept.select_nth_unstable_by(count, likeliest_first).1.0;
        kept.truncate(count);
        first_lost
    };
    for (score, id) in scores.iter().zip(0..) {
        if *score > floor {
            kept.push((*score, id));
            if kept.len() > count.saturating_mul(2).saturating_add(LANES) {
                floor = thin(&mut kept);
            }
        }
    }
    if kept.len() > count {
        thin(&mut kept);
    }
    kept
}

pub fn scored(logits: &[f32], token: u32, others: usize) -> Result<Scored, Problem> {
    let total = log_sum(finite(logits)?);
    let mut likeliest = highest(logits, others, f32::NEG_INFINITY);
    likeliest.sort_unstable_by(likeliest_first);
    let likeliest = likeliest.into_iter().map(|(logit, id)| (id, logit - total)).collect();
    Ok(Scored {
        token,
        logprob: logits.get(token as usize).map_or(f32::MIN, |logit| logit - total),
        likeliest,
    })
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn the_highest_are_those_of_a_sort() {
        let mut rng = StdRng::seed_from_u64(5);
        for count in [0, 1, 2, 7, 50, 300, usize::MAX] {
            let scores: Vec<f32> = (0..300).map(|_| rng.random_range(0..40) as f32).collect();
            let mut sorted: Vec<Candidate> = scores.iter().copied().zip(0..).collect();
            sorted.sort_by(likeliest_first);
            assert_eq!(peak(&scores), sorted[0].0);
            sorted.truncate(count);
            let mut found = highest(&scores, count, f32::NEG_INFINITY);
            found.sort_by(likeliest_first);
            assert_eq!(found, sorted);
        }
    }

    #[test]
    fn log_probabilities_are_the_models_own() {
        let found = scored(&[0.1f32, 0.6, 0.3].map(|p| p.ln() + 7.0), 0, 2).unwrap();
        assert!(
            (found.logprob - 0.1f32.ln()).abs() < 1e-5 && (found.likeliest[1].1 - 0.3f32.ln()).abs() < 1e-5
        );
        assert_eq!((found.likeliest[0].0, found.likeliest[1].0), (1, 2));
        assert!(scored(&[1.0, f32::NAN], 0, 0).is_err());
    }
}
