//! Describes a model's architecture, independently of any file format.

use serde::Serialize;

use crate::{Embedding, Rope, RopePairing, RopeScaling};

/// The sizes and features of a model: all that its forward pass depends on, apart from the weights.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Description {
    /// The config's `model_type`.
    pub family: &'static str,
    /// How llama.cpp runs the model.
    #[serde(skip)]
    pub gguf: GgufArchitecture,
    pub vocabulary: usize,
    pub hidden: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// The width of the feed-forward block, or of one expert.
    pub feed_forward: usize,
    /// The longest context, in tokens.
    pub positions: usize,
    pub norm: Norm,
    pub norm_place: NormPlace,
    pub norm_epsilon: f64,
    /// Whether each head's query and key are normalized.
    pub head_norms: bool,
    /// Whether a norm follows the embedding.
    pub embedding_norm: bool,
    pub rope: Option<Rope>,
    pub learned_positions: bool,
    /// The rows of the token type embedding, or 0 if the model has none.
    pub token_types: usize,
    pub alibi: bool,
    pub window: Option<SlidingWindow>,
    pub activation: Activation,
    /// Whether the activation is applied to a gate projection, which then multiplies the up projection.
    pub gated: bool,
    pub experts: Option<Experts>,
    /// Whether the output head is the embedding matrix.
    pub tied_head: bool,
    /// Whether the query, key and value projections have a bias.
    pub attention_bias: bool,
    /// Whether the attention's output projection has a bias.
    pub output_bias: bool,
    pub feed_forward_bias: bool,
    pub scales: Scales,
    pub caps: SoftCaps,
    /// How many learned vectors come before every prompt.
    pub soft_prompt: usize,
    /// This is set for an embedding model, which sees a whole text at once and gives a vector in place of logits.
    pub embedding: Option<Embedding>,
}

/// What llama.cpp calls an architecture, and how it computes it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct GgufArchitecture {
    pub name: &'static str,
    /// Which features llama.cpp's rotary positions pair.
    pub pairs: RopePairing,
    /// The names of the tensors by which llama.cpp divides the rotary frequencies.
    pub divisors: &'static [&'static str],
    /// Whether query, key and value are one tensor.
    pub fuses_attention: bool,
    /// Whether the gate and the up projection are one tensor.
    pub fuses_gate: bool,
    /// Whether llama.cpp applies a sliding window.
    pub applies_window: bool,
    /// Whether llama.cpp always uses the embedding as the head, and reads no separate one.
    pub ties_head: bool,
    /// Whether llama.cpp applies [`Scales::lookup`] to a soft prompt too.
    pub scales_vectors: bool,
    /// Whether the head must stay in floats. A few of its inputs are so large that even eight bits change the
    /// predictions.
    pub float_head: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Norm {
    Rms,
    /// LayerNorm, which subtracts the mean and has a bias.
    Layer,
}

/// Where the attention and the feed-forward block have their norms.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NormPlace {
    Before,
    /// There is one norm on the block's input, and one on its output.
    Around,
    /// The norm is applied to the sum of the block's input and output. Such a model has no final norm.
    After,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
}

/// In some layers a token attends only to the last `size` tokens, itself included.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct SlidingWindow {
    pub size: usize,
    /// For each layer, whether it has the window.
    pub layers: Vec<bool>,
    /// The rotary base of those layers, if they have their own. They then have no rotary scaling.
    pub rope_base: Option<f64>,
}

/// A mixture of experts. The router takes a softmax over the `used` best of them.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Experts {
    pub count: usize,
    pub used: usize,
}

/// Constants that some families put into the forward pass. `None` is Llama's behaviour.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Scales {
    /// This multiplies the rows that are looked up in the embedding, and so does not apply to a soft prompt.
    pub lookup: Option<f64>,
    /// This multiplies all that enters the first layer.
    pub embedding: Option<f64>,
    /// This multiplies the attention scores, in place of `1 / sqrt(head_size)`.
    pub attention: Option<f64>,
    /// This multiplies each block's output before that is added to the residual stream.
    pub residual: Option<f64>,
    /// The logits are divided by this.
    pub logits: Option<f64>,
}

/// Soft caps on attention scores and logits: a value `x` becomes `cap * tanh(x / cap)`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct SoftCaps {
    pub attention: Option<f64>,
    pub logits: Option<f64>,
}

impl GgufArchitecture {
    /// An architecture with the most common behaviour.
    pub(crate) const fn named(name: &'static str) -> Self {
        Self {
            name,
            pairs: RopePairing::Halves,
            divisors: &[],
            fuses_attention: false,
            fuses_gate: false,
            applies_window: false,
            ties_head: false,
            scales_vectors: false,
            float_head: false,
        }
    }
}

impl Description {
    /// The size of a sliding window that llama.cpp would ignore. Texts up to that size are still computed correctly.
    pub fn ignored_window(&self) -> Option<usize> {
        let size = self.window.as_ref()?.size;
        if !self.gguf.applies_window && size < self.positions { Some(size) } else { None }
    }

    /// The length of the longest text that gets LongRoPE's short factors, if there can be longer ones.
    pub fn short_rope_positions(&self) -> Option<usize> {
        match self.rope.as_ref()?.scaling {
            RopeScaling::LongRope { long_factors: Some(_), original_positions, .. } => {
                Some(original_positions as usize)
            }
            _ => None,
        }
    }

    /// Whether llama.cpp wants the rows of queries and keys in another order than the checkpoint has.
    pub fn pairs_differ(&self) -> bool {
        self.rope.as_ref().is_some_and(|rope| rope.pairs != self.gguf.pairs)
    }
}
