use std::f64::consts::TAU;

use enginery_model::{Description, Pairs, Rope, RopeScaling};

/// For each token and each pair of features, the sine and the cosine of its angle.
pub struct Turns {
    angles: Vec<Vec<(f32, f32)>>,
    pairs: Pairs,
}

impl Turns {
    /// For one text, with a token at each of `positions`. A layer's `own_base` comes without scaling. A model without
    /// rotary positions turns no pair.
    pub fn new(model: &Description, own_base: Option<f64>, positions: &[usize]) -> Self {
        let Some(rope) = model.rope.clone() else {
            return Self { angles: vec![Vec::new(); positions.len()], pairs: Pairs::Halves };
        };
        let rope = own_base.map_or(rope.clone(), |base| Rope { base, scaling: RopeScaling::None, ..rope });
        let length = match rope.scaling {
            RopeScaling::Yarn { attention_factor, .. } | RopeScaling::LongRope { attention_factor, .. } => {
                attention_factor as f32
            }
            _ => 1.0,
        };
        let text_length = positions.last().map_or(0, |last| last + 1);
        let frequencies: Vec<f32> =
            (0..rope.features / 2).map(|pair| frequency(&rope, pair, text_length) as f32).collect();
        let turn = |angle: f32| (length * angle.sin(), length * angle.cos());
        let angles =
            positions.iter().map(|position| frequencies.iter().map(|f| turn(*position as f32 * f)).collect());
        Self { angles: angles.collect(), pairs: rope.pairs }
    }

    /// The transpose, which takes gradients back.
    pub fn reversed(mut self) -> Self {
        self.angles.iter_mut().flatten().for_each(|(sin, _)| *sin = -*sin);
        self
    }

    pub fn rotate(&self, token: usize, head: &mut [f32]) {
        let angles = &self.angles[token];
        for (pair, (sin, cos)) in angles.iter().enumerate() {
            let (a, b) = if self.pairs == Pairs::Halves {
                (pair, pair + angles.len())
            } else {
                (2 * pair, 2 * pair + 1)
            };
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
    }
}

/// The angle by which a pair of features turns from one position to the next, in a text of this length.
pub fn frequency(rope: &Rope, pair: usize, text_length: usize) -> f64 {
    let features = rope.features as f64;
    let plain = rope.base.powf(-2.0 * pair as f64 / features);
    let blend = |kept: f64, factor: f64| kept.clamp(0.0, 1.0) * (plain - plain / factor) + plain / factor;
    match rope.scaling {
        RopeScaling::None => plain,
        RopeScaling::Linear { factor } => plain / factor,
        RopeScaling::LongRope { long_factors: Some(ref factors), original_positions, .. }
            if text_length as f64 > original_positions =>
        {
            plain / factors[pair]
        }
        RopeScaling::LongRope { ref factors, .. } => plain / factors[pair],
        RopeScaling::Llama3 { factor, low, high, original_positions } => {
            blend((original_positions * plain / TAU - low) / (high - low), factor)
        }
        RopeScaling::Yarn { factor, original_positions, .. } => {
            // The pair that makes this many turns over the original positions.
            let turning =
                |turns: f64| features * (original_positions / (turns * TAU)).ln() / (2.0 * rope.base.ln());
            let (first, last) = (turning(32.0).floor().max(0.0), turning(1.0).ceil().min(features - 1.0));
            blend(1.0 - (pair as f64 - first) / (last - first).max(0.001), factor)
        }
    }
}
