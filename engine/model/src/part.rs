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
    /// For each head, the score of a key that has no value, and so only takes attention away from the tokens.
    Sinks,
    /// The attention's output projection.
    Output,

    // These belong to a DeltaNet.
    DeltaQuery,
    DeltaKey,
    DeltaValue,
    /// The matrix whose SiLU multiplies what the heads give.
    AttentionGate,
    /// The matrix whose sigmoid says how far a token corrects each head's state.
    WriteStrength,
    /// The matrix that gives the length of each head's time step.
    Step,

    // These belong to any op with a state that decays.
    Convolution,
    StepBias,
    /// The logarithm of the rate at which each head's state decays.
    DecayLog,
    /// The norm of what is read from the state.
    StateNorm,
    StateOutput,

    // These belong to a prediction layer, outside its blocks.
    PredictionEmbeddingNorm,
    /// The norm of the model's final hidden state.
    PredictionStateNorm,
    /// The matrix that makes the layer's input of the next token's embedding and, after it, the hidden state.
    PredictionInput,
    /// The norm before the head.
    PredictionNorm,

    // These belong to Mamba2.
    /// The matrix that gives the gate, the convolution's channels and the heads' time steps, in that order.
    StateInput,
    /// For each head, the factor with which its values also go around its state.
    StateSkip,

    // These belong to latent attention. A `Down` matrix makes a latent, and an `Up` matrix expands one for all heads.
    QueryDown,
    QueryLatentNorm,
    QueryUp,
    KvDown,
    KvLatentNorm,
    KeyUp,
    ValueUp,
    /// The matrix for the rotated features of the key, which all heads share.
    RotaryKey,

    // These belong to a short convolution.
    /// The matrix whose output multiplies the values before the convolution.
    ShortConvInputGate,
    /// The matrix whose output multiplies the convolution's result.
    ShortConvOutputGate,
    ShortConvValues,
    ShortConvKernel,
    ShortConvOutput,

    // These belong to an MLP, or to each expert of a mixture.
    Gate,
    Up,
    Down,

    // These belong to a mixture of experts.
    Router,
    /// What is added to the experts' scores to choose among them, but not to weigh them.
    SelectionBias,
    /// The matrix that narrows the block's input for the experts.
    LatentDown,
    /// The matrix that widens the sum of the experts' outputs again.
    LatentUp,
    SharedGate,
    SharedUp,
    SharedDown,
    /// The one row whose sigmoid multiplies the shared expert's output.
    SharedExpertGate,

    // These belong to a mixture of experts beside an MLP.
    RouterNorm,
    /// For each expert, the factor of its output.
    ExpertScales,
    ExpertsNorm,
    PostExpertsNorm,
    PostSharedNorm,

    // These belong to the per-layer input.
    /// The layer's rows of the matrix that projects a token's embedding.
    EmbeddingProjection,
    PerLayerGate,
    PerLayerOutput,
    PostPerLayerNorm,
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

            Self::Query | Self::Key | Self::Value | Self::Output => TensorKind::Matrix,
            Self::QueryNorm | Self::KeyNorm => TensorKind::Norm,
            Self::Sinks => TensorKind::Vector,

            Self::DeltaQuery | Self::DeltaKey | Self::DeltaValue | Self::AttentionGate => TensorKind::Matrix,
            Self::WriteStrength | Self::Step => TensorKind::FloatMatrix,

            Self::Convolution => TensorKind::Kernel,
            Self::StepBias | Self::DecayLog => TensorKind::Vector,
            Self::StateNorm => TensorKind::Norm,
            Self::StateOutput => TensorKind::Matrix,

            Self::PredictionEmbeddingNorm | Self::PredictionStateNorm | Self::PredictionNorm => {
                TensorKind::Norm
            }
            Self::PredictionInput => TensorKind::Matrix,

            Self::StateInput => TensorKind::Matrix,
            Self::StateSkip => TensorKind::Vector,

            Self::QueryDown | Self::QueryUp | Self::KvDown | Self::RotaryKey => TensorKind::Matrix,
            Self::KeyUp | Self::ValueUp => TensorKind::Matrix,
            Self::QueryLatentNorm | Self::KvLatentNorm => TensorKind::Norm,

            Self::ShortConvInputGate | Self::ShortConvOutputGate => TensorKind::Matrix,
            Self::ShortConvValues | Self::ShortConvOutput => TensorKind::Matrix,
            Self::ShortConvKernel => TensorKind::Kernel,

            Self::Gate | Self::Up | Self::Down => TensorKind::Matrix,

            Self::SharedGate | Self::SharedUp | Self::SharedDown => TensorKind::Matrix,
            Self::LatentDown | Self::LatentUp => TensorKind::Matrix,
            Self::Router | Self::SharedExpertGate => TensorKind::FloatMatrix,
            Self::SelectionBias => TensorKind::Vector,

            Self::RouterNorm | Self::ExpertsNorm => TensorKind::Norm,
            Self::PostExpertsNorm | Self::PostSharedNorm => TensorKind::Norm,
            Self::ExpertScales => TensorKind::Vector,

            Self::EmbeddingProjection | Self::PerLayerGate | Self::PerLayerOutput => TensorKind::Matrix,
            Self::PostPerLayerNorm => TensorKind::Norm,
        }
    }
}
