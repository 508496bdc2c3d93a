//! The form in which most families describe a model: one kind of attention and one feed-forward block for all layers.

use crate::{Attention, Block, Description, Layer, Mlp, Moe, NormPlace, Op};

/// A family changes the fields, and calls [`Self::finish`]. One whose layers differ calls [`Self::finish_with`].
pub struct Transformer {
    /// All but the layers.
    pub model: Description,
    pub layer_count: usize,
    pub norm_place: NormPlace,
    pub attention: Attention,
    /// For each layer, whether it has the sliding window.
    pub windowed_layers: Vec<bool>,
    pub mlp: Mlp,
    /// If this is set, it takes the MLP's place.
    pub experts: Option<Moe>,
}

/// The ops of a layer's two blocks.
pub struct LayerOps {
    pub mixer: Op,
    pub feed_forward: Op,
}

impl Transformer {
    pub fn finish(self) -> Description {
        self.finish_with(|_, _| ())
    }

    /// `change` gets each layer's number, and may change or replace its ops.
    pub fn finish_with(self, mut change: impl FnMut(usize, &mut LayerOps)) -> Description {
        let mut layers = Vec::new();
        for (index, &is_windowed) in self.windowed_layers.iter().enumerate() {
            let mut ops = LayerOps {
                mixer: Op::Attention(Attention { is_windowed, ..self.attention }),
                feed_forward: self.experts.map_or(Op::Mlp(self.mlp), Op::Moe),
            };
            change(index, &mut ops);
            let mixer = Block::mixer(ops.mixer, self.norm_place);
            layers
                .push(Layer { blocks: vec![mixer, Block::feed_forward(ops.feed_forward, self.norm_place)] });
        }
        // Where each block ends with a norm, the last of those takes the place of a final one.
        Description { layers, final_norm: self.norm_place != NormPlace::After, ..self.model }
    }
}
