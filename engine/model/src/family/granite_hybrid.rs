//! Granite 4: Granite with Mamba2 in place of most attention, and with an MLP that is either alone or beside experts.

use serde_json::json;

use super::mamba::{self, MAX_STATE_SIZE, MAX_TAPS};
use super::{Family, TensorLocation, common, granite, llama};
use crate::config::{Config, MAX_COUNT, MAX_WIDTH};
use crate::{Description, GgufArchitecture, Mamba2, Mlp, Moe, Op, Part, Role, RopePairing, SharedExpert};

pub const FAMILIES: &[Family] =
    &[Family::new("granitemoehybrid", describe, &[locate, locate_separate_experts])];
const GGUF: GgufArchitecture =
    GgufArchitecture { pairs: RopePairing::Neighbours, ..GgufArchitecture::named("granitehybrid") };
/// Published configs have the first two names, and transformers 5 writes the others.
const LAYER_TYPES: [&str; 4] = ["mamba", "attention", "linear_attention", "full_attention"];

fn describe(config: &mut Config) -> Description {
    let has_rope = config.get("position_embedding_type").is_some_and(|kind| kind == "rope");
    common::require_silu(config);
    let mut transformer =
        if has_rope { common::rotary_decoder(config, GGUF) } else { common::base_transformer(config, GGUF) };
    granite::read_scales(config, &mut transformer);
    transformer.attention.input_bias = config.flag("attention_bias");
    transformer.attention.output_bias = transformer.attention.input_bias;

    let expert = transformer.mlp;
    transformer.mlp = Mlp { width: config.size("shared_intermediate_size", Some(1024), MAX_WIDTH), ..expert };
    if config.get("num_local_experts").is_none_or(|count| count != 0) {
        let shared = Some(SharedExpert { mlp: transformer.mlp, has_gate: false });
        transformer.experts = Some(Moe { shared, ..common::read_experts(config, expert) });
    }

    config.alias("layer_types", "layers_block_type");
    let types = common::layer_types(config, transformer.layer_count, &LAYER_TYPES).unwrap_or_default();
    let is_mamba: Vec<bool> =
        types.iter().map(|name| matches!(*name, "mamba" | "linear_attention")).collect();
    let hint = "the runtime needs that in this architecture";
    if !is_mamba.contains(&false) {
        config.refuse("`layer_types` must give attention to some layer", hint);
        return transformer.finish();
    }
    if !is_mamba.contains(&true) {
        if !has_rope || transformer.experts.is_some() {
            let cause = "without Mamba in `layer_types`, a model must have rotary positions and no experts";
            config.refuse(cause, hint);
        }
        transformer.model.gguf.name = "granite";
        return transformer.finish();
    }
    let mamba = read_mamba(config, transformer.model.hidden);
    transformer.finish_with(|layer, ops| {
        if is_mamba[layer] {
            ops.mixer = Op::Mamba2(mamba);
        }
    })
}

fn read_mamba(config: &mut Config, hidden: usize) -> Mamba2 {
    config.require("mamba_expand", json!(2));
    config.require("mamba_proj_bias", json!(false));
    config.require_on("mamba_conv_bias");
    mamba::require_unlimited_steps(config);
    let heads = config.size("mamba_n_heads", Some(128), MAX_COUNT);
    if !(2 * hidden).is_multiple_of(heads) {
        config.refuse(format!("`mamba_n_heads` must divide {}, but it is {heads}", 2 * hidden), "correct it");
    }
    let head_size = 2 * hidden / heads;
    config.require("mamba_d_head", json!([head_size, "auto"]));
    Mamba2 {
        heads,
        head_size,
        state_size: config.size("mamba_d_state", Some(256), MAX_STATE_SIZE),
        groups: config.size("mamba_n_groups", Some(1), MAX_COUNT),
        taps: config.size("mamba_d_conv", Some(4), MAX_TAPS),
    }
}

fn locate(model: &Description, role: Role) -> TensorLocation {
    let Role::Weight { layer, part } = role.weight() else { return granite::locate_experts(model, role) };
    let in_mlp = |name: &str| format!("model.layers.{layer}.shared_mlp.{name}");
    match part {
        Part::Gate | Part::Up => {
            TensorLocation::fused(model, role, in_mlp("input_linear"), &[Part::Gate, Part::Up])
        }
        Part::SharedGate | Part::SharedUp => {
            TensorLocation::fused(model, role, in_mlp("input_linear"), &[Part::SharedGate, Part::SharedUp])
        }
        Part::Down | Part::SharedDown => TensorLocation::whole(model, role, in_mlp("output_linear")),
        _ => mamba::locate(model, role, &format!("model.layers.{layer}.mamba"))
            .unwrap_or_else(|| granite::locate_experts(model, role)),
    }
}

/// Tools that quantize a checkpoint give each expert modules of its own.
fn locate_separate_experts(model: &Description, role: Role) -> TensorLocation {
    let Role::Expert { .. } = role else { return locate(model, role) };
    let location = llama::locate(model, role);
    TensorLocation { tensor: location.tensor.replace(".mlp.", ".block_sparse_moe."), ..location }
}
