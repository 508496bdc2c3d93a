//! The figures that compare the engine's outputs with the reference's: KL, top-1, perplexity and similarity.

use rayon::prelude::*;

/// How the two distributions over the next token compare at one position of a text.
#[derive(Debug, Clone, Copy)]
pub struct PositionScore {
    /// KL(reference || engine), in nats.
    pub kl: f64,
    pub has_same_top_token: bool,
    /// The last position of a text has no next token, and so no losses.
    pub losses: Option<Losses>,
    pub is_reference_finite: bool,
    pub is_engine_finite: bool,
}

/// The negative log-probability of the text's next token, according to each side.
#[derive(Debug, Clone, Copy)]
pub struct Losses {
    pub reference: f64,
    pub engine: f64,
}

/// Scores each position of a text. `reference` and `engine` hold a row of logits for each of `ids`.
pub fn compare_logits(reference: &[f32], engine: &[f32], ids: &[u32]) -> Vec<PositionScore> {
    let vocabulary = reference.len() / ids.len();
    let rows = reference.par_chunks(vocabulary).zip(engine.par_chunks(vocabulary));
    rows.enumerate()
        .map(|(index, (reference, engine))| compare_row(reference, engine, ids.get(index + 1).copied()))
        .collect()
}

/// Scores an engine that has no reference. Only the losses and the finiteness then mean anything.
pub fn score_without_reference(logits: &[f32], ids: &[u32]) -> Vec<PositionScore> {
    compare_logits(logits, logits, ids)
}

fn compare_row(reference: &[f32], engine: &[f32], next_token: Option<u32>) -> PositionScore {
    let reference_top = argmax(reference);
    let engine_top = argmax(engine);
    let reference_max = reference[reference_top];
    let engine_max = engine[engine_top];

    // One pass gives both softmax denominators and the KL's sum. Subtracting the maximum keeps `exp` in range.
    let mut reference_sum = 0.0;
    let mut engine_sum = 0.0;
    let mut weighted_difference = 0.0;
    for (reference_logit, engine_logit) in reference.iter().zip(engine) {
        let reference_shifted = reference_logit - reference_max;
        let engine_shifted = engine_logit - engine_max;
        let weight = f64::from(reference_shifted.exp());
        reference_sum += weight;
        engine_sum += f64::from(engine_shifted.exp());
        weighted_difference += weight * f64::from(reference_shifted - engine_shifted);
    }

    let losses = next_token.map(|id| Losses {
        reference: f64::ln(reference_sum) - f64::from(reference[id as usize] - reference_max),
        engine: f64::ln(engine_sum) - f64::from(engine[id as usize] - engine_max),
    });
    PositionScore {
        kl: weighted_difference / reference_sum + (engine_sum / reference_sum).ln(),
        has_same_top_token: reference_top == engine_top,
        losses,
        is_reference_finite: all_finite(reference),
        is_engine_finite: all_finite(engine),
    }
}

/// Returns the negative log-probability of one token.
pub fn token_loss(logits: &[f32], id: u32) -> f64 {
    let max = logits[argmax(logits)];
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - max).exp())).sum();
    sum.ln() - f64::from(logits[id as usize] - max)
}

/// Returns the index of the first largest logit. It ignores NaN.
fn argmax(logits: &[f32]) -> usize {
    let mut best_index = 0;
    let mut best_logit = f32::NEG_INFINITY;
    for (index, &logit) in logits.iter().enumerate() {
        if logit > best_logit {
            best_index = index;
            best_logit = logit;
        }
    }
    best_index
}

pub fn all_finite(values: &[f32]) -> bool {
    values.iter().all(|value| value.is_finite())
}

/// Returns the largest absolute value. It ignores NaN.
pub fn max_abs(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |max: f32, value| max.max(value.abs()))
}

/// The mean of no values is NaN, which meets no limit.
fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let mut sum = 0.0;
    let mut count = 0.0;
    for value in values {
        sum += value;
        count += 1.0;
    }
    sum / count
}

pub fn perplexity(losses: impl Iterator<Item = f64>) -> f64 {
    mean(losses).exp()
}

pub fn mean_kl(scores: &[PositionScore]) -> f64 {
    // Rounding can push the KL of equal distributions a hair below zero. Unlike `max`, `abs` keeps a NaN.
    mean(scores.iter().map(|score| score.kl)).abs()
}

pub fn kl_p99(scores: &[PositionScore]) -> f64 {
    let mut sorted: Vec<f64> = scores.iter().map(|score| score.kl.abs()).collect();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * 99).div_ceil(100) - 1]
}

/// Returns the share of positions at which both sides give the same likeliest token.
pub fn top1_agreement(scores: &[PositionScore]) -> f64 {
    mean(scores.iter().map(|score| if score.has_same_top_token { 1.0 } else { 0.0 }))
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum()
}

/// For vectors of equal norm this is the cosine similarity. It is lower if their norms differ, so that a missing
/// normalization shows too.
pub fn vector_similarity(a: &[f32], b: &[f32]) -> f64 {
    if a.len() != b.len() {
        return 0.0;
    }
    2.0 * dot(a, b) / (dot(a, a) + dot(b, b))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_figures_follow_their_definitions() {
        let reference = [0.5f32, 0.25, 0.25].map(|p| p.ln() + 3.0);
        let engine = [0.1f32, 0.8, 0.1].map(|p| p.ln() - 7.0);
        let score = compare_row(&reference, &engine, Some(1));

        let kl = 0.5 * 5f64.ln() + 0.25 * (0.25f64 / 0.8).ln() + 0.25 * 2.5f64.ln();
        assert!((score.kl - kl).abs() < 1e-6);
        assert!(!score.has_same_top_token);
        let losses = score.losses.unwrap();
        assert!((losses.reference - 4f64.ln()).abs() < 1e-6);
        assert!((losses.engine - 1.25f64.ln()).abs() < 1e-6);

        let ramp: Vec<_> = (1..=200).map(|kl| PositionScore { kl: kl.into(), ..score }).collect();
        assert_eq!(mean_kl(&ramp), 100.5);
        assert_eq!(kl_p99(&ramp), 198.0);
    }

    #[test]
    fn similarity_falls_if_a_vector_is_not_normalized() {
        assert_eq!(vector_similarity(&[3.0, 4.0], &[3.0, 4.0]), 1.0);
        assert_eq!(vector_similarity(&[3.0, 4.0], &[6.0, 8.0]), 0.8);
        assert_eq!(vector_similarity(&[3.0, 4.0], &[3.0]), 0.0);
    }
}
