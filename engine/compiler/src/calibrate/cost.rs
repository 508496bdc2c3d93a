//! Estimates the time, memory and disk that a calibration takes, from a model's sizes alone.

use enginery_model::Summary;

use super::calibration::Method;
use super::sensitivity::{HEAD_TOKENS, SENSITIVITY_TOKENS};
use crate::quantize::instruction_set;

const GATE_TOKENS: f64 = 2048.0;
const F32_BYTES: f64 = 4.0;

#[derive(Debug, Clone, Copy, Default)]
pub struct CalibrationCost {
    /// The number of multiply-adds. Other work is counted as the multiply-adds that would take the same time.
    operations: f64,
    pub memory_bytes: u64,
    /// The disk space that the work folder needs besides the quantized weights.
    pub disk_bytes: u64,
}

impl CalibrationCost {
    /// `engines` is how many engines the build may try. If that is more than one, each is also gated.
    pub fn estimate(
        model: &Summary,
        method: Method,
        corrects_drift: bool,
        tokens: usize,
        measures_sensitivity: bool,
        engines: usize,
    ) -> Self {
        let hidden = model.hidden as f64;
        let width = model.feed_forward as f64;
        let layers = model.layers as f64;
        let tokens = tokens as f64;
        let experts = model.expert_count.unwrap_or(1) as f64;
        let used = model.experts_used.unwrap_or(1) as f64;

        // These are numbers of weights.
        let attention = 2.0 * hidden * ((model.heads + model.kv_heads) * model.head_size) as f64;
        let mlp = 3.0 * hidden * width;
        let head = hidden * model.vocabulary as f64;

        // These are operations: the first two for one token in one layer, and the third for one layer.
        let forward = attention + used * mlp + 2500.0 * hidden;
        let moments = (3.5 + 1.5 * used) * hidden * hidden + used * width * (0.5 * width + hidden);
        let solving = 3.0 * (attention * hidden + experts * mlp * (2.0 * hidden + width) / 3.0)
            + experts * width.powi(3) / 4.0;

        let rounding = 1500.0 * (layers * (attention + experts * mlp) + head);
        let calibrating = match method {
            Method::Gptq if !corrects_drift => layers * (tokens * (forward + moments / 2.0) + solving / 3.0),
            Method::Gptq => layers * (tokens * (2.0 * forward + moments) + solving) + head * hidden,
            Method::Rtn => 0.0,
            Method::Awq | Method::Smoothquant => layers * tokens * forward,
        };
        let mut operations = rounding + calibrating;
        if engines > 1 {
            operations = engines as f64 * (operations + GATE_TOKENS * (layers * forward + 2.0 * head));
        }
        let analysed_tokens = if measures_sensitivity { tokens.min(SENSITIVITY_TOKENS as f64) } else { 0.0 };
        operations += analysed_tokens * (layers * (4.0 * forward + moments / 4.0) + 3.0 * head);

        // These are numbers of floats that are held at once.
        let hessians = if method == Method::Gptq { 3.0 * width.max(hidden).powi(2) } else { 0.0 };
        let routed = if experts > 1.0 { 2.0 * used * hidden } else { 0.0 };
        let calibration_floats =
            tokens * (3.0 * width * used / experts + 14.0 * hidden + routed) + hessians + mlp;
        let logits = analysed_tokens.min(HEAD_TOKENS as f64) * 2.0 * model.vocabulary as f64;
        let analysis_floats = analysed_tokens * (8.0 * width + 16.0 * hidden) + logits + hessians;
        let saved_rows = (4.0 * tokens).max(2.0 * layers * analysed_tokens);
        Self {
            operations,
            memory_bytes: (F32_BYTES * calibration_floats.max(analysis_floats)) as u64,
            disk_bytes: (F32_BYTES * hidden * saved_rows) as u64,
        }
    }

    pub fn seconds(&self, threads: usize) -> f64 {
        let operations_per_second = if instruction_set() == "AVX-512" { 25e9 } else { 15e9 };
        self.operations / (operations_per_second * threads as f64)
    }
}
