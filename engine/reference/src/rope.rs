//! Rotary position embeddings (RoPE).

use std::f64::consts::TAU;

use enginery_model::{Rope, RopePairing, RopeScaling};

/// For each token and each pair of features, the sine and the cosine of its angle.
pub struct Rotations {
    angles: Vec<Vec<(f32, f32)>>,
    pairs: RopePairing,
}

impl Rotations {
    /// Computes the rotations for one text, with a token at each of `positions`. Without a `rope`, nothing is rotated.
    pub fn new(rope: Option<&Rope>, positions: &[usize]) -> Self {
        let Some(rope) = rope else {
            return Self { angles: vec![Vec::new(); positions.len()], pairs: RopePairing::Halves };
        };
        let magnitude = match rope.scaling {
            RopeScaling::Yarn { attention_factor, .. } | RopeScaling::LongRope { attention_factor, .. } => {
                attention_factor as f32
            }
            _ => 1.0,
        };
        let text_length = positions.last().map_or(0, |last| last + 1);
        let frequencies: Vec<f32> =
            (0..rope.features / 2).map(|pair| rope_frequency(rope, pair, text_length) as f32).collect();
        let sin_cos = |angle: f32| (magnitude * angle.sin(), magnitude * angle.cos());
        let angles = positions.iter().map(|position| {
            frequencies.iter().map(|frequency| sin_cos(*position as f32 * frequency)).collect()
        });
        Self { angles: angles.collect(), pairs: rope.pairs }
    }

    /// Returns the transposed rotations, which carry gradients backward.
    pub fn reversed(mut self) -> Self {
        for (sin, _) in self.angles.iter_mut().flatten() {
            *sin = -*sin;
        }
        self
    }

    pub fn rotate(&self, token: usize, head: &mut [f32]) {
        let angles = &self.angles[token];
        for (pair, (sin, cos)) in angles.iter().enumerate() {
            let (a, b) = if self.pairs == RopePairing::Halves {
                (pair, pair + angles.len())
            } else {
                (2 * pair, 2 * pair + 1)
            };
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
    }
}

/// The angle by which a pair of features turns from one position to the next, in a text of this length.
pub fn rope_frequency(rope: &Rope, pair: usize, text_length: usize) -> f64 {
    let features = rope.features as f64;
    let unscaled = rope.base.powf(-2.0 * pair as f64 / features);
    // Blends the unscaled frequency, of which the share `kept` stays, with the fully scaled one.
    let blend =
        |kept: f64, factor: f64| kept.clamp(0.0, 1.0) * (unscaled - unscaled / factor) + unscaled / factor;
    match rope.scaling {
        RopeScaling::None => unscaled,
        RopeScaling::Linear { factor } => unscaled / factor,
        RopeScaling::Proportional { turning_pairs, factor } if pair < turning_pairs => unscaled / factor,
        RopeScaling::Proportional { .. } => 0.0,
        RopeScaling::LongRope { long_factors: Some(ref factors), original_positions, .. }
            if text_length as f64 > original_positions =>
        {
            unscaled / factors[pair]
        }
        RopeScaling::LongRope { ref factors, .. } => unscaled / factors[pair],
        RopeScaling::Llama3 { factor, low, high, original_positions } => {
            blend((original_positions * unscaled / TAU - low) / (high - low), factor)
        }
        RopeScaling::Yarn { factor, original_positions, truncate, ramp, .. } => {
            // The pair that makes this many turns over the original positions.
            let pair_with_turns =
                |turns: f64| features * (original_positions / (turns * TAU)).ln() / (2.0 * rope.base.ln());
            let mut first = pair_with_turns(ramp.beta_fast).max(0.0);
            let mut last = pair_with_turns(ramp.beta_slow).min(features - 1.0);
            if truncate {
                first = first.floor();
                last = last.ceil();
            }
            blend(1.0 - (pair as f64 - first) / (last - first).max(0.001), factor)
        }
    }
}
