//! A model, in terms that no file format owns.

use serde::Serialize;

use crate::{Embedding, Pairs, Rope};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Description {
    /// The config's `model_type`.
    pub family: &'static str,
    #[serde(skip)]
    pub gguf: Architecture,
    pub vocabulary: usize,
    pub hidden: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// The width of the feed-forward block, or of one expert.
    pub feed_forward: usize,
    pub positions: usize,
    pub norm: Norm,
    pub norm_place: NormPlace,
    pub norm_epsilon: f64,
    /// Each head's query and key are normalized.
    pub head_norms: bool,
    pub embedding_norm: bool,
    pub rope: Option<Rope>,
    pub learned_positions: bool,
    pub token_types: usize,
    pub alibi: bool,
    pub window: Option<Window>,
    pub activation: Activation,
    /// The activation is that of a gate, which multiplies the up projection.
    pub gated: bool,
    pub experts: Option<Experts>,
    /// The output head is the embedding.
    pub tied_head: bool,
    /// Of the query, key and value.
    pub attention_bias: bool,
    pub output_bias: bool,
    pub feed_forward_bias: bool,
    pub scales: Scales,
    pub caps: Caps,
    /// How many learned vectors come before every prompt.
    pub soft_prompt: usize,
    /// Set for a model that sees a whole text at once, and gives a vector in place of logits.
    pub embedding: Option<Embedding>,
}

/// What llama.cpp calls an architecture, and what it does with it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Architecture {
    pub name: &'static str,
    pub pairs: Pairs,
    /// The tensors by which it divides the rotary frequencies.
    pub divisors: &'static [&'static str],
    /// Query, key and value are one tensor.
    pub fuses_attention: bool,
    /// Gate and up projection are one tensor.
    pub fuses_gate: bool,
    pub applies_window: bool,
    /// It reads no head of its own.
    pub ties_head: bool,
    /// It applies [`Scales::lookup`] to a soft prompt too.
    pub scales_vectors: bool,
    /// A few inputs of its head are so large that even eight bits change the predictions.
    pub float_head: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Norm {
    Rms,
    /// Takes out the mean, and has a bias.
    Layer,
}

/// Where the attention and the feed-forward block have their norms.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NormPlace {
    Before,
    Around,
    /// On the sum of the block's input and output. Such a model has no final norm.
    After,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
}

/// In some layers a token sees only the last `size` tokens, itself included.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Window {
    pub size: usize,
    pub layers: Vec<bool>,
    /// If those layers have a rotary base of their own. They then have no scaling.
    pub rope_base: Option<f64>,
}

/// The router takes a softmax over the `used` best experts.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Experts {
    pub count: usize,
    pub used: usize,
}

/// Constants that some families put into the forward pass. `None` is Llama's behaviour.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Scales {
    /// Of the embedding's rows, so not of a soft prompt.
    pub lookup: Option<f64>,
    /// Of all that enters the first layer.
    pub embedding: Option<f64>,
    /// Stands in for `1 / sqrt(head_size)`.
    pub attention: Option<f64>,
    pub residual: Option<f64>,
    /// The logits are divided by it.
    pub logits: Option<f64>,
}

/// A value `x` becomes `cap * tanh(x / cap)`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Caps {
    pub attention: Option<f64>,
    pub logits: Option<f64>,
}

impl Architecture {
    /// With what most of them do.
    pub(crate) const fn named(name: &'static str) -> Self {
        Self {
            name,
            pairs: Pairs::Halves,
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
    /// A window that llama.cpp would ignore. Up to its size, that changes nothing.
    pub fn ignored_window(&self) -> Option<usize> {
        let size = self.window.as_ref().map(|window| window.size);
        size.filter(|size| !self.gguf.applies_window && *size < self.positions)
    }

    /// Whether llama.cpp wants the rows of queries and keys in another order than the checkpoint has.
    pub fn pairs_differ(&self) -> bool {
        self.rope.as_ref().is_some_and(|rope| rope.pairs != self.gguf.pairs)
    }
}
