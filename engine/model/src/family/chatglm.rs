//! ChatGLM3 and GLM-4 with their makers' own config keys and tensor names.

use serde_json::json;

use super::{Family, TensorLocation, glm};
use crate::config::Config;
use crate::{Description, Part, Role};

pub const FAMILIES: &[Family] = &[Family::new("chatglm", describe, &[locate])];

fn describe(config: &mut Config) -> Description {
    let kv_heads_key =
        if config.flag("multi_query_attention") { "multi_query_group_num" } else { "num_attention_heads" };
    let rope_ratio = config.number("rope_ratio").unwrap_or(1.0);
    config.set_defaults(json!({
        "add_qkv_bias": false,
        "layernorm_epsilon": 1e-5,
        "rope_theta": 10_000.0 * rope_ratio,
    }));
    config.alias("vocab_size", "padded_vocab_size");
    config.alias("num_hidden_layers", "num_layers");
    config.alias("num_key_value_heads", kv_heads_key);
    config.alias("head_dim", "kv_channels");
    config.alias("intermediate_size", "ffn_hidden_size");
    config.alias("max_position_embeddings", "seq_length");
    config.alias("rms_norm_eps", "layernorm_epsilon");
    config.alias("attention_bias", "add_qkv_bias");
    for key in ["rmsnorm", "post_layer_norm"] {
        config.require(key, json!(true));
    }
    for key in ["add_bias_linear", "apply_residual_connection_post_layernorm"] {
        config.require(key, json!(false));
    }
    // ChatGLM2's code divides positions by the ratio, which is not supported. Only the model's name tells ChatGLM2 from
    // its successors.
    if config.peek("_name_or_path").is_some_and(|name| name.to_string().to_lowercase().contains("chatglm2")) {
        config.require("rope_ratio", json!(1));
    }
    glm::describe(config, "chatglm").finish()
}

fn locate(model: &Description, role: Role) -> TensorLocation {
    let (layer, part) = match role.weight() {
        Role::Weight { layer, part } => (layer, part),
        Role::Embedding => {
            return TensorLocation::whole(model, role, "transformer.embedding.word_embeddings");
        }
        Role::FinalNorm => return TensorLocation::whole(model, role, "transformer.encoder.final_layernorm"),
        _ => return TensorLocation::whole(model, role, "transformer.output_layer"),
    };
    let in_layer = |module: &str| format!("transformer.encoder.layers.{layer}.{module}");
    match part {
        Part::AttentionNorm => TensorLocation::whole(model, role, in_layer("input_layernorm")),
        Part::Query | Part::Key | Part::Value => {
            TensorLocation::fused(model, role, in_layer("self_attention.query_key_value"), &Part::PROJECTIONS)
        }
        Part::Output => TensorLocation::whole(model, role, in_layer("self_attention.dense")),
        Part::FeedForwardNorm => TensorLocation::whole(model, role, in_layer("post_attention_layernorm")),
        Part::Gate | Part::Up => {
            TensorLocation::fused(model, role, in_layer("mlp.dense_h_to_4h"), &[Part::Gate, Part::Up])
        }
        _ => TensorLocation::whole(model, role, in_layer("mlp.dense_4h_to_h")),
    }
}
