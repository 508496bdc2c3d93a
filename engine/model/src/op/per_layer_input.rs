//! Gives a layer a second, narrow embedding of each token: `output(activation(gate(x)) * embedding)`.
//!
//! That embedding is the sum of the layer's columns of [`crate::Role::PerLayerEmbedding`], and of a projection of the
//! first layer's input.

use serde::Serialize;

use super::mlp::Activation;
use super::spec::{InnerFold, OpSpec, SequenceState, TensorSpec};
use crate::Part;

/// If one layer of a model has this op, all do.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct PerLayerInput {
    pub width: usize,
    pub activation: Activation,
}

impl OpSpec for PerLayerInput {
    fn name(&self) -> &'static str {
        "per-layer input"
    }

    fn tensors(&self, hidden: usize) -> Vec<TensorSpec> {
        vec![
            TensorSpec::matrix(Part::EmbeddingProjection, self.width, hidden),
            TensorSpec::matrix(Part::PerLayerGate, self.width, hidden)
                .reading_block_input(Part::PerLayerGate),
            TensorSpec::matrix(Part::PerLayerOutput, hidden, self.width).ending_block(),
        ]
    }

    fn folds(&self) -> Vec<InnerFold> {
        Vec::new()
    }

    fn state(&self) -> SequenceState {
        SequenceState::None
    }
}
