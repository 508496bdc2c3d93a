//! Describes a model's architecture, independently of any file format.

use serde::Serialize;

use crate::{Attention, Block, BlockId, Embedding, Layer, Part, PooledHead, Rope, RopePairing, RopeScaling};

/// The sizes and features of a model: all that its forward pass depends on, apart from the weights.
#[derive(Debug, Clone, PartialEq)]
pub struct Description {
    /// The config's `model_type`.
    pub family: &'static str,
    /// How llama.cpp runs the model.
    pub gguf: GgufArchitecture,
    pub vocabulary: usize,
    pub hidden: usize,
    pub layers: Vec<Layer>,
    /// The layer that drafts tokens for speculation. A family gives the one that its checkpoints may have, and it is
    /// kept only if [`crate::ModelChanges::prediction_layer`] asks for it.
    pub prediction_layer: Option<Layer>,
    /// The longest context, in tokens.
    pub positions: usize,
    pub norm: Norm,
    pub norm_epsilon: f64,
    /// Whether each norm has a bias, if it is a [`Norm::Layer`].
    pub has_norm_bias: bool,
    /// Whether a norm follows the embedding.
    pub embedding_norm: bool,
    /// Whether a norm follows the last layer.
    pub final_norm: bool,
    pub rope: Option<Rope>,
    pub learned_positions: bool,
    /// The rows of the token type embedding, or 0 if the model has none.
    pub token_types: usize,
    pub window: Option<SlidingWindow>,
    /// Whether the output head is the embedding matrix.
    pub tied_head: bool,
    pub scales: Scales,
    /// With this cap, a logit `x` becomes `cap * tanh(x / cap)`.
    pub logit_cap: Option<f64>,
    /// How many learned vectors come before every prompt.
    pub soft_prompt: usize,
    /// This is set for an embedding model and for a reranker, which give a vector or a score in place of logits.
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
    /// Whether llama.cpp cannot be given vectors in place of tokens, as for a soft prompt. It takes them for an image,
    /// and then aborts or wants a position on each of several axes.
    pub refuses_vectors: bool,
    /// The matrices to which llama.cpp does not apply an unmerged LoRA.
    pub ignores_adapters_on: &'static [Part],
    /// Whether YaRN may have another ramp than the usual one. The GGUF then has keys for it, which our runtime passes
    /// on to llama.cpp.
    pub has_yarn_ramp: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Norm {
    Rms,
    /// LayerNorm, which subtracts the mean.
    Layer,
}

/// In a layer whose attention is windowed, a token attends only to the last `size` tokens, itself included. Where
/// attention goes in both directions, it attends to `size / 2` tokens on each side.
#[derive(Debug, Clone, PartialEq)]
pub struct SlidingWindow {
    pub size: usize,
    /// The rotary positions of those layers, if they have their own.
    pub rope: Option<Rope>,
}

/// Constants that some families put into the forward pass. `None` is Llama's behaviour.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Scales {
    /// This multiplies the rows that are looked up in the embedding, and so does not apply to a soft prompt.
    pub lookup: Option<f64>,
    /// This multiplies all that enters the first layer.
    pub embedding: Option<f64>,
    /// This multiplies each block's output before that is added to the residual stream.
    pub residual: Option<f64>,
    /// The logits are divided by this.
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
            refuses_vectors: false,
            ignores_adapters_on: &[],
            has_yarn_ramp: false,
        }
    }
}

impl Description {
    pub fn block(&self, id: BlockId) -> &Block {
        &self.layer(id.layer).blocks[id.index]
    }

    pub fn blocks_of_layer(&self, layer: usize) -> impl Iterator<Item = BlockId> + use<> {
        (0..self.layer(layer).blocks.len()).map(move |index| BlockId { layer, index })
    }

    /// Every block, in the order of the forward pass. Those of a prediction layer are no part of it.
    pub fn blocks(&self) -> impl Iterator<Item = BlockId> {
        (0..self.layers.len()).flat_map(|layer| self.blocks_of_layer(layer))
    }

    /// Names a block for a message, as in "the attention of layer 3".
    pub fn block_name(&self, id: BlockId) -> String {
        format!("the {} of layer {}", self.block(id).op.spec().name(), id.layer)
    }

    /// The rotary positions that a layer with this attention applies.
    pub fn rope_of(&self, attention: &Attention) -> Option<&Rope> {
        if attention.skips_rope {
            return None;
        }
        match &self.window {
            Some(SlidingWindow { rope: Some(rope), .. }) if attention.is_windowed => Some(rope),
            _ => self.rope.as_ref(),
        }
    }

    /// Whether a token also attends to those after it.
    pub fn is_bidirectional(&self) -> bool {
        self.embedding.as_ref().is_some_and(|embedding| !embedding.is_causal)
    }

    pub fn pooled_head(&self) -> Option<PooledHead> {
        self.embedding.as_ref()?.head
    }

    /// Whether this is a reranker that takes its score from the head of a model that generates text.
    pub(crate) fn scores_by_logits(&self) -> bool {
        matches!(self.pooled_head(), Some(PooledHead::TokenLogits { .. }))
    }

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
