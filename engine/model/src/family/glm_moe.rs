//! GLM-4.5 to 4.7, which have DeepSeek V3's experts. GLM-4.7-Flash has its latent attention too.

use serde_json::{Value, json};

use super::rope_config::{RotatedShare, with_rope};
use super::{Family, common, deepseek, deepseek_moe, deepseek_names};
use crate::config::Config;
use crate::{Description, GgufArchitecture, RopePairing};

const GLM: Family = Family::new("glm4_moe", describe, &[deepseek_moe::locate, deepseek_moe::locate_stacked]);
pub const FAMILIES: &[Family] = &[
    GLM,
    Family { describe: describe_multimodal, ..GLM }.multimodal("glm4v_moe"),
    Family::new("glm4_moe_lite", describe_flash, deepseek_names::NAMINGS),
];

fn describe(config: &mut Config) -> Description {
    config.set_defaults(json!({
        "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1, "moe_intermediate_size": 1408, "n_routed_experts": 128,
        "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0,
    }));
    common::require_silu(config);
    let gguf = GgufArchitecture { refuses_vectors: true, ..GgufArchitecture::named("glm4moe") };
    let transformer = common::base_transformer(config, gguf);
    let mut transformer =
        with_rope(transformer, config, RotatedShare::Configurable { default: 0.5 }, RopePairing::Halves);
    transformer.attention.input_bias = config.flag("attention_bias");
    transformer.attention.head_norms = config.flag("use_qk_norm");
    let dense_layers = deepseek_moe::read_dense_layers(config);
    deepseek_moe::finish(config, transformer, dense_layers, None)
}

/// Its rotary positions have three axes, which are all equal in a text.
fn describe_multimodal(config: &mut Config) -> Description {
    config.set_defaults(json!({ "attention_bias": true, "max_position_embeddings": 65_536 }));
    config.discard(&["use_qk_norm"]);
    describe(config)
}

fn describe_flash(config: &mut Config) -> Description {
    config.set_defaults(json!({
        "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5, "q_lora_rank": 768, "qk_nope_head_dim": 192,
        "v_head_dim": 256, "moe_intermediate_size": 1536, "n_routed_experts": 64, "num_experts_per_tok": 4,
        "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8,
    }));
    let dense_layers = read_dense_layer_types(config);
    deepseek::describe_latent(config, dense_layers)
}

/// For this family `transformers` does not read `first_k_dense_replace`.
fn read_dense_layer_types(config: &mut Config) -> usize {
    const KEY: &str = "mlp_layer_types";
    let Some(value) = config.get(KEY) else { return 1 };
    let types = value.as_array().cloned().unwrap_or_default();
    let dense_layers = types.iter().take_while(|name| *name == "dense").count();
    let covers_layers = config.peek("num_hidden_layers").and_then(Value::as_u64) == Some(types.len() as u64);
    if !covers_layers || types[dense_layers..].iter().any(|name| name != "sparse") {
        config.refuse_malformed(
            KEY,
            "dense or sparse for each layer, with the dense ones first",
            Some(value),
        );
    }
    dense_layers
}
