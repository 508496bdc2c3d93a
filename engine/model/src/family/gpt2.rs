//! GPT-2: learned positions, layer norms, and matrices that are stored as inputs by outputs.

use serde_json::json;

use super::{Family, TensorLocation, common};
use crate::config::Config;
use crate::{Description, GgufArchitecture, Part, Role};

pub const FAMILIES: &[Family] = &[Family { canonical_name, ..Family::new("gpt2", describe, &[locate]) }];

fn describe(config: &mut Config) -> Description {
    config.discard(&["intermediate_size", "rms_norm_eps", "hidden_act"]);
    config.synonym("hidden_size", "n_embd");
    config.synonym("num_hidden_layers", "n_layer");
    config.synonym("num_attention_heads", "n_head");
    config.synonym("max_position_embeddings", "n_positions");
    config.alias("intermediate_size", "n_inner");
    config.alias("rms_norm_eps", "layer_norm_epsilon");
    config.alias("hidden_act", "activation_function");
    config.set_defaults(json!({
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": true,
    }));
    config.require_on("scale_attn_weights");
    config.require("scale_attn_by_inverse_layer_idx", json!(false));
    let gguf =
        GgufArchitecture { fuses_attention: true, float_head: true, ..GgufArchitecture::named("gpt2") };
    Description { learned_positions: true, ..common::layer_norm_transformer(config, gguf).finish() }
}

fn locate(model: &Description, role: Role) -> TensorLocation {
    let (layer, part) = match role.weight() {
        Role::Weight { layer, part } => (layer, part),
        Role::Embedding => return TensorLocation::whole(model, role, "wte"),
        Role::Positions => return TensorLocation::whole(model, role, "wpe"),
        Role::FinalNorm => return TensorLocation::whole(model, role, "ln_f"),
        _ => return TensorLocation::whole(model, role, "lm_head"),
    };
    let in_layer = |module: &str| format!("h.{layer}.{module}");
    let location = match part {
        Part::AttentionNorm => TensorLocation::whole(model, role, in_layer("ln_1")),
        Part::Query | Part::Key | Part::Value => {
            TensorLocation::fused(model, role, in_layer("attn.c_attn"), &Part::PROJECTIONS)
        }
        Part::Output => TensorLocation::whole(model, role, in_layer("attn.c_proj")),
        Part::FeedForwardNorm => TensorLocation::whole(model, role, in_layer("ln_2")),
        Part::Up => TensorLocation::whole(model, role, in_layer("mlp.c_fc")),
        _ => TensorLocation::whole(model, role, in_layer("mlp.c_proj")),
    };
    TensorLocation { transposed: !role.is_vector(), ..location }
}

/// Drops the attention masks that old checkpoints store, and the prefix that only some have.
fn canonical_name(name: &str) -> Option<String> {
    let is_mask = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
    if is_mask { None } else { Some(name.trim_start_matches("transformer.").into()) }
}
