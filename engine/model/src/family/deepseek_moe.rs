//! DeepSeek V3's mixture of experts, which Kimi K2 and GLM-4.5 have too: its keys, and its tensors' names.

use serde_json::json;

use super::{TensorLocation, Transformer, llama};
use crate::config::{Config, MAX_COUNT, MAX_WIDTH};
use crate::{Description, ExpertGroups, Mlp, Moe, Op, Part, Role, Routing, Scoring, SharedExpert};

/// Finishes a model whose first `dense_layers` layers have an MLP, and whose others have the config's experts. A
/// `mixer` takes the place of the attention.
pub fn finish(
    config: &mut Config,
    transformer: Transformer,
    dense_layers: usize,
    mixer: Option<Op>,
) -> Description {
    if dense_layers >= transformer.layer_count {
        config.refuse("no layer has experts", "the runtime needs some in this architecture");
    }
    let experts = read_experts(config, transformer.mlp);
    let mut model = transformer.finish_with(|layer, ops| {
        ops.mixer = mixer.unwrap_or(ops.mixer);
        if layer >= dense_layers {
            ops.feed_forward = Op::Moe(experts);
        }
    });
    model.prediction_layer = model.layers.last().cloned();
    model
}

pub fn read_dense_layers(config: &mut Config) -> usize {
    const KEY: &str = "first_k_dense_replace";
    if config.get(KEY) == Some(json!(0)) { 0 } else { config.size(KEY, None, MAX_COUNT) }
}

/// Reads a router with sigmoid scores, a selection bias and groups.
pub fn read_routing(config: &mut Config) -> Routing {
    let groups = ExpertGroups {
        count: config.size("n_group", None, MAX_COUNT),
        used: config.size("topk_group", None, MAX_COUNT),
    };
    let scale = config.get("routed_scaling_factor");
    Routing {
        scoring: Scoring::Sigmoid,
        has_bias: false,
        has_selection_bias: true,
        // If all groups are used, they change nothing.
        groups: if groups.used == groups.count { None } else { Some(groups) },
        normalizes: config.flag("norm_topk_prob"),
        scale: config.require_positive("routed_scaling_factor", scale),
    }
}

fn read_experts(config: &mut Config, dense: Mlp) -> Moe {
    config.set_defaults(json!({ "n_shared_experts": 1, "norm_topk_prob": true }));
    // Only the makers' own code reads these three.
    config.require("scoring_func", json!("sigmoid"));
    config.require("topk_method", json!("noaux_tc"));
    config.require("moe_layer_freq", json!(1));
    config.synonym("num_local_experts", "n_routed_experts");

    let expert = Mlp { width: config.size("moe_intermediate_size", None, MAX_WIDTH), ..dense };
    let shared_width = expert.width * config.size("n_shared_experts", None, MAX_WIDTH / expert.width);
    let routing = read_routing(config);
    Moe {
        count: config.size("num_local_experts", None, MAX_COUNT),
        used: config.size("num_experts_per_tok", None, MAX_COUNT),
        expert,
        routing,
        latent_size: None,
        shared: Some(SharedExpert { mlp: Mlp { width: shared_width, ..expert }, has_gate: false }),
    }
}

/// Llama's names, with those of the shared expert, the router's bias and the prediction layer.
pub fn locate(model: &Description, role: Role) -> TensorLocation {
    let Role::Weight { layer, part } = role else { return llama::locate(model, role) };
    let tensor = match part {
        Part::SelectionBias => "mlp.gate.e_score_correction_bias",
        Part::SharedGate => "mlp.shared_experts.gate_proj.weight",
        Part::SharedUp => "mlp.shared_experts.up_proj.weight",
        Part::SharedDown => "mlp.shared_experts.down_proj.weight",
        Part::PredictionEmbeddingNorm => "enorm.weight",
        Part::PredictionStateNorm => "hnorm.weight",
        Part::PredictionInput => "eh_proj.weight",
        Part::PredictionNorm => "shared_head.norm.weight",
        _ => return llama::locate(model, role),
    };
    TensorLocation::named(model, role, format!("model.layers.{layer}.{tensor}"))
}

/// Like [`locate`], with all of a layer's experts in two tensors.
pub fn locate_stacked(model: &Description, role: Role) -> TensorLocation {
    match role {
        Role::Expert { .. } => llama::locate_stacked(model, role),
        _ => locate(model, role),
    }
}
