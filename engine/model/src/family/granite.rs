//! Granite: Llama with four constant scales, either dense or as a mixture of experts.

use serde_json::json;

use super::{Family, TensorLocation, common, llama};
use crate::config::Config;
use crate::{Description, GgufArchitecture, Part, Role, Scales};

pub const FAMILIES: &[Family] = &[
    Family::new("granite", |config| describe(config, "granite"), &[llama::locate]),
    Family::new("granitemoe", describe_moe, &[locate_experts]),
];

fn describe(config: &mut Config, gguf_name: &'static str) -> Description {
    Description {
        scales: Scales {
            lookup: None,
            embedding: Some(config.number("embedding_multiplier").unwrap_or(1.0)),
            attention: Some(config.number("attention_multiplier").unwrap_or(1.0)),
            residual: Some(config.number("residual_multiplier").unwrap_or(1.0)),
            logits: Some(config.number("logits_scaling").unwrap_or(1.0)),
        },
        ..llama::describe(config, GgufArchitecture { name: gguf_name, ..llama::GGUF })
    }
}

fn describe_moe(config: &mut Config) -> Description {
    if config.is_overridden("mlp_bias") {
        config.require("mlp_bias", json!(false));
    }
    Description {
        experts: common::read_experts(config),
        feed_forward_bias: false,
        ..describe(config, "granitemoe")
    }
}

fn locate_experts(model: &Description, role: Role) -> TensorLocation {
    let in_block = |layer, name| format!("model.layers.{layer}.block_sparse_moe.{name}");
    match role {
        Role::Weight { layer, part: Part::Router } => {
            TensorLocation::whole(model, role, in_block(layer, "router.layer"))
        }
        Role::Expert { layer, .. } => TensorLocation::stacked(
            model,
            role,
            in_block(layer, "input_linear.weight"),
            in_block(layer, "output_linear.weight"),
        ),
        _ => llama::locate(model, role),
    }
}
