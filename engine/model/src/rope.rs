//! The types that describe rotary positions.

use serde::Serialize;

/// The GGUF key for YaRN's `truncate`, which llama.cpp has none for. Only the architecture `gpt-oss` has it, and there it
/// is false by default, as in the published models.
pub const YARN_TRUNCATE_KEY: &str = "enginery.rope.yarn_truncate";

/// A model's rotary position embedding.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Rope {
    pub base: f64,
    pub scaling: RopeScaling,
    /// How many of a head's features are rotated, counted from its first.
    pub features: usize,
    pub pairs: RopePairing,
}

/// Which two features of a head are rotated together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RopePairing {
    /// Each feature of the first half is paired with its counterpart in the second half, as in `transformers`.
    Halves,
    /// Each even feature is paired with the next one.
    Neighbours,
}

/// How the frequencies are stretched for a longer context. An `attention_factor` multiplies both sine and cosine.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        original_positions: f64,
    },
    /// Only the first pairs turn, at the frequencies that they would have if all did, divided by `factor`.
    Proportional {
        turning_pairs: usize,
        factor: f64,
    },
    Yarn {
        factor: f64,
        original_positions: f64,
        attention_factor: f64,
        /// Whether the ramp between the kept and the stretched frequencies starts and ends at whole pairs of features.
        #[serde(skip_serializing_if = "Clone::clone")]
        truncate: bool,
        #[serde(skip_serializing_if = "YarnRamp::is_usual")]
        ramp: YarnRamp,
    },
    LongRope {
        /// The divisors of the frequencies for a text that fits into the original positions.
        factors: Vec<f64>,
        /// The divisors at every position of a longer text. They are absent if the model's positions end at the
        /// original ones.
        #[serde(skip_serializing_if = "Option::is_none")]
        long_factors: Option<Vec<f64>>,
        original_positions: f64,
        attention_factor: f64,
    },
}

/// YaRN keeps the frequencies that make more than `beta_fast` turns over the original positions, and fully scales those
/// that make fewer than `beta_slow`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct YarnRamp {
    pub beta_fast: f64,
    pub beta_slow: f64,
}

impl YarnRamp {
    pub const USUAL: Self = Self { beta_fast: 32.0, beta_slow: 1.0 };

    pub fn is_usual(&self) -> bool {
        *self == Self::USUAL
    }
}
