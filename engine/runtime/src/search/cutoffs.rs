//! The rarer ways in which a checkpoint narrows sampling. A candidate's weight is proportional to its probability.

use enginery_model::decoding::Cutoffs;

use super::scores::{Candidate, highest, likeliest_first, mass};

/// Top-H looks at this many tokens only, as in `transformers`.
const TOP_H_TOKENS: usize = 100;

/// How many of the likeliest tokens hold at most `share` of the entropy. It is at least one.
pub fn top_h_count(scores: &[f32], temperature: f32, share: f32) -> usize {
    let mut candidates = highest(scores, TOP_H_TOKENS, f32::NEG_INFINITY);
    candidates.sort_unstable_by(likeliest_first);
    let peak = candidates.first().map_or(0.0, |(score, _)| *score);
    for (score, _) in &mut candidates {
        *score = ((*score - peak) / temperature).exp();
    }
    let total = mass(&candidates);
    let mut room = f64::from(share) * entropy(&candidates);
    let fitting = candidates.iter().take_while(|(weight, _)| {
        room -= entropy_term(f64::from(*weight) / total);
        room >= 0.0
    });
    fitting.count().max(1)
}

/// Applies those that follow min-p, in the order of `transformers`.
pub fn apply(cutoffs: Cutoffs, candidates: &mut Vec<Candidate>) {
    if let Some(share) = cutoffs.typical_p {
        keep_typical(candidates, f64::from(share));
    }
    if let Some(epsilon) = cutoffs.epsilon {
        drop_below(candidates, f64::from(epsilon));
    }
    if let Some(eta) = cutoffs.eta.map(f64::from) {
        let floor = eta.min(eta.sqrt() * (-entropy(candidates)).exp());
        drop_below(candidates, floor);
    }
}

/// Keeps the candidates whose surprise is nearest to the entropy, until they hold `share` of the mass.
fn keep_typical(candidates: &mut Vec<Candidate>, share: f64) {
    let total = mass(candidates);
    let entropy = entropy(candidates);
    let distance = |(weight, _): &Candidate| (-(f64::from(*weight) / total).ln() - entropy).abs();
    let mut ranked: Vec<(f64, f32)> = candidates.iter().map(|one| (distance(one), one.0)).collect();
    ranked.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    let mut missing = share * total;
    let last = ranked.iter().find(|(_, weight)| {
        missing -= f64::from(*weight);
        missing <= 0.0
    });
    if let Some((farthest, _)) = last {
        candidates.retain(|one| distance(one) <= *farthest);
    }
}

/// The likeliest candidate always stays.
fn drop_below(candidates: &mut Vec<Candidate>, probability: f64) {
    let heaviest = candidates.iter().map(|(weight, _)| *weight).fold(0.0, f32::max);
    let floor = heaviest.min((probability * mass(candidates)) as f32);
    candidates.retain(|(weight, _)| *weight >= floor);
}

fn entropy(candidates: &[Candidate]) -> f64 {
    let total = mass(candidates);
    candidates.iter().map(|(weight, _)| entropy_term(f64::from(*weight) / total)).sum()
}

fn entropy_term(probability: f64) -> f64 {
    if probability > 0.0 { -probability * probability.ln() } else { 0.0 }
}
