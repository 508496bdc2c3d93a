//! Qwen2 has biases on query, key and value. Qwen3 normalizes each head's query and key instead.

use serde_json::json;

use super::{Family, common, llama};
use crate::config::Config;
use crate::{Description, GgufArchitecture};

pub const FAMILIES: &[Family] = &[
    Family::new("qwen2", describe_qwen2, &[llama::locate]),
    Family::new("qwen3", describe_qwen3, &[llama::locate]),
    Family::new("qwen3_moe", describe_qwen3_moe, &[llama::locate, llama::locate_stacked]),
];

fn describe(config: &mut Config, gguf_name: &'static str) -> Description {
    config.set_defaults(json!({
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
    }));
    let model = common::rotary_decoder(config, GgufArchitecture::named(gguf_name));
    if !config.flag("use_sliding_window") {
        return model;
    }
    let first_windowed_layer =
        config.get("max_window_layers").and_then(|layer| layer.as_u64()).unwrap_or(28) as usize;
    let layers = match gguf_name {
        "qwen3moe" => vec![true; model.layers],
        _ => common::windowed_layers(config, model.layers, |layer| layer >= first_windowed_layer),
    };
    Description { window: common::read_window(config, layers), ..model }
}

fn describe_qwen2(config: &mut Config) -> Description {
    let model = describe(config, "qwen2");
    common::require_plain_heads(config, &model);
    Description { attention_bias: true, ..model }
}

fn describe_qwen3(config: &mut Config) -> Description {
    config.set_defaults(json!({ "head_dim": 128 }));
    config.require("attention_bias", json!(false));
    Description { head_norms: true, ..describe(config, "qwen3") }
}

fn describe_qwen3_moe(config: &mut Config) -> Description {
    let expert_count = config.peek("num_local_experts").cloned().unwrap_or(128.into());
    config.set_defaults(json!({
        "num_key_value_heads": 4,
        "num_experts": expert_count,
        "num_experts_per_tok": 8,
        "norm_topk_prob": false,
    }));
    config.require("attention_bias", json!(false));
    // An override of this key is checked when the experts are read.
    if !config.is_overridden("norm_topk_prob") {
        config.require_on("norm_topk_prob");
    }
    config.require("decoder_sparse_step", json!(1));
    config.require("mlp_only_layers", json!([[]]));
    config.alias("intermediate_size", "moe_intermediate_size");
    Description { head_norms: true, experts: common::read_experts(config), ..describe(config, "qwen3moe") }
}
