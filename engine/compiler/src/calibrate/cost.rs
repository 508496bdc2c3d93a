//! What a calibration will take, from a model's sizes alone.

use enginery_model::Summary;

use super::{Method, SURVEY_TOKENS};
use crate::quantize::instruction_set;

const GATE_TOKENS: f64 = 2048.0;

#[derive(Debug, Clone, Copy, Default)]
pub struct Cost {
    /// Multiplications, each with its addition. Other work is counted as the number that takes as long.
    operations: f64,
    pub memory_bytes: u64,
    /// In the work folder, beside the rounded weights.
    pub disk_bytes: u64,
}

impl Cost {
    /// `engines` is how many the build may try. If that is more than one, each is also gated.
    pub fn of(
        model: &Summary,
        (method, corrects_drift): (Method, bool),
        tokens: usize,
        surveys: bool,
        engines: usize,
    ) -> Self {
        let [hidden, width, layers, tokens] =
            [model.hidden, model.feed_forward, model.layers, tokens].map(|size| size as f64);
        let [experts, used] = [model.expert_count, model.experts_used].map(|count| count.unwrap_or(1) as f64);
        let attention = 2.0 * hidden * ((model.heads + model.kv_heads) * model.head_size) as f64;
        let (dense, head) = (3.0 * hidden * width, hidden * model.vocabulary as f64);
        // For one token in one layer, and for one layer whatever the tokens.
        let forward = attention + used * dense + 2500.0 * hidden;
        let moments = (3.5 + 1.5 * used) * hidden * hidden + used * width * (0.5 * width + hidden);
        let solving = 3.0 * (attention * hidden + experts * dense * (2.0 * hidden + width) / 3.0)
            + experts * width.powi(3) / 4.0;
        let rounding = 1500.0 * (layers * (attention + experts * dense) + head);
        let mut operations = rounding
            + match method {
                Method::Gptq if !corrects_drift => {
                    layers * (tokens * (forward + moments / 2.0) + solving / 3.0)
                }
                Method::Gptq => layers * (tokens * (2.0 * forward + moments) + solving) + head * hidden,
                Method::Rtn => 0.0,
                Method::Awq | Method::Smoothquant => layers * tokens * forward,
            };
        if engines > 1 {
            operations = engines as f64 * (operations + GATE_TOKENS * (layers * forward + 2.0 * head));
        }
        let surveyed = if surveys { tokens.min(SURVEY_TOKENS as f64) } else { 0.0 };
        operations += surveyed * (layers * (4.0 * forward + moments / 4.0) + 3.0 * head);
        let matrices = if method == Method::Gptq { 3.0 * width.max(hidden).powi(2) } else { 0.0 };
        let routed = if experts > 1.0 { 2.0 * used * hidden } else { 0.0 };
        let calibrating = tokens * (3.0 * width * used / experts + 14.0 * hidden + routed)
            + matrices
            + 3.0 * hidden * width;
        let surveying = surveyed * (8.0 * width + 16.0 * hidden)
            + surveyed.min(512.0) * 2.0 * model.vocabulary as f64
            + matrices;
        Self {
            operations,
            memory_bytes: (4.0 * calibrating.max(surveying)) as u64,
            disk_bytes: (4.0 * hidden * (4.0 * tokens).max(2.0 * layers * surveyed)) as u64,
        }
    }

    pub fn seconds(&self, threads: usize) -> f64 {
        let rate = if instruction_set() == "AVX-512" { 25e9 } else { 15e9 };
        self.operations / (rate * threads as f64)
    }
}
