//! LFM2, in most of whose layers a short convolution takes the attention's place, and its mixture of experts.

mod names;

use serde_json::json;

use super::{Family, LayerOps, Transformer, common};
use crate::config::{Config, MAX_COUNT, MAX_WIDTH};
use crate::{Description, GgufArchitecture, Mlp, Moe, Op, Routing, Scoring, ShortConv};

pub const FAMILIES: &[Family] = &[
    Family::new("lfm2", describe_dense, &[names::locate]),
    Family::new("lfm2_moe", describe_moe, &[names::locate, names::locate_stacked]),
    Family::new("lfm2", describe_with_vision, &[names::locate]).multimodal("lfm2_vl"),
];

const MAX_TAPS: usize = 64;

/// Reads what both forms share, and describes a model that has attention in every layer.
fn describe(config: &mut Config, gguf_name: &'static str) -> Transformer {
    config.discard(&["hidden_act", "rms_norm_eps"]);
    config.set_defaults(json!({
        "num_key_value_heads": 8,
        "max_position_embeddings": 128_000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": true,
    }));
    config.alias("rms_norm_eps", "norm_eps");
    config.alias("tie_word_embeddings", "tie_embedding");
    config.require("conv_bias", json!(false));
    let mut transformer = common::rotary_decoder(config, GgufArchitecture::named(gguf_name));
    common::require_plain_heads(config, &transformer);
    transformer.attention.head_norms = true;
    transformer
}

fn describe_dense(config: &mut Config) -> Description {
    config.set_defaults(json!({ "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1.0 }));
    config.alias("intermediate_size", "block_ff_dim");
    let mut transformer = describe(config, "lfm2");
    if config.flag("block_auto_adjust_ff_dim") {
        transformer.mlp.width = adjust_width(config, transformer.mlp.width);
    }
    finish_with_convolutions(config, transformer, |_, _| ())
}

fn describe_with_vision(config: &mut Config) -> Description {
    common::text_model_type(config, &["lfm2"]);
    // Whether the head is tied is a setting of the outer model.
    config.discard(&["tie_embedding"]);
    describe_dense(config)
}

fn describe_moe(config: &mut Config) -> Description {
    config.discard(&["full_attn_idxs"]);
    config.set_defaults(json!({ "num_dense_layers": 2 }));
    config.require_on("norm_topk_prob");
    config.require_on("use_expert_bias");
    config.require("routed_scaling_factor", json!(1));
    let transformer = describe(config, "lfm2moe");
    let width = config.size("moe_intermediate_size", Some(1792), MAX_WIDTH);
    let experts = Moe {
        count: config.size("num_experts", Some(32), MAX_COUNT),
        used: config.size("num_experts_per_tok", Some(4), MAX_COUNT),
        expert: Mlp { width, ..transformer.mlp },
        routing: Routing { scoring: Scoring::Sigmoid, has_selection_bias: true, ..Routing::SOFTMAX },
        shared: None,
        latent_size: None,
    };
    let dense_layers = read_dense_layers(config, transformer.layer_count);
    finish_with_convolutions(config, transformer, |layer, ops| {
        if layer >= dense_layers {
            ops.feed_forward = Op::Moe(experts);
        }
    })
}

/// The first models name the width that an MLP without a gate would have. With a gate it is two thirds of that.
fn adjust_width(config: &mut Config, width: usize) -> usize {
    let gated_width = 2 * width / 3;
    let Some(multiplier) = config.number("block_ffn_dim_multiplier") else { return gated_width.max(1) };
    let multiple = config.size("block_multiple_of", Some(256), MAX_WIDTH);
    let scaled_width = (multiplier * gated_width as f64) as usize;
    scaled_width.clamp(1, MAX_WIDTH).next_multiple_of(multiple)
}

/// How many layers come before the first that has experts.
fn read_dense_layers(config: &mut Config, layer_count: usize) -> usize {
    const KEY: &str = "num_dense_layers";
    if config.get(KEY) == Some(json!(0)) { 0 } else { config.size(KEY, None, layer_count - 1) }
}

/// `change` may then replace each layer's feed-forward block.
fn finish_with_convolutions(
    config: &mut Config,
    transformer: Transformer,
    change: impl Fn(usize, &mut LayerOps),
) -> Description {
    let taps = config.size("conv_L_cache", Some(3), MAX_TAPS);
    let convolution = ShortConv { channels: transformer.model.hidden, taps };
    let has_attention = read_attention_layers(config, transformer.layer_count);
    if !has_attention.contains(&true) || !has_attention.contains(&false) {
        let cause = "the runtime needs layers of both types, `conv` and `full_attention`";
        config.refuse(cause, "list each layer's type in `layer_types`");
    }
    transformer.finish_with(|layer, ops| {
        if !has_attention[layer] {
            ops.mixer = Op::ShortConv(convolution);
        }
        change(layer, ops);
    })
}

/// For each layer, whether it has attention. The first models list those layers by their numbers.
fn read_attention_layers(config: &mut Config, layer_count: usize) -> Vec<bool> {
    if let Some(types) = common::layer_types(config, layer_count, &["full_attention", "conv"]) {
        return types.iter().map(|name| *name == "full_attention").collect();
    }
    let numbers = config.get("full_attn_idxs").unwrap_or_default();
    let is_listed = |layer: usize| numbers.as_array().is_none_or(|numbers| numbers.contains(&layer.into()));
    (0..layer_count).map(is_listed).collect()
}
