//! Mamba2, a selective state space model. Each head keeps a matrix as its state. A token lets the state decay, adds its
//! values to it along its `B`, and reads it along its `C`. The token's step size scales both the decay and what is added.

use serde::Serialize;

use super::spec::{InnerFold, OpSpec, SequenceState, TensorSpec};
use crate::Part;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Mamba2 {
    pub heads: usize,
    pub head_size: usize,
    /// The length of `B` and of `C`.
    pub state_size: usize,
    /// The heads of a group share `B` and `C`, and their outputs are normalized together.
    pub groups: usize,
    /// How many tokens the convolution sees, the current one included.
    pub taps: usize,
}

impl Mamba2 {
    /// The width of all heads' values together, and of the gate.
    pub fn inner_size(&self) -> usize {
        self.heads * self.head_size
    }

    /// The convolution's channels are the heads' values, then each group's `B`, then each group's `C`.
    pub fn channels(&self) -> usize {
        self.inner_size() + 2 * self.groups * self.state_size
    }
}

impl OpSpec for Mamba2 {
    fn name(&self) -> &'static str {
        "Mamba2 block"
    }

    fn impossible_sizes(&self) -> Option<String> {
        if !self.heads.is_multiple_of(self.groups) {
            return Some(format!("{} Mamba heads do not divide into {} groups", self.heads, self.groups));
        }
        if self.taps < 2 {
            return Some("a convolution must span at least 2 tokens".into());
        }
        None
    }

    fn tensors(&self, hidden: usize) -> Vec<TensorSpec> {
        let projected = self.inner_size() + self.channels() + self.heads;
        vec![
            TensorSpec::matrix(Part::StateInput, projected, hidden).reading_block_input(Part::StateInput),
            TensorSpec::matrix(Part::Convolution, self.channels(), self.taps).with_bias(true),
            TensorSpec::vector(Part::StepBias, self.heads),
            TensorSpec::vector(Part::DecayLog, self.heads),
            TensorSpec::vector(Part::StateSkip, self.heads),
            TensorSpec::vector(Part::StateNorm, self.inner_size()),
            TensorSpec::matrix(Part::StateOutput, hidden, self.inner_size()).ending_block(),
        ]
    }

    fn folds(&self) -> Vec<InnerFold> {
        vec![InnerFold::new(Part::StateNorm, Part::StateOutput)]
    }

    fn state(&self) -> SequenceState {
        SequenceState::Recurrent {
            values: (self.taps - 1) * self.channels() + self.inner_size() * self.state_size,
        }
    }
}
