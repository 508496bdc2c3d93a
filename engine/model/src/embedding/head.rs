//! The layers that follow the pooling.

use serde::{Deserialize, Serialize};

use crate::{Shape, TensorKind};

/// What a model computes from a text's pooled vector `x`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PooledHead {
    /// The text's vector is `output(dense(x))`. The value between the two has this width, and neither has a bias.
    Projection { width: usize },
    /// The score is `output(tanh(dense(x)))`, and both have a bias.
    Classifier,
    /// The score is `output(layer_norm(gelu(dense(x))))`, and only `output` has a bias.
    NormalizedClassifier { epsilon: f64 },
    /// The score is the logit of one token minus that of another. `output` has their two rows of the model's head.
    TokenLogits { true_token: u32, false_token: u32 },
}

/// A tensor of a [`PooledHead`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum PooledPart {
    Dense,
    DenseBias,
    Norm,
    Output,
    OutputBias,
}

impl PooledHead {
    pub fn parts(self) -> &'static [PooledPart] {
        use PooledPart::*;
        match self {
            Self::Projection { .. } => &[Dense, Output],
            Self::Classifier => &[Dense, DenseBias, Output, OutputBias],
            Self::NormalizedClassifier { .. } => &[Dense, Norm, Output, OutputBias],
            Self::TokenLogits { .. } => &[Output],
        }
    }

    /// The rows and columns of a part. A vector is one row.
    pub fn shape(self, part: PooledPart, hidden: usize) -> Shape {
        let (width, outputs) = match self {
            Self::Projection { width } => (width, hidden),
            Self::Classifier | Self::NormalizedClassifier { .. } => (hidden, 1),
            Self::TokenLogits { .. } => (hidden, 2),
        };
        match part {
            PooledPart::Dense => Shape { rows: width, columns: hidden },
            PooledPart::DenseBias | PooledPart::Norm => Shape { rows: 1, columns: width },
            PooledPart::Output => Shape { rows: outputs, columns: width },
            PooledPart::OutputBias => Shape { rows: 1, columns: outputs },
        }
    }

    /// The bias that is added to a part's output, if this head has one.
    pub(crate) fn bias(self, part: PooledPart) -> Option<PooledPart> {
        self.parts().iter().copied().find(|bias| *bias != part && bias.weight() == part)
    }
}

impl PooledPart {
    /// For a bias, the part that it belongs to. Any other part is returned as it is.
    pub(crate) fn weight(self) -> Self {
        match self {
            Self::DenseBias => Self::Dense,
            Self::OutputBias => Self::Output,
            Self::Dense | Self::Norm | Self::Output => self,
        }
    }

    pub(crate) fn kind(self) -> TensorKind {
        match self {
            Self::Dense | Self::Output => TensorKind::FloatMatrix,
            Self::Norm => TensorKind::Norm,
            Self::DenseBias | Self::OutputBias => TensorKind::Vector,
        }
    }
}
