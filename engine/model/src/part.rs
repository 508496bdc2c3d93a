//! The tensors that a layer can have, each named by what it does there.

/// What a tensor does within its layer. No two tensors of a layer have the same part, apart from a mixture's experts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    // These are the norms around a layer's blocks.
    /// The norm before the attention, or before whichever op mixes the tokens in its place.
    AttentionNorm,
    PostAttentionNorm,
    FeedForwardNorm,
    PostFeedForwardNorm,
    /// The one value that multiplies the residual stream at the end of a layer.
    LayerScale,

    // These belong to attention.
    Query,
    Key,
    Value,
    /// The norm that is applied to each head's query.
    QueryNorm,
    KeyNorm,
    /// The matrix whose sigmoid multiplies what the heads give.
    AttentionGate,
    /// For each head, the score of a key that has no value, and so only takes attention away from the tokens.
    Sinks,
    /// The attention's output projection.
    Output,

    // These belong to an MLP, or to each expert of a mixture.
    Gate,
    Up,
    Down,

    // These belong to a mixture of experts.
    Router,
    /// What is added to the experts' scores to choose among them, but not to weigh them.
    SelectionBias,
    SharedGate,
    SharedUp,
    SharedDown,
    /// The one row whose sigmoid multiplies the shared expert's output.
    SharedExpertGate,
}

/// How a tensor is used, which decides whether it may be quantized.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TensorKind {
    Matrix,
    /// A matrix that stays in float32, because it is small and sensitive to rounding, such as a router.
    FloatMatrix,
    /// The kernel of a depthwise convolution: a row of taps for each channel. It stays in float32.
    Kernel,
    Norm,
    /// Learned values that are no norm, such as one for each head.
    Vector,
}

impl Part {
    /// The attention's input projections, in the order in which fused tensors hold them.
    pub const PROJECTIONS: [Self; 3] = [Self::Query, Self::Key, Self::Value];

    pub fn kind(self) -> TensorKind {
        match self {
            Self::AttentionNorm | Self::PostAttentionNorm => TensorKind::Norm,
            Self::FeedForwardNorm | Self::PostFeedForwardNorm => TensorKind::Norm,
            Self::LayerScale => TensorKind::Vector,

            Self::Query | Self::Key | Self::Value | Self::AttentionGate | Self::Output => TensorKind::Matrix,
            Self::QueryNorm | Self::KeyNorm => TensorKind::Norm,
            Self::Sinks => TensorKind::Vector,

            Self::Gate | Self::Up | Self::Down => TensorKind::Matrix,

            Self::SharedGate | Self::SharedUp | Self::SharedDown => TensorKind::Matrix,
            Self::Router | Self::SharedExpertGate => TensorKind::FloatMatrix,
            Self::SelectionBias => TensorKind::Vector,
        }
    }
}
