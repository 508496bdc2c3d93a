//! The rarer ways in which a checkpoint narrows sampling: top-H, typical, epsilon and eta sampling. Here a candidate's
//! value is a weight, which is proportional to its probability.

use enginery_model::decoding::Cutoffs;

use super::scores::{Candidate, likeliest_first, top_candidates, total_weight};

/// Top-H looks at this many tokens only, as in `transformers`.
const TOP_H_TOKENS: usize = 100;

/// How many of the likeliest tokens hold at most `share` of the entropy. It is at least one.
pub fn top_h_count(scores: &[f32], temperature: f32, share: f32) -> usize {
    let mut candidates = top_candidates(scores, TOP_H_TOKENS, f32::NEG_INFINITY);
    candidates.sort_unstable_by(likeliest_first);
    let max_score = candidates.first().map_or(0.0, |best| best.value);
    for candidate in &mut candidates {
        candidate.value = ((candidate.value - max_score) / temperature).exp();
    }
    let total = total_weight(&candidates);
    let mut entropy_left = f64::from(share) * entropy(&candidates);
    let fitting = candidates.iter().take_while(|candidate| {
        entropy_left -= entropy_term(f64::from(candidate.value) / total);
        entropy_left >= 0.0
    });
    fitting.count().max(1)
}

/// Applies the cutoffs that follow min-p, in the order of `transformers`.
pub fn apply(cutoffs: Cutoffs, candidates: &mut Vec<Candidate>) {
    if let Some(share) = cutoffs.typical_p {
        keep_typical(candidates, f64::from(share));
    }
    if let Some(epsilon) = cutoffs.epsilon {
        drop_below(candidates, f64::from(epsilon));
    }
    if let Some(eta) = cutoffs.eta.map(f64::from) {
        let min_probability = eta.min(eta.sqrt() * (-entropy(candidates)).exp());
        drop_below(candidates, min_probability);
    }
}

/// Keeps the candidates whose surprise is nearest to the entropy, until they hold `share` of the weight.
fn keep_typical(candidates: &mut Vec<Candidate>, share: f64) {
    let total = total_weight(candidates);
    let entropy = entropy(candidates);
    let distance = |candidate: &Candidate| (-(f64::from(candidate.value) / total).ln() - entropy).abs();
    let mut ranked: Vec<(f64, f32)> =
        candidates.iter().map(|candidate| (distance(candidate), candidate.value)).collect();
    ranked.sort_unstable_by(|(a, _), (b, _)| a.total_cmp(b));
    let mut missing_weight = share * total;
    for (max_distance, weight) in ranked {
        missing_weight -= f64::from(weight);
        if missing_weight <= 0.0 {
            candidates.retain(|candidate| distance(candidate) <= max_distance);
            return;
        }
    }
}

/// Drops the candidates with a lower probability. The likeliest one always stays.
fn drop_below(candidates: &mut Vec<Candidate>, min_probability: f64) {
    let max_weight = candidates.iter().map(|candidate| candidate.value).fold(0.0, f32::max);
    let min_weight = max_weight.min((min_probability * total_weight(candidates)) as f32);
    candidates.retain(|candidate| candidate.value >= min_weight);
}

fn entropy(candidates: &[Candidate]) -> f64 {
    let total = total_weight(candidates);
    candidates.iter().map(|candidate| entropy_term(f64::from(candidate.value) / total)).sum()
}

fn entropy_term(probability: f64) -> f64 {
    if probability > 0.0 { -probability * probability.ln() } else { 0.0 }
}
