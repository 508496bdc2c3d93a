//! Granite: Llama with four constant scales, either dense or as a mixture of experts.

use serde_json::json;

use super::{Family, TensorLocation, Transformer, common, llama};
use crate::config::Config;
use crate::{Description, GgufArchitecture, Part, Role, Scales};

pub const FAMILIES: &[Family] = &[
    Family::new("granite", |config| describe(config, "granite").finish(), &[llama::locate]),
    Family::new("granitemoe", describe_moe, &[locate_experts]),
];

pub fn describe(config: &mut Config, gguf_name: &'static str) -> Transformer {
    let mut transformer = llama::describe(config, GgufArchitecture { name: gguf_name, ..llama::GGUF });
    read_scales(config, &mut transformer);
    transformer
}

pub fn read_scales(config: &mut Config, transformer: &mut Transformer) {
    transformer.attention.scale = Some(config.number("attention_multiplier").unwrap_or(1.0));
    transformer.model.scales = Scales {
        lookup: None,
        embedding: Some(config.number("embedding_multiplier").unwrap_or(1.0)),
        residual: Some(config.number("residual_multiplier").unwrap_or(1.0)),
        logits: Some(config.number("logits_scaling").unwrap_or(1.0)),
    };
}

fn describe_moe(config: &mut Config) -> Description {
    if config.is_overridden("mlp_bias") {
        config.require("mlp_bias", json!(false));
    }
    let mut transformer = describe(config, "granitemoe");
    transformer.mlp.has_bias = false;
    transformer.experts = Some(common::read_experts(config, transformer.mlp));
    transformer.finish()
}

pub fn locate_experts(model: &Description, role: Role) -> TensorLocation {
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
