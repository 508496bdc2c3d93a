//! DeepSeek's multi-head latent attention (MLA). The keys and values of all heads are projections of one short vector,
//! the latent, so a runtime caches only that. Positions enter through a further key that all heads share.

use serde::Serialize;

use super::spec::{InnerFold, OpSpec, SequenceState, TensorSpec};
use crate::{Attention, Part};

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct LatentAttention {
    pub heads: usize,
    /// The width of the queries' own latent. Without one, they come straight from a [`Part::Query`].
    pub query_rank: Option<usize>,
    /// The width of the latent of the keys and values.
    pub kv_rank: usize,
    /// How many features of a head's query and key are not rotated. They come first.
    pub unrotated_size: usize,
    pub rotated_size: usize,
    pub value_size: usize,
    /// This multiplies the scores, on top of `1 / sqrt(head_size)`.
    pub score_factor: f64,
}

impl LatentAttention {
    /// The size of a head's query and key.
    pub fn head_size(&self) -> usize {
        self.unrotated_size + self.rotated_size
    }

    /// The sizes of the attention that a runtime computes in its place: the latent and the rotated key form one KV
    /// head, into whose space each head's query is projected.
    pub fn as_multi_query(&self) -> Attention {
        let head_size = self.kv_rank + self.rotated_size;
        Attention { heads: self.heads, kv_heads: 1, head_size, ..Attention::default() }
    }
}

impl OpSpec for LatentAttention {
    fn name(&self) -> &'static str {
        "latent attention"
    }

    fn tensors(&self, hidden: usize) -> Vec<TensorSpec> {
        let from_input =
            |part, rows| TensorSpec::matrix(part, rows, hidden).reading_block_input(Part::KvDown);
        let from_latent = |part, head_size: usize| TensorSpec {
            input_owner: Part::ValueUp,
            ..TensorSpec::matrix(part, self.heads * head_size, self.kv_rank)
        };
        let query_width = self.heads * self.head_size();
        let mut tensors = match self.query_rank {
            Some(rank) => vec![
                from_input(Part::QueryDown, rank),
                TensorSpec::vector(Part::QueryLatentNorm, rank),
                TensorSpec::matrix(Part::QueryUp, query_width, rank),
            ],
            None => vec![from_input(Part::Query, query_width)],
        };
        tensors.extend([
            from_input(Part::KvDown, self.kv_rank),
            from_input(Part::RotaryKey, self.rotated_size),
            TensorSpec::vector(Part::KvLatentNorm, self.kv_rank),
            from_latent(Part::KeyUp, self.unrotated_size),
            from_latent(Part::ValueUp, self.value_size),
            TensorSpec::matrix(Part::Output, hidden, self.heads * self.value_size).ending_block(),
        ]);
        tensors
    }

    fn folds(&self) -> Vec<InnerFold> {
        let mut folds = Vec::new();
        if self.query_rank.is_some() {
            folds.push(InnerFold::new(Part::QueryLatentNorm, Part::QueryUp));
        }
        // No scales go into the norm of the other latent, as they would change what a quantized KV cache rounds.
        folds.push(InnerFold::new(Part::ValueUp, Part::Output));
        folds
    }

    fn state(&self) -> SequenceState {
        SequenceState::KvCache { values_per_token: self.kv_rank + self.rotated_size, is_windowed: false }
    }
}
