//! Mistral, which is Llama with a sliding window, and Mixtral, its mixture of experts.

use serde_json::json;

use super::{Family, TensorLocation, common, llama};
use crate::config::Config;
use crate::{Description, Part, Role};

pub const FAMILIES: &[Family] = &[
    Family::new("mistral", describe_mistral, &[llama::locate]),
    Family::new("mixtral", describe_mixtral, &[locate_experts, llama::locate_stacked]),
];

fn describe_mistral(config: &mut Config) -> Description {
    config.set_defaults(json!({
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    }));
    let model = common::rotary_decoder(config, llama::GGUF);
    // With `layer_types`, transformers loads it as Ministral, whose window is in the listed layers only.
    let layers = common::windowed_layers(config, model.layers, |_| true);
    Description { window: common::read_window(config, layers), ..model }
}

fn describe_mixtral(config: &mut Config) -> Description {
    config.set_defaults(json!({ "rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": null }));
    config.discard(&["layer_types"]);
    Description { experts: common::read_experts(config), ..describe_mistral(config) }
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
