//! Llama with four constant scales, dense or as a mixture of experts.

use serde_json::json;

use super::{Family, Place, common, llama};
use crate::config::Config;
use crate::{Architecture, Description, Part, Role, Scales};

pub const FAMILIES: &[Family] = &[
    Family::new("granite", |config| describe(config, "granite"), &[llama::locate]),
    Family::new("granitemoe", mixture, &[locate_experts]),
];

fn describe(config: &mut Config, name: &'static str) -> Description {
    Description {
        scales: Scales {
            lookup: None,
            embedding: Some(config.number("embedding_multiplier", 1.0)),
            attention: Some(config.number("attention_multiplier", 1.0)),
            residual: Some(config.number("residual_multiplier", 1.0)),
            logits: Some(config.number("logits_scaling", 1.0)),
        },
        ..llama::describe(config, Architecture { name, ..llama::GGUF })
    }
}

fn mixture(config: &mut Config) -> Description {
    if config.is_overridden("mlp_bias") {
        config.require("mlp_bias", json!(false));
    }
    Description {
        experts: common::experts(config),
        feed_forward_bias: false,
        ..describe(config, "granitemoe")
    }
}

fn locate_experts(model: &Description, role: Role) -> Place {
    let module = |layer, name| format!("model.layers.{layer}.block_sparse_moe.{name}");
    match role {
        Role::Weight { layer, part: Part::Router } => {
            Place::whole(model, role, module(layer, "router.layer"))
        }
        Role::Expert { layer, .. } => Place::stacked(
            model,
            role,
            ["input_linear.weight", "output_linear.weight"].map(|name| module(layer, name)),
        ),
        _ => llama::locate(model, role),
    }
}
