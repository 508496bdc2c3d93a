//! Chooses among tokens: temperature, top-k, top-p and min-p, in the order of `transformers`.

use enginery_model::decoding::Cutoffs;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::cutoffs;
use super::scores::{
    Candidate, NEGLIGIBLE_LOGIT_GAP, likeliest_first, log_sum_exp, max_score, top_candidates, total_weight,
};
use crate::Generation;

/// A lower temperature counts as greedy.
const MIN_TEMPERATURE: f32 = 1e-5;

/// A token with which a beam may go on.
pub struct BeamCandidate {
    pub token: u32,
    /// What the token adds to the beam's score.
    pub score: f32,
    /// The score, plus Gumbel noise when sampling. Taking the highest keys of all beams is a draw without replacement.
    pub selection_key: f32,
}

pub struct Sampler {
    /// This is `None` for greedy decoding.
    temperature: Option<f32>,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    cutoffs: Cutoffs,
    rng: StdRng,
}

impl Sampler {
    /// `choice` is the index of the reply. With one seed, each reply still draws different numbers.
    pub fn new(settings: &Generation, choice: usize) -> Self {
        let seeded = |seed| StdRng::seed_from_u64(seed as u64 ^ (choice as u64).reverse_bits());
        Self {
            temperature: settings.temperature.filter(|temperature| *temperature >= MIN_TEMPERATURE),
            top_k: settings.top_k.filter(|k| *k > 0).map_or(usize::MAX, |k| k as usize),
            top_p: settings.top_p.unwrap_or(1.0),
            min_p: settings.min_p.unwrap_or(0.0),
            cutoffs: settings.cutoffs,
            rng: settings.seed.map_or_else(StdRng::from_os_rng, seeded),
        }
    }

    /// Picks the next token, or returns `None` if all are banned.
    pub fn choose(&mut self, scores: &[f32]) -> Option<u32> {
        let Some(temperature) = self.temperature else {
            let maximum = max_score(scores);
            if !maximum.is_finite() {
                return None;
            }
            return scores.iter().position(|score| *score == maximum).map(|id| id as u32);
        };
        let candidates = self.weighted_candidates(scores, temperature);
        let mut weight_left = self.rng.random::<f64>() * total_weight(&candidates);
        for candidate in &candidates {
            weight_left -= f64::from(candidate.value);
            if weight_left < 0.0 {
                return Some(candidate.token);
            }
        }
        // Rounding can leave a little weight over.
        candidates.last().map(|candidate| candidate.token)
    }

    /// Up to `max_count` tokens with which a beam may go on. No setting removes the `min_count` likeliest.
    pub fn beam_candidates(
        &mut self,
        scores: &[f32],
        max_count: usize,
        min_count: usize,
    ) -> Vec<BeamCandidate> {
        let Some(temperature) = self.temperature else {
            return self.greedy_beam_candidates(scores, max_count);
        };
        let mut allowed = self.weighted_candidates(scores, temperature);
        if allowed.len() < min_count {
            allowed = top_candidates(scores, min_count, f32::NEG_INFINITY);
        }
        let scaled_score = |candidate: &Candidate| scores[candidate.token as usize] / temperature;
        let mut normalizer = 0.0;
        if self.cutoffs.renormalize {
            normalizer = log_sum_exp(&allowed.iter().map(scaled_score).collect::<Vec<_>>());
        }
        let mut candidates = Vec::with_capacity(allowed.len());
        for candidate in &allowed {
            let uniform = self.rng.random::<f64>().max(f64::MIN_POSITIVE);
            let gumbel_noise = -(-uniform.ln()).ln() as f32;
            let score = scaled_score(candidate) - normalizer;
            candidates.push(BeamCandidate {
                token: candidate.token,
                score,
                selection_key: score + gumbel_noise,
            });
        }
        if candidates.len() > max_count {
            candidates.select_nth_unstable_by(max_count, |a, b| b.selection_key.total_cmp(&a.selection_key));
            candidates.truncate(max_count);
        }
        candidates
    }

    fn greedy_beam_candidates(&self, scores: &[f32], count: usize) -> Vec<BeamCandidate> {
        let normalizer = if self.cutoffs.renormalize { log_sum_exp(scores) } else { 0.0 };
        let to_beam_candidate = |Candidate { value, token }| {
            let score = value - normalizer;
            BeamCandidate { token, score, selection_key: score }
        };
        top_candidates(scores, count, f32::NEG_INFINITY).into_iter().map(to_beam_candidate).collect()
    }

    /// The tokens that the settings leave. Each one's weight is its probability as a share of the highest.
    fn weighted_candidates(&self, scores: &[f32], temperature: f32) -> Vec<Candidate> {
        let maximum = max_score(scores);
        let count = match self.cutoffs.top_h {
            Some(share) => self.top_k.min(cutoffs::top_h_count(scores, temperature, share)),
            None => self.top_k,
        };
        let floor = (maximum - NEGLIGIBLE_LOGIT_GAP * temperature).next_down();
        let mut candidates = top_candidates(scores, count, floor);
        for candidate in &mut candidates {
            candidate.value = ((candidate.value - maximum) / temperature).exp();
        }
        if self.top_p < 1.0 {
            keep_nucleus(&mut candidates, self.top_p);
        }
        candidates.retain(|candidate| candidate.value >= self.min_p.min(1.0));
        cutoffs::apply(self.cutoffs, &mut candidates);
        candidates
    }
}

/// Keeps the smallest set of the likeliest candidates that holds `top_p` of the weight.
fn keep_nucleus(candidates: &mut Vec<Candidate>, top_p: f32) {
    let total = total_weight(candidates);
    // The candidates below this weight together hold less than the share `1 - top_p` that is cut anyway, so they can be
    // dropped before the sort.
    let min_weight = ((1.0 - f64::from(top_p)) * total / candidates.len() as f64) as f32;
    candidates.retain(|candidate| candidate.value >= min_weight.min(1.0));
    candidates.sort_unstable_by(likeliest_first);
    let mut missing_weight = f64::from(top_p) * total;
    let last_needed = candidates.iter().position(|candidate| {
        missing_weight -= f64::from(candidate.value);
        missing_weight <= 0.0
    });
    if let Some(index) = last_needed {
        candidates.truncate(index + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 4] = [0.15, 0.5, 0.05, 0.3];

    fn assert_frequencies(settings: Generation, allowed: [bool; 4], expected: [f32; 4]) {
        let mut sampler = Sampler::new(&Generation { seed: Some(1), ..settings }, 0);
        let scores: Vec<f32> =
            PROBABILITIES.iter().zip(allowed).map(|(p, allowed)| (p * f32::from(allowed)).ln()).collect();
        let mut frequencies = [0.0; 4];
        for _ in 0..20_000 {
            frequencies[sampler.choose(&scores).unwrap() as usize] += 1.0 / 20_000.0;
        }
        let total: f32 = expected.iter().sum();
        for (frequency, weight) in frequencies.iter().zip(expected) {
            assert!(
                (frequency - weight / total).abs() < 0.012 && (weight > 0.0 || *frequency == 0.0),
                "{frequencies:?}"
            );
        }
    }

    fn settings(temperature: f32, top_k: u32, top_p: f32) -> Generation {
        Generation {
            temperature: Some(temperature),
            top_k: Some(top_k),
            top_p: Some(top_p),
            ..Default::default()
        }
    }

    #[test]
    fn each_setting_shapes_the_distribution() {
        let unmasked = [true; 4];
        assert_frequencies(settings(1.0, 0, 1.0), unmasked, PROBABILITIES);
        assert_frequencies(settings(0.5, 0, 1.0), unmasked, PROBABILITIES.map(|p| p * p));
        assert_frequencies(settings(0.0, 0, 1.0), unmasked, [0.0, 1.0, 0.0, 0.0]);
        assert_frequencies(settings(1.0, 3, 1.0), unmasked, [0.15, 0.5, 0.0, 0.3]);
        assert_frequencies(settings(1.0, 0, 0.7), unmasked, [0.0, 0.5, 0.0, 0.3]);
        assert_frequencies(settings(1.0, 0, 0.0), unmasked, [0.0, 1.0, 0.0, 0.0]);
        let min_p = |temperature| Generation { min_p: Some(0.4), ..settings(temperature, 0, 1.0) };
        assert_frequencies(min_p(1.0), unmasked, [0.0, 0.5, 0.0, 0.3]);
        assert_frequencies(min_p(2.0), unmasked, [0.15, 0.5, 0.0, 0.3].map(f32::sqrt));
        // Top-p counts within what top-k left: 0.5 of 0.8 is more than 0.6.
        assert_frequencies(settings(1.0, 2, 0.6), unmasked, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn an_impossible_token_is_never_chosen() {
        let allowed = [true, false, true, true];
        assert_frequencies(settings(1.0, 0, 1.0), allowed, [0.15, 0.0, 0.05, 0.3]);
        assert_frequencies(settings(0.0, 0, 1.0), allowed, [0.0, 0.0, 0.0, 1.0]);
    }
}
