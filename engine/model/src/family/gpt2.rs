//! Learned positions, layer norms, and matrices that are stored as inputs by outputs.

use serde_json::json;

use super::{Family, Place, common};
use crate::config::Config;
use crate::{Architecture, Description, Part, Role};

pub const FAMILIES: &[Family] = &[Family { usual_name, ..Family::new("gpt2", describe, &[locate]) }];

fn describe(config: &mut Config) -> Description {
    config.discard(&["intermediate_size", "rms_norm_eps", "hidden_act"]);
    config.synonyms(&[
        ("hidden_size", "n_embd"),
        ("num_hidden_layers", "n_layer"),
        ("num_attention_heads", "n_head"),
        ("max_position_embeddings", "n_positions"),
    ]);
    config.aliases(&[
        ("intermediate_size", "n_inner"),
        ("rms_norm_eps", "layer_norm_epsilon"),
        ("hidden_act", "activation_function"),
    ]);
    config.defaults(
        json!({ "max_position_embeddings": 1024, "rms_norm_eps": 1e-5, "tie_word_embeddings": true }),
    );
    config.require_on("scale_attn_weights");
    config.require("scale_attn_by_inverse_layer_idx", json!(false));
    let gguf = Architecture { fuses_attention: true, float_head: true, ..Architecture::named("gpt2") };
    Description { learned_positions: true, ..common::classic(config, gguf) }
}

fn locate(model: &Description, role: Role) -> Place {
    let (layer, part) = match role.weight() {
        Role::Weight { layer, part } => (layer, part),
        Role::Embedding => return Place::whole(model, role, "wte"),
        Role::Positions => return Place::whole(model, role, "wpe"),
        Role::FinalNorm => return Place::whole(model, role, "ln_f"),
        _ => return Place::whole(model, role, "lm_head"),
    };
    let (module, parts): (_, &[Part]) = match part {
        Part::AttentionNorm => ("ln_1", &[]),
        Part::Query | Part::Key | Part::Value => ("attn.c_attn", &Part::PROJECTIONS),
        Part::Output => ("attn.c_proj", &[]),
        Part::FeedForwardNorm => ("ln_2", &[]),
        Part::Up => ("mlp.c_fc", &[]),
        _ => ("mlp.c_proj", &[]),
    };
    Place { transposed: !role.is_vector(), ..Place::fused(model, role, format!("h.{layer}.{module}"), parts) }
}

fn usual_name(name: &str) -> Option<String> {
    let is_mask = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
    (!is_mask).then(|| name.trim_start_matches("transformer.").into())
}
