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
    /// The square of ReLU.
    Relu2,
    /// gpt-oss's form of a gated block: `g * sigmoid(1.702 * g) * (u + 1)`. Here `g` is the gate's output, but at most
    /// 7, and `u` is the up projection's, but from -7 to 7.
    ClampedSwiglu,
}

impl Activation {
    pub const SWIGLU_ALPHA: f64 = 1.702;
    pub const SWIGLU_LIMIT: f64 = 7.0;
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

    /// Without a gate, the up projection goes through the activation function, which no scale can pass. Nor can one
    /// pass a clamp.
    pub(super) fn fold_named(&self, parts: MlpParts) -> Option<InnerFold> {
        let is_linear_in_up = self.gated && self.activation != Activation::ClampedSwiglu;
        is_linear_in_up.then(|| InnerFold::new(parts.up, parts.down))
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
