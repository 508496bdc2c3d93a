//! Llama, whose config keys and tensor names most other families share.

use serde_json::json;

use super::{Family, TensorLocation, Transformer, common};
use crate::config::Config;
use crate::{Description, GgufArchitecture, Part, Role, RopePairing};

pub const FAMILIES: &[Family] = &[Family::new("llama", |config| describe(config, GGUF).finish(), &[locate])];
pub const GGUF: GgufArchitecture = GgufArchitecture {
    pairs: RopePairing::Neighbours,
    divisors: &["rope_freqs"],
    ..GgufArchitecture::named("llama")
};

pub fn describe(config: &mut Config, gguf: GgufArchitecture) -> Transformer {
    config.require("rope_interleaved", json!(false));
    let mut transformer = common::rotary_decoder(config, gguf);
    transformer.attention.input_bias = config.flag("attention_bias");
    transformer.attention.output_bias = transformer.attention.input_bias;
    transformer.mlp.has_bias = config.flag("mlp_bias");
    transformer
}

pub fn locate(model: &Description, role: Role) -> TensorLocation {
    let module = match role.weight() {
        Role::Embedding => "model.embed_tokens".into(),
        Role::FinalNorm => "model.norm".into(),
        Role::Weight { layer, part } => format!("model.layers.{layer}.{}", module_name(part)),
        Role::Expert { layer, part, expert } => {
            let module = module_name(part).replace("mlp", &format!("mlp.experts.{expert}"));
            format!("model.layers.{layer}.{module}")
        }
        _ => "lm_head".into(),
    };
    TensorLocation::whole(model, role, module)
}

/// Finds a mixture of experts as `transformers` 5 holds it in memory, with all of a layer's experts in two tensors.
pub fn locate_stacked(model: &Description, role: Role) -> TensorLocation {
    let Role::Expert { layer, .. } = role else { return locate(model, role) };
    let experts = format!("model.layers.{layer}.mlp.experts");
    TensorLocation::stacked(model, role, format!("{experts}.gate_up_proj"), format!("{experts}.down_proj"))
}

pub fn module_name(part: Part) -> &'static str {
    match part {
        Part::AttentionNorm => "input_layernorm",
        Part::Query => "self_attn.q_proj",
        Part::Key => "self_attn.k_proj",
        Part::Value => "self_attn.v_proj",
        Part::QueryNorm => "self_attn.q_norm",
        Part::KeyNorm => "self_attn.k_norm",
        Part::Output => "self_attn.o_proj",
        Part::PostAttentionNorm => "post_self_attn_layernorm",
        Part::FeedForwardNorm => "post_attention_layernorm",
        Part::Router => "mlp.gate",
        Part::Gate => "mlp.gate_proj",
        Part::Up => "mlp.up_proj",
        Part::Down => "mlp.down_proj",
        Part::PostFeedForwardNorm => "post_mlp_layernorm",
        _ => unreachable!("a family with {part:?} names that part itself"),
    }
}
