//! A layer is a list of blocks. Each block applies an op to the residual stream, and adds the result to it.

use serde::Serialize;

use crate::op::{Op, TensorSpec};
use crate::{Attention, DeltaNet, Part};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Layer {
    pub blocks: Vec<Block>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Block {
    #[serde(skip)]
    pub norms: Norms,
    #[serde(flatten)]
    pub op: Op,
    /// Whether the block's result is multiplied by [`Part::LayerScale`].
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub scales_result: bool,
}

/// The norms of a block, which computes `sum(x + output(op(input(x))))`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Norms {
    pub input: Option<Part>,
    pub output: Option<Part>,
    pub sum: Option<Part>,
}

/// The usual ways to place a block's norms.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NormPlace {
    Before,
    /// There is one norm on the op's input, and one on its output.
    Around,
    /// The norm is applied to the sum of the block's input and output.
    After,
}

/// Where a block lies in its model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BlockId {
    pub layer: usize,
    /// The block's place in its layer.
    pub index: usize,
}

impl Norms {
    fn placed(place: NormPlace, before: Part, after: Part) -> Self {
        match place {
            NormPlace::Before => Self { input: Some(before), output: None, sum: None },
            NormPlace::Around => Self { input: Some(before), output: Some(after), sum: None },
            NormPlace::After => Self { input: None, output: None, sum: Some(after) },
        }
    }

    pub fn place(self) -> NormPlace {
        match (self.output, self.sum) {
            (_, Some(_)) => NormPlace::After,
            (Some(_), None) => NormPlace::Around,
            (None, None) => NormPlace::Before,
        }
    }
}

impl Block {
    pub fn new(op: Op, norms: Norms) -> Self {
        Self { norms, op, scales_result: false }
    }

    /// A block whose op mixes tokens, as attention does.
    pub fn mixer(op: Op, place: NormPlace) -> Self {
        Self::new(op, Norms::placed(place, Part::AttentionNorm, Part::PostAttentionNorm))
    }

    /// A block whose op works on each token by itself.
    pub fn feed_forward(op: Op, place: NormPlace) -> Self {
        Self::new(op, Norms::placed(place, Part::FeedForwardNorm, Part::PostFeedForwardNorm))
    }

    /// The op's tensors, between the block's norms.
    pub fn tensors(&self, hidden: usize) -> Vec<TensorSpec> {
        let norm = |part: Option<Part>| part.map(|part| TensorSpec::vector(part, hidden));
        let mut tensors = Vec::from_iter(norm(self.norms.input));
        tensors.extend(self.op.spec().tensors(hidden));
        tensors.extend(norm(self.norms.output));
        tensors.extend(norm(self.norms.sum));
        if self.scales_result {
            tensors.push(TensorSpec::vector(Part::LayerScale, 1));
        }
        tensors
    }
}

impl Layer {
    pub fn attention(&self) -> Option<&Attention> {
        self.blocks.iter().find_map(|block| match &block.op {
            Op::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    pub fn delta_net(&self) -> Option<&DeltaNet> {
        self.blocks.iter().find_map(|block| match &block.op {
            Op::DeltaNet(delta_net) => Some(delta_net),
            _ => None,
        })
    }

    pub fn attention_mut(&mut self) -> Option<&mut Attention> {
        self.blocks.iter_mut().find_map(|block| match &mut block.op {
            Op::Attention(attention) => Some(attention),
            _ => None,
        })
    }
}
