//! Mistral, which is Llama with a sliding window, and Mixtral, its mixture of experts.

use serde_json::json;

use super::{Family, TensorLocation, Transformer, common, llama};
use crate::config::Config;
use crate::{Description, Part, Role};

pub const FAMILIES: &[Family] = &[
    Family::new("mistral", |config| describe_mistral(config).finish(), &[llama::locate]),
    Family::new("mixtral", describe_mixtral, &[locate_experts, llama::locate_stacked]),
];

pub fn describe_mistral(config: &mut Config) -> Transformer {
    config.set_defaults(json!({
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    }));
    let mut transformer = common::rotary_decoder(config, llama::GGUF);
    // With `layer_types`, transformers loads it as Ministral, whose window is in the listed layers only.
    let layers = common::windowed_layers(config, transformer.layer_count, |_| true);
    common::read_window(config, &mut transformer, layers);
    transformer
}

fn describe_mixtral(config: &mut Config) -> Description {
    config.set_defaults(json!({ "rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": null }));
    config.discard(&["layer_types"]);
    let mut transformer = describe_mistral(config);
    transformer.experts = Some(common::read_experts(config, transformer.mlp));
    transformer.finish()
}

fn locate_experts(model: &Description, role: Role) -> TensorLocation {
    let (layer, module) = match role {
        Role::Weight { layer, part: Part::Router } => (layer, "gate".into()),
        Role::Expert { layer, part: Part::Gate, expert } => (layer, format!("experts.{expert}.w1")),
        Role::Expert { layer, part: Part::Down, expert } => (layer, format!("experts.{expert}.w2")),
        Role::Expert { layer, expert, .. } => (layer, format!("experts.{expert}.w3")),
        _ => return llama::locate(model, role),
    };
    TensorLocation::whole(model, role, format!("model.layers.{layer}.block_sparse_moe.{module}"))
}
