//! Self-attention, with groups of query heads that share a head of keys and values.

use serde::Serialize;

use super::spec::{HeadSharing, InnerFold, OpSpec, SequenceState, TensorSpec};
use crate::Part;

/// The default of each option is Llama's behaviour.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Whether a token attends only within the model's sliding window.
    pub is_windowed: bool,
    /// Whether this layer leaves out the model's rotary positions.
    pub skips_rope: bool,
    pub alibi: bool,
    /// Whether each head's query and key are normalized.
    pub head_norms: bool,
    /// Whether the query, key and value projections have a bias.
    pub input_bias: bool,
    pub output_bias: bool,
    /// This multiplies the scores, in place of `1 / sqrt(head_size)`.
    pub scale: Option<f64>,
    /// With this cap, a score `x` becomes `cap * tanh(x / cap)`.
    pub score_cap: Option<f64>,
    pub temperature: Option<QueryTemperature>,
    /// Whether the query projection follows each head's query with a gate, whose sigmoid multiplies the head's output.
    pub has_output_gate: bool,
    /// Whether it has [`Part::Sinks`].
    pub has_sinks: bool,
    /// Whether each head's value is divided by its root mean square.
    pub normalizes_values: bool,
    /// Whether the key projection's output, before its norm, also serves as the values.
    pub keys_are_values: bool,
    /// The earlier layer whose keys and values this one reads. It then has none of its own.
    pub kv_source: Option<usize>,
}

/// The query at a position is multiplied by `1 + strength * ln(1 + floor(position / period))`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct QueryTemperature {
    pub strength: f64,
    pub period: usize,
}

impl Attention {
    pub fn score_scale(&self) -> f64 {
        self.scale.unwrap_or((self.head_size as f64).powf(-0.5))
    }

    /// Whether the values are the output of a value projection of this layer, and go into the heads unchanged.
    pub fn has_plain_values(&self) -> bool {
        self.kv_source.is_none() && !self.keys_are_values && !self.normalizes_values
    }

    /// Whether it has none of the options that only a few families use.
    pub fn is_plain(&self) -> bool {
        let has_extra_steps = self.temperature.is_some() || self.has_output_gate || self.has_sinks;
        self.has_plain_values() && !has_extra_steps && !self.skips_rope
    }
}

impl OpSpec for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn impossible_sizes(&self) -> Option<String> {
        if self.heads.is_multiple_of(self.kv_heads) {
            return None;
        }
        Some(format!("{} heads do not divide into {} KV heads", self.heads, self.kv_heads))
    }

    fn tensors(&self, hidden: usize) -> Vec<TensorSpec> {
        let query_width = self.heads * self.head_size;
        let kv_width = self.kv_heads * self.head_size;
        let projection = |part, rows| {
            TensorSpec::matrix(part, rows, hidden).with_bias(self.input_bias).reading_block_input(Part::Query)
        };
        let has_keys = self.kv_source.is_none();

        let gate_width = if self.has_output_gate { query_width } else { 0 };
        let mut tensors = vec![projection(Part::Query, query_width + gate_width)];
        if has_keys {
            tensors.push(projection(Part::Key, kv_width));
        }
        if has_keys && !self.keys_are_values {
            tensors.push(projection(Part::Value, kv_width));
        }
        if self.head_norms {
            tensors.push(TensorSpec::vector(Part::QueryNorm, self.head_size));
        }
        if self.head_norms && has_keys {
            tensors.push(TensorSpec::vector(Part::KeyNorm, self.head_size));
        }
        if self.has_sinks {
            tensors.push(TensorSpec::vector(Part::Sinks, self.heads));
        }
        let output = TensorSpec::matrix(Part::Output, hidden, query_width);
        tensors.push(output.with_bias(self.output_bias).ending_block());
        tensors
    }

    fn folds(&self) -> Vec<InnerFold> {
        if !self.has_plain_values() {
            return Vec::new();
        }
        let sharing = HeadSharing { head_size: self.head_size, readers_per_head: self.heads / self.kv_heads };
        vec![InnerFold { head_sharing: Some(sharing), ..InnerFold::new(Part::Value, Part::Output) }]
    }

    fn state(&self) -> SequenceState {
        if self.kv_source.is_some() {
            return SequenceState::None;
        }
        let values_per_token = 2 * self.kv_heads * self.head_size;
        SequenceState::KvCache { values_per_token, is_windowed: self.is_windowed }
    }
}
