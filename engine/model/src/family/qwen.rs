//! Qwen2 has biases on query, key and value. Qwen3 normalizes each head's query and key instead.

use serde_json::json;

use super::{Family, Transformer, common, llama};
use crate::config::Config;
use crate::{Description, GgufArchitecture};

pub const FAMILIES: &[Family] = &[
    Family::new("qwen2", describe_qwen2, &[llama::locate]),
    Family::new("qwen3", describe_qwen3, &[llama::locate]),
    Family::new("qwen3_moe", describe_qwen3_moe, &[llama::locate, llama::locate_stacked]),
];

fn describe(config: &mut Config, gguf_name: &'static str) -> Transformer {
    config.set_defaults(json!({
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
    }));
    let mut transformer = common::rotary_decoder(config, GgufArchitecture::named(gguf_name));
    if !config.flag("use_sliding_window") {
        return transformer;
    }
    let first_windowed_layer =
        config.get("max_window_layers").and_then(|layer| layer.as_u64()).unwrap_or(28) as usize;
    let layers = match gguf_name {
        "qwen3moe" => vec![true; transformer.layer_count],
        _ => common::windowed_layers(config, transformer.layer_count, |layer| layer >= first_windowed_layer),
    };
    common::read_window(config, &mut transformer, layers);
    transformer
}

fn describe_qwen2(config: &mut Config) -> Description {
    let mut transformer = describe(config, "qwen2");
    common::require_plain_heads(config, &transformer);
    transformer.attention.input_bias = true;
    transformer.finish()
}

fn describe_qwen3(config: &mut Config) -> Description {
    config.set_defaults(json!({ "head_dim": 128 }));
    config.require("attention_bias", json!(false));
    let mut transformer = describe(config, "qwen3");
    transformer.attention.head_norms = true;
    transformer.finish()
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
    let mut transformer = describe(config, "qwen3moe");
    transformer.attention.head_norms = true;
    transformer.experts = Some(common::read_experts(config, transformer.mlp));
    transformer.finish()
}
