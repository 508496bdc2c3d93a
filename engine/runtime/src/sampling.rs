//! Chooses the next token: temperature, then top-k, then top-p, in the order of `transformers`.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::Generation;

pub struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    rng: StdRng,
    /// Kept between tokens to spare the allocation.
    candidates: Vec<(f32, u32)>,
}

impl Sampler {
    pub fn new(settings: &Generation) -> Self {
        Self {
            temperature: settings.temperature.unwrap_or(0.0),
            top_k: settings.top_k.filter(|k| *k > 0).map_or(usize::MAX, |k| k as usize),
            top_p: settings.top_p.unwrap_or(1.0),
            rng: settings.seed.map_or_else(StdRng::from_os_rng, |seed| StdRng::seed_from_u64(seed as u64)),
            candidates: Vec::new(),
        }
    }

    /// `None` if a logit is NaN or infinite. Only ids that are `real` are chosen.
    pub fn choose(&mut self, logits: &[f32], real: &[bool]) -> Option<u32> {
        // Without an early exit this vectorizes.
        if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            return None;
        }
        let all = logits
            .iter()
            .zip(real)
            .zip(0..)
            .filter(|((_, real), _)| **real)
            .map(|((logit, _), id)| (*logit, id));
        let (peak, best) = all.clone().reduce(|best, next| if next.0 > best.0 { next } else { best })?;
        if self.temperature < 1e-5 {
            return Some(best);
        }
        let candidates = &mut self.candidates;
        candidates.clear();
        candidates.extend(all);
        if self.top_k < candidates.len() {
            candidates.select_nth_unstable_by(self.top_k, likeliest_first);
            candidates.truncate(self.top_k);
        }
        for (logit, _) in candidates.iter_mut() {
            *logit = ((*logit - peak) / self.temperature).exp();
        }
        if self.top_p < 1.0 {
            keep_nucleus(candidates, self.top_p);
        }
        let mut rest = self.rng.random::<f64>() * mass(candidates);
        let chosen = candidates.iter().find(|(weight, _)| {
            rest -= f64::from(*weight);
            rest < 0.0
        });
        Some(chosen.map_or(best, |(_, id)| *id))
    }
}

fn likeliest_first(a: &(f32, u32), b: &(f32, u32)) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

fn mass(candidates: &[(f32, u32)]) -> f64 {
    candidates.iter().map(|(weight, _)| f64::from(*weight)).sum()
}

/// Keeps the fewest likeliest candidates that hold `share` of the mass.
fn keep_nucleus(candidates: &mut Vec<(f32, u32)>, share: f32) {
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
        let mut sampler = Sampler::new(&Generation { seed: Some(1), ..settings });
        let mut seen = [0.0; 4];
        for _ in 0..20_000 {
            seen[sampler.choose(&PROBABILITIES.map(f32::ln), &real).unwrap() as usize] += 1.0 / 20_000.0;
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
        // Top-p counts within what top-k left: 0.5 of 0.8 is more than 0.6.
        assert_frequencies(settings(1.0, 2, 0.6), all, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn filler_is_never_chosen() {
        let real = [true, false, true, true];
        assert_frequencies(settings(1.0, 0, 1.0), real, [0.15, 0.0, 0.05, 0.3]);
        assert_frequencies(settings(0.0, 0, 1.0), real, [0.0, 0.0, 0.0, 1.0]);
    }

    #[test]
    fn a_nan_logit_gives_no_token() {
        assert_eq!(Sampler::new(&Generation::default()).choose(&[1.0, f32::NAN], &[true; 2]), None);
    }
}
