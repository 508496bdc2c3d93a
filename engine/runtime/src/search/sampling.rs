//! Chooses among tokens: temperature, top-k, top-p and min-p, in the order of `transformers`.

use enginery_model::decoding::Cutoffs;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::cutoffs;
use super::scores::{Candidate, NEGLIGIBLE, highest, likeliest_first, log_sum, mass, peak};
use crate::Generation;

pub struct Sampler {
    /// `None` is greedy.
    temperature: Option<f32>,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    cutoffs: Cutoffs,
    rng: StdRng,
}

impl Sampler {
    /// Each `choice` of a request draws numbers of its own.
    pub fn new(settings: &Generation, choice: usize) -> Self {
        let seeded = |seed| StdRng::seed_from_u64(seed as u64 ^ (choice as u64).reverse_bits());
        Self {
            temperature: settings.temperature.filter(|temperature| *temperature >= 1e-5),
            top_k: settings.top_k.filter(|k| *k > 0).map_or(usize::MAX, |k| k as usize),
            top_p: settings.top_p.unwrap_or(1.0),
            min_p: settings.min_p.unwrap_or(0.0),
            cutoffs: settings.cutoffs,
            rng: settings.seed.map_or_else(StdRng::from_os_rng, seeded),
        }
    }

    /// `None` if no token is possible.
    pub fn choose(&mut self, scores: &[f32]) -> Option<u32> {
        let Some(temperature) = self.temperature else {
            let peak = Some(peak(scores)).filter(|peak| peak.is_finite())?;
            return scores.iter().position(|score| *score == peak).map(|id| id as u32);
        };
        let weights = self.weights(scores, temperature);
        let mut rest = self.rng.random::<f64>() * mass(&weights);
        let chosen = weights.iter().find(|(weight, _)| {
            rest -= f64::from(*weight);
            rest < 0.0
        });
        chosen.or(weights.last()).map(|(_, id)| *id)
    }

    /// The ways in which a beam may go on, each with its key and what it adds to the beam's score. The highest keys
    /// of all beams are a draw without replacement. No setting cuts the `fewest` likeliest.
    pub fn offer(&mut self, scores: &[f32], count: usize, fewest: usize) -> Vec<(f32, Candidate)> {
        let best = |count| highest(scores, count, f32::NEG_INFINITY);
        let Some(temperature) = self.temperature else {
            let total = if self.cutoffs.renormalize { log_sum(scores) } else { 0.0 };
            return best(count).into_iter().map(|(score, id)| (score - total, (score - total, id))).collect();
        };
        let weights = Some(self.weights(scores, temperature)).filter(|all| all.len() >= fewest);
        let kept = weights.unwrap_or_else(|| best(fewest));
        let mut total = 0.0;
        if self.cutoffs.renormalize {
            total =
                log_sum(&kept.iter().map(|(_, id)| scores[*id as usize] / temperature).collect::<Vec<_>>());
        }
        let offers = kept.into_iter().map(|(_, id)| {
            let gumbel = -(-self.rng.random::<f64>().max(f64::MIN_POSITIVE).ln()).ln() as f32;
            let score = scores[id as usize] / temperature - total;
            (score + gumbel, (score, id))
        });
        let mut offers: Vec<_> = offers.collect();
        if offers.len() > count {
            offers.select_nth_unstable_by(count, |a, b| b.0.total_cmp(&a.0));
            offers.truncate(count);
        }
        offers
    }

    /// The tokens that the settings leave, with their probabilities as shares of the highest.
    fn weights(&self, scores: &[f32], temperature: f32) -> Vec<Candidate> {
        let peak = peak(scores);
        let count = match self.cutoffs.top_h {
            Some(share) => self.top_k.min(cutoffs::top_h_count(scores, temperature, share)),
            None => self.top_k,
        };
        let mut weights = highest(scores, count, (peak - NEGLIGIBLE * temperature).next_down());
        for (score, _) in &mut weights {
            *score = ((*score - peak) / temperature).exp();
        }
        if self.top_p < 1.0 {
            keep_nucleus(&mut weights, self.top_p);
        }
        weights.retain(|(weight, _)| *weight >= self.min_p.min(1.0));
        cutoffs::apply(self.cutoffs, &mut weights);
        weights
    }
}

/// Keeps the fewest likeliest candidates that hold `share` of the mass.
fn keep_nucleus(candidates: &mut Vec<Candidate>, share: f32) {
    let total = mass(candidates);
    // All below this weight together hold less than what is cut, so they need no sorting.
    let floor = ((1.0 - f64::from(share)) * total / candidates.len() as f64) as f32;
    candidates.retain(|(weight, _)| *weight >= floor.min(1.0));
    candidates.sort_unstable_by(likeliest_first);
    let mut missing = f64::from(share) * total;
    let last = candidates.iter().position(|(weight, _)| {
        missing -= f64::from(*weight);
        missing <= 0.0
    });
    candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 4] = [0.15, 0.5, 0.05, 0.3];

    fn assert_frequencies(settings: Generation, real: [bool; 4], expected: [f32; 4]) {
        let mut sampler = Sampler::new(&Generation { seed: Some(1), ..settings }, 0);
        let scores: Vec<f32> =
            PROBABILITIES.iter().zip(real).map(|(p, real)| (p * f32::from(real)).ln()).collect();
        let mut seen = [0.0; 4];
        for _ in 0..20_000 {
            seen[sampler.choose(&scores).unwrap() as usize] += 1.0 / 20_000.0;
        }
        let total: f32 = expected.iter().sum();
        for (got, weight) in seen.iter().zip(expected) {
            assert!((got - weight / total).abs() < 0.012 && (weight > 0.0 || *got == 0.0), "{seen:?}");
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
        let all = [true; 4];
        assert_frequencies(settings(1.0, 0, 1.0), all, PROBABILITIES);
        assert_frequencies(settings(0.5, 0, 1.0), all, PROBABILITIES.map(|p| p * p));
        assert_frequencies(settings(0.0, 0, 1.0), all, [0.0, 1.0, 0.0, 0.0]);
        assert_frequencies(settings(1.0, 3, 1.0), all, [0.15, 0.5, 0.0, 0.3]);
        assert_frequencies(settings(1.0, 0, 0.7), all, [0.0, 0.5, 0.0, 0.3]);
        assert_frequencies(settings(1.0, 0, 0.0), all, [0.0, 1.0, 0.0, 0.0]);
        let min_p = |temperature| Generation { min_p: Some(0.4), ..settings(temperature, 0, 1.0) };
        assert_frequencies(min_p(1.0), all, [0.0, 0.5, 0.0, 0.3]);
        assert_frequencies(min_p(2.0), all, [0.15, 0.5, 0.0, 0.3].map(f32::sqrt));
        // Top-p counts within what top-k left: 0.5 of 0.8 is more than 0.6.
        assert_frequencies(settings(1.0, 2, 0.6), all, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn an_impossible_token_is_never_chosen() {
        let real = [true, false, true, true];
        assert_frequencies(settings(1.0, 0, 1.0), real, [0.15, 0.0, 0.05, 0.3]);
        assert_frequencies(settings(0.0, 0, 1.0), real, [0.0, 0.0, 0.0, 1.0]);
    }
}
