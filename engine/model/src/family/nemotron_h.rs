//! Nemotron-H, and Nemotron 3 with its experts. Each layer is a single block: Mamba2, attention without positions, an
//! MLP, or a mixture of experts.

use serde_json::{Value, json};

use super::mamba::{self, MAX_STATE_SIZE, MAX_TAPS};
use super::nemotron_h_names::{canonical_name, locate};
use super::{Family, common, deepseek_moe};
use crate::config::{Config, MAX_COUNT, MAX_WIDTH};
use crate::{
    Activation, Block, Description, GgufArchitecture, Layer, Mamba2, Mlp, Moe, NormPlace, Op, Part,
    SharedExpert,
};

pub const FAMILIES: &[Family] =
    &[Family { canonical_name, ..Family::new("nemotron_h", describe, &[locate]) }];

#[derive(Clone, Copy, PartialEq)]
enum LayerKind {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

fn describe(config: &mut Config) -> Description {
    let kinds = read_layer_kinds(config);
    let has_experts = kinds.contains(&LayerKind::Experts);
    config.discard(&["num_hidden_layers", "rms_norm_eps"]);
    config.set_defaults(json!({
        "num_hidden_layers": kinds.len(),
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 21_504,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
    }));
    config.alias("rms_norm_eps", "layer_norm_epsilon");
    config.require("num_hidden_layers", json!(kinds.len()));
    config.require("mlp_hidden_act", json!("relu2"));
    let gguf = GgufArchitecture {
        ignores_adapters_on: &[Part::LatentDown, Part::LatentUp],
        ..GgufArchitecture::named(if has_experts { "nemotron_h_moe" } else { "nemotron_h" })
    };
    let transformer = common::base_transformer(config, gguf);
    let has_bias = config.flag("mlp_bias");
    let mlp = Mlp { activation: Activation::Relu2, gated: false, has_bias, ..transformer.mlp };
    let feed_forward = if has_experts { Op::Moe(read_experts(config, mlp)) } else { Op::Mlp(mlp) };
    let mamba = read_mamba(config);

    let layers = kinds.iter().map(|kind| {
        let op = match kind {
            LayerKind::Mamba => Op::Mamba2(mamba),
            LayerKind::Attention => Op::Attention(transformer.attention),
            LayerKind::Mlp | LayerKind::Experts => feed_forward,
        };
        // A layer's only norm has the same name whatever its op is.
        Layer { blocks: vec![Block::mixer(op, NormPlace::Before)] }
    });
    Description { layers: layers.collect(), ..transformer.model }
}

/// The layers are listed by name, or else as a pattern with a sign for each.
fn read_layer_kinds(config: &mut Config) -> Vec<LayerKind> {
    config.alias("layers_block_type", "layer_types");
    let key = if config.peek("layers_block_type").is_some() {
        "layers_block_type"
    } else {
        "hybrid_override_pattern"
    };
    let listed = config.get(key);
    let names: Vec<String> = match &listed {
        Some(Value::String(pattern)) => pattern.chars().map(String::from).collect(),
        Some(Value::Array(names)) => {
            names.iter().map(|name| name.as_str().unwrap_or_default().into()).collect()
        }
        _ => Vec::new(),
    };
    let parse = |name: &String| match name.as_str() {
        "M" | "mamba" | "linear_attention" => Some(LayerKind::Mamba),
        "*" | "attention" | "full_attention" => Some(LayerKind::Attention),
        "-" | "mlp" => Some(LayerKind::Mlp),
        "E" | "moe" => Some(LayerKind::Experts),
        _ => None,
    };
    let kinds: Vec<LayerKind> = names.iter().map(parse).collect::<Option<_>>().unwrap_or_default();
    let has = |kind| kinds.contains(&kind);
    // llama.cpp runs no other combination in this architecture.
    let is_runnable = has(LayerKind::Mamba)
        && has(LayerKind::Attention)
        && !(has(LayerKind::Mlp) && has(LayerKind::Experts));
    if is_runnable && kinds.len() <= MAX_COUNT {
        return kinds;
    }
    let expected = format!("up to {MAX_COUNT} layers of Mamba and of attention, with either MLPs or experts");
    config.refuse_malformed(key, &expected, listed);
    vec![LayerKind::Attention]
}

fn read_mamba(config: &mut Config) -> Mamba2 {
    config.alias("n_groups", "mamba_n_groups");
    config.alias("conv_kernel", "mamba_d_conv");
    config.alias("use_conv_bias", "mamba_conv_bias");
    config.alias("time_step_limit", "mamba_dt_limit");
    config.require("mamba_hidden_act", json!(["silu", "swish"]));
    config.require("use_bias", json!(false));
    config.require_on("use_conv_bias");
    mamba::require_unlimited_steps(config);
    Mamba2 {
        heads: config.size("mamba_num_heads", Some(128), MAX_COUNT),
        head_size: config.size("mamba_head_dim", Some(64), common::MAX_HEAD_SIZE),
        state_size: config.size("ssm_state_size", Some(128), MAX_STATE_SIZE),
        groups: config.size("n_groups", Some(8), MAX_COUNT),
        taps: config.size("conv_kernel", Some(4), MAX_TAPS),
    }
}

fn read_experts(config: &mut Config, mlp: Mlp) -> Moe {
    config.set_defaults(
        json!({ "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.0 }),
    );
    config.alias("n_routed_experts", "num_local_experts");
    config.require("mlp_bias", json!(false));
    let mut with_width = |key| Mlp { width: config.size(key, Some(7688), MAX_WIDTH), ..mlp };
    let expert = with_width("moe_intermediate_size");
    let shared = with_width("moe_shared_expert_intermediate_size");
    let has_latent = config.get("moe_latent_size").is_some();
    Moe {
        count: config.size("n_routed_experts", Some(8), MAX_COUNT),
        used: config.size("num_experts_per_tok", Some(2), MAX_COUNT),
        expert,
        routing: deepseek_moe::read_routing(config),
        shared: Some(SharedExpert { mlp: shared, has_gate: false }),
        latent_size: has_latent.then(|| config.size("moe_latent_size", None, MAX_WIDTH)),
    }
}
