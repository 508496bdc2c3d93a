//! Gated DeltaNet, a linear attention. Each head keeps a matrix that maps keys to values. For each token the matrix
//! decays, is corrected toward the token's value at the token's key, and is then read with the token's query.

use serde::Serialize;

use super::spec::{HeadSharing, InnerFold, OpSpec, SequenceState, TensorSpec};
use crate::Part;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct DeltaNet {
    /// The number of heads of queries and keys. Each serves the same number of value heads.
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_size: usize,
    /// How many tokens the convolution of the queries, keys and values spans.
    pub kernel_size: usize,
    #[serde(skip)]
    pub head_order: ValueHeadOrder,
}

/// Which value heads share a key head. With two key heads, the four value heads have the keys as shown.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ValueHeadOrder {
    /// 0, 0, 1, 1. Checkpoints have this order.
    Grouped,
    /// 0, 1, 0, 1.
    Tiled,
}

impl DeltaNet {
    /// What is added to the squared length of a query or a key before it is normalized.
    pub const LENGTH_EPSILON: f64 = 1e-6;

    pub fn key_width(&self) -> usize {
        self.key_heads * self.head_size
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.head_size
    }

    /// How many value heads each key head serves.
    pub fn group_size(&self) -> usize {
        self.value_heads / self.key_heads
    }

    pub fn key_head_of(&self, value_head: usize) -> usize {
        match self.head_order {
            ValueHeadOrder::Grouped => value_head / self.group_size(),
            ValueHeadOrder::Tiled => value_head % self.key_heads,
        }
    }

    /// The convolution's channels are the queries, then the keys, then the values.
    fn channels(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }
}

impl OpSpec for DeltaNet {
    fn name(&self) -> &'static str {
        "linear attention"
    }

    fn impossible_sizes(&self) -> Option<String> {
        if self.value_heads.is_multiple_of(self.key_heads) {
            return None;
        }
        Some(format!("{} value heads do not divide into {} key heads", self.value_heads, self.key_heads))
    }

    fn tensors(&self, hidden: usize) -> Vec<TensorSpec> {
        let projection =
            |part, rows| TensorSpec::matrix(part, rows, hidden).reading_block_input(Part::DeltaQuery);
        vec![
            projection(Part::DeltaQuery, self.key_width()),
            projection(Part::DeltaKey, self.key_width()),
            projection(Part::DeltaValue, self.value_width()),
            projection(Part::AttentionGate, self.value_width()),
            projection(Part::WriteStrength, self.value_heads),
            projection(Part::Step, self.value_heads),
            TensorSpec::matrix(Part::Convolution, self.channels(), self.kernel_size),
            TensorSpec::vector(Part::StepBias, self.value_heads),
            TensorSpec::vector(Part::DecayLog, self.value_heads),
            TensorSpec::vector(Part::StateNorm, self.head_size),
            TensorSpec::matrix(Part::StateOutput, hidden, self.value_width()).ending_block(),
        ]
    }

    /// All heads have the same norm, so a scale can move only if it is the same in each of them.
    fn folds(&self) -> Vec<InnerFold> {
        let sharing = HeadSharing { head_size: self.head_size, readers_per_head: self.value_heads };
        vec![InnerFold { head_sharing: Some(sharing), ..InnerFold::new(Part::StateNorm, Part::StateOutput) }]
    }

    fn state(&self) -> SequenceState {
        let recent_inputs = (self.kernel_size - 1) * self.channels();
        SequenceState::Recurrent { values: recent_inputs + self.head_size * self.value_width() }
    }
}
