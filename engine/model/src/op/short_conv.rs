//! LFM2's gated short convolution: `output(output_gate(x) * convolution(input_gate(x) * values(x)))`. The convolution
//! runs over a token and the few before it, in each channel by itself.

use serde::Serialize;

use super::spec::{InnerFold, OpSpec, SequenceState, TensorSpec};
use crate::Part;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct ShortConv {
    pub channels: usize,
    /// How many tokens the convolution sees, the current one included.
    pub taps: usize,
}

impl ShortConv {
    /// The input projections, in the order in which checkpoints and GGUFs hold them in one tensor.
    pub const PROJECTIONS: [Part; 3] =
        [Part::ShortConvInputGate, Part::ShortConvOutputGate, Part::ShortConvValues];
}

impl OpSpec for ShortConv {
    fn name(&self) -> &'static str {
        "short convolution"
    }

    fn impossible_sizes(&self) -> Option<String> {
        if self.taps >= 2 { None } else { Some("a convolution must span at least 2 tokens".into()) }
    }

    fn tensors(&self, hidden: usize) -> Vec<TensorSpec> {
        let projection = |part| {
            TensorSpec::matrix(part, self.channels, hidden).reading_block_input(Part::ShortConvInputGate)
        };
        let mut tensors = Vec::from(Self::PROJECTIONS.map(projection));
        tensors.push(TensorSpec::matrix(Part::ShortConvKernel, self.channels, self.taps));
        tensors.push(TensorSpec::matrix(Part::ShortConvOutput, hidden, self.channels).ending_block());
        tensors
    }

    /// The gate has no activation function, so a scale passes through it.
    fn folds(&self) -> Vec<InnerFold> {
        vec![InnerFold::new(Part::ShortConvOutputGate, Part::ShortConvOutput)]
    }

    fn state(&self) -> SequenceState {
        SequenceState::Recurrent { values: (self.taps - 1) * self.channels }
    }
}
