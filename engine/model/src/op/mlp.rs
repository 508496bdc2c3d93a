//! The dense feed-forward network: `down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`.

use serde::Serialize;

use super::spec::{InnerFold, OpSpec, SequenceState, TensorSpec};
use crate::Part;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Mlp {
    pub width: usize,
    pub activation: Activation,
    /// Whether the activation is applied to a gate projection, which then multiplies the up projection.
    pub gated: bool,
    pub has_bias: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    #[default]
    Silu,
    Gelu,
    GeluTanh,
}

/// The parts under which an MLP has its matrices.
#[derive(Debug, Clone, Copy)]
pub struct MlpParts {
    pub gate: Part,
    pub up: Part,
    pub down: Part,
}

impl MlpParts {
    pub const STANDARD: Self = Self { gate: Part::Gate, up: Part::Up, down: Part::Down };
    pub const SHARED_EXPERT: Self =
        Self { gate: Part::SharedGate, up: Part::SharedUp, down: Part::SharedDown };
}

impl Mlp {
    pub(super) fn tensors_named(&self, parts: MlpParts, hidden: usize) -> Vec<TensorSpec> {
        let projection = |part| TensorSpec::matrix(part, self.width, hidden).reading_block_input(parts.up);
        let mut tensors = Vec::new();
        if self.gated {
            tensors.push(projection(parts.gate));
        }
        tensors.push(projection(parts.up));
        tensors.push(TensorSpec::matrix(parts.down, hidden, self.width).ending_block());
        tensors.into_iter().map(|tensor| tensor.with_bias(self.has_bias)).collect()
    }

    /// Without a gate, the up projection goes through the activation function, which no scale can pass.
    pub(super) fn fold_named(&self, parts: MlpParts) -> Option<InnerFold> {
        self.gated.then(|| InnerFold::new(parts.up, parts.down))
    }
}

impl OpSpec for Mlp {
    fn name(&self) -> &'static str {
        "feed-forward block"
    }

    fn tensors(&self, hidden: usize) -> Vec<TensorSpec> {
        self.tensors_named(MlpParts::STANDARD, hidden)
    }

    fn folds(&self) -> Vec<InnerFold> {
        self.fold_named(MlpParts::STANDARD).into_iter().collect()
    }

    fn state(&self) -> SequenceState {
        SequenceState::None
    }
}
