//! A model at a glance: the sizes of its first op of each kind. Plans and manifests show this, and the exports whose
//! formats have one setting for all layers work from it.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::{
    Attention, Description, LatentAttention, Layer, Mamba2, Mlp, Moe, NormPlace, Op, SequenceState, ShortConv,
};

impl Description {
    fn ops(&self) -> impl Iterator<Item = &Op> {
        self.layers.iter().flat_map(|layer| &layer.blocks).map(|block| &block.op)
    }

    /// The first layer's attention, of those that have any. If none has, its sizes are zero. Latent attention counts
    /// as [what a runtime makes of it](LatentAttention::as_multi_query).
    pub fn attention(&self) -> Attention {
        let plain = self.layers.iter().find_map(Layer::attention).copied();
        plain.or_else(|| Some(self.latent_attention()?.as_multi_query())).unwrap_or_default()
    }

    pub fn latent_attention(&self) -> Option<LatentAttention> {
        self.ops().find_map(|op| match op {
            Op::LatentAttention(attention) => Some(*attention),
            _ => None,
        })
    }

    /// How many layers come before the first that has experts.
    pub fn leading_dense_layers(&self) -> usize {
        let has_experts = |layer: &Layer| layer.blocks.iter().any(|block| matches!(block.op, Op::Moe(_)));
        self.layers.iter().take_while(|layer| !has_experts(layer)).count()
    }

    /// The first attention that has the sliding window, or the first that does not.
    pub fn attention_by_window(&self, is_windowed: bool) -> Attention {
        let mut all = self.layers.iter().filter_map(Layer::attention);
        all.find(|attention| attention.is_windowed == is_windowed).copied().unwrap_or_default()
    }

    /// The first mixture of experts.
    pub fn experts(&self) -> Option<Moe> {
        self.ops().find_map(|op| match op {
            Op::Moe(moe) => Some(*moe),
            Op::ParallelMoe(parallel) => Some(parallel.moe),
            _ => None,
        })
    }

    /// The first short convolution.
    pub fn short_conv(&self) -> Option<ShortConv> {
        self.ops().find_map(|op| match op {
            Op::ShortConv(convolution) => Some(*convolution),
            _ => None,
        })
    }

    /// Whether any op carries a state from token to token.
    pub fn is_recurrent(&self) -> bool {
        self.ops().any(|op| matches!(op.spec().state(), SequenceState::Recurrent { .. }))
    }

    /// The first MLP that is no expert.
    pub fn dense_mlp(&self) -> Option<Mlp> {
        self.ops().find_map(|op| match op {
            Op::Mlp(mlp) => Some(*mlp),
            Op::ParallelMoe(parallel) => Some(parallel.mlp),
            _ => None,
        })
    }

    /// The first Mamba2 block.
    pub fn mamba(&self) -> Option<Mamba2> {
        self.ops().find_map(|op| match op {
            Op::Mamba2(mamba) => Some(*mamba),
            _ => None,
        })
    }

    /// The width of the embedding that each layer has for itself, or 0 if the layers have none.
    pub fn per_layer_width(&self) -> usize {
        let width = self.ops().find_map(|op| match op {
            Op::PerLayerInput(input) => Some(input.width),
            _ => None,
        });
        width.unwrap_or(0)
    }

    /// One expert if the model has any, and else its first MLP.
    pub fn mlp(&self) -> Mlp {
        self.experts().map(|moe| moe.expert).or(self.dense_mlp()).unwrap_or_default()
    }

    /// The width of one expert if the model has any, and else that of its widest MLP.
    pub fn feed_forward_width(&self) -> usize {
        if let Some(moe) = self.experts() {
            return moe.expert.width;
        }
        let widths = self.ops().filter_map(|op| match op {
            Op::Mlp(mlp) => Some(mlp.width),
            _ => None,
        });
        widths.max().unwrap_or(0)
    }

    pub fn norm_place(&self) -> NormPlace {
        self.layers[0].blocks[0].norms.place()
    }

    /// For each layer, whether its attention has the sliding window.
    pub fn windowed_layers(&self) -> Vec<bool> {
        let is_windowed = |layer: &Layer| layer.attention().is_some_and(|attention| attention.is_windowed);
        self.layers.iter().map(is_windowed).collect()
    }

    /// Whether every layer is the same plain attention and feed-forward block, apart from its sliding window. The
    /// methods above then tell all about the layers.
    pub fn is_uniform(&self) -> bool {
        let attention = Attention { is_windowed: false, ..self.attention() };
        let experts = self.experts();
        let feed_forward = experts.map_or(Op::Mlp(self.mlp()), Op::Moe);
        let is_alike = |layer: &Layer| match (layer.attention(), layer.blocks.as_slice()) {
            (Some(own), [_, second]) => {
                Attention { is_windowed: false, ..*own } == attention && second.op == feed_forward
            }
            _ => false,
        };
        attention.is_plain() && experts.is_none_or(|moe| moe.is_plain()) && self.layers.iter().all(is_alike)
    }

    /// Each distinct layer once, with the numbers of the layers that are like it.
    fn layer_kinds(&self) -> Vec<Value> {
        let mut kinds = Vec::new();
        for (index, layer) in self.layers.iter().enumerate() {
            let alike: Vec<usize> =
                (0..self.layers.len()).filter(|other| self.layers[*other] == *layer).collect();
            if alike[0] == index {
                kinds.push(json!({ "layers": alike, "blocks": layer.blocks }));
            }
        }
        kinds
    }
}

/// Manifests store this form, and a later version compares them with its own to find engines that were compiled from a
/// misread config. So a key may be added, but none may change its meaning.
impl Serialize for Description {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let attention = self.attention();
        let mlp = self.mlp();
        let window = self.window.as_ref().map(|window| {
            let rope_base = window.rope.as_ref().map(|rope| rope.base);
            json!({ "size": window.size, "layers": self.windowed_layers(), "rope_base": rope_base })
        });
        let mut outline = json!({
            "family": self.family,
            "vocabulary": self.vocabulary,
            "hidden": self.hidden,
            "layers": self.layers.len(),
            "heads": attention.heads,
            "kv_heads": attention.kv_heads,
            "head_size": attention.head_size,
            "feed_forward": mlp.width,
            "positions": self.positions,
            "norm": self.norm,
            "norm_place": self.norm_place(),
            "norm_epsilon": self.norm_epsilon,
            "head_norms": attention.head_norms,
            "embedding_norm": self.embedding_norm,
            "rope": self.rope,
            "learned_positions": self.learned_positions,
            "token_types": self.token_types,
            "alibi": attention.alibi,
            "window": window,
            "activation": mlp.activation,
            "gated": mlp.gated,
            "experts": self.experts().map(|moe| json!({ "count": moe.count, "used": moe.used })),
            "tied_head": self.tied_head,
            "attention_bias": attention.input_bias,
            "output_bias": attention.output_bias,
            "feed_forward_bias": mlp.has_bias,
            "scales": {
                "lookup": self.scales.lookup,
                "embedding": self.scales.embedding,
                "attention": attention.scale,
                "residual": self.scales.residual,
                "logits": self.scales.logits,
            },
            "caps": { "attention": attention.score_cap, "logits": self.logit_cap },
            "soft_prompt": self.soft_prompt,
            "embedding": self.embedding,
        });
        if !self.is_uniform() {
            outline["layer_kinds"] = self.layer_kinds().into();
        }
        outline.serialize(serializer)
    }
}
