//! What Qwen3.5 and Qwen3-Next call their tensors.

use super::location::InterleavedRuns;
use super::{Locate, TensorLocation, llama};
use crate::{Description, Part, Role};

/// Published checkpoints have a tensor for each expert, or two for all of a layer's experts. The prediction layer
/// need not have the same form as the others.
pub const QWEN3_5_NAMINGS: &[Locate] = &[
    |model, role| locate(model, role, false),
    |model, role| locate(model, role, true),
    |model, role| locate(model, role, !model.is_in_prediction_layer(role)),
    |model, role| locate(model, role, model.is_in_prediction_layer(role)),
];
pub const NEXT_NAMINGS: &[Locate] = &[
    |model, role| locate_next(model, role, false),
    |model, role| locate_next(model, role, true),
    |model, role| locate_next(model, role, !model.is_in_prediction_layer(role)),
];

const QKV: [Part; 3] = [Part::DeltaQuery, Part::DeltaKey, Part::DeltaValue];
const QKVZ: [Part; 4] = [Part::DeltaQuery, Part::DeltaKey, Part::DeltaValue, Part::AttentionGate];
const BA: [Part; 2] = [Part::WriteStrength, Part::Step];

fn locate(model: &Description, role: Role, are_experts_stacked: bool) -> TensorLocation {
    let mut location = match role {
        Role::Expert { layer, .. } if are_experts_stacked => {
            let experts = format!("{}.mlp.experts", layer_name(model, layer));
            let (gate_up, down) = (format!("{experts}.gate_up_proj"), format!("{experts}.down_proj"));
            TensorLocation::stacked(model, role, gate_up, down)
        }
        Role::Expert { layer, part, expert } => {
            let module = llama::module_name(part).replace("mlp", &format!("mlp.experts.{expert}"));
            TensorLocation::whole(model, role, format!("{}.{module}", layer_name(model, layer)))
        }
        Role::Weight { layer, part } => locate_part(model, layer, part),
        _ => llama::locate(model, role),
    };
    // All norms but that of the linear attention are stored as their difference from one.
    if role.is_norm() && role.part() != Some(Part::StateNorm) {
        location.offset = 1.0;
    }
    location
}

fn layer_name(model: &Description, layer: usize) -> String {
    if layer < model.layers.len() { format!("model.layers.{layer}") } else { "mtp.layers.0".into() }
}

fn locate_part(model: &Description, layer: usize, part: Part) -> TensorLocation {
    let role = Role::Weight { layer, part };
    let in_layer = |name: &str| format!("{}.{name}", layer_name(model, layer));
    let module = match part {
        Part::DeltaQuery | Part::DeltaKey | Part::DeltaValue => {
            return TensorLocation::fused(model, role, in_layer("linear_attn.in_proj_qkv"), &QKV);
        }
        Part::StepBias => return TensorLocation::named(model, role, in_layer("linear_attn.dt_bias")),
        Part::DecayLog => return TensorLocation::named(model, role, in_layer("linear_attn.A_log")),
        Part::AttentionGate => in_layer("linear_attn.in_proj_z"),
        Part::WriteStrength => in_layer("linear_attn.in_proj_b"),
        Part::Step => in_layer("linear_attn.in_proj_a"),
        Part::Convolution => in_layer("linear_attn.conv1d"),
        Part::StateNorm => in_layer("linear_attn.norm"),
        Part::StateOutput => in_layer("linear_attn.out_proj"),

        Part::SharedGate => in_layer("mlp.shared_expert.gate_proj"),
        Part::SharedUp => in_layer("mlp.shared_expert.up_proj"),
        Part::SharedDown => in_layer("mlp.shared_expert.down_proj"),
        Part::SharedExpertGate => in_layer("mlp.shared_expert_gate"),

        Part::PredictionEmbeddingNorm => "mtp.pre_fc_norm_embedding".into(),
        Part::PredictionStateNorm => "mtp.pre_fc_norm_hidden".into(),
        Part::PredictionInput => "mtp.fc".into(),
        Part::PredictionNorm => "mtp.norm".into(),
        _ => in_layer(llama::module_name(part)),
    };
    TensorLocation::whole(model, role, module)
}

/// Qwen3-Next fuses the linear attention's projections into two. Each has all rows for one key head, and then those
/// for the next.
fn locate_next(model: &Description, role: Role, are_experts_stacked: bool) -> TensorLocation {
    let (layer, module, parts) = match role {
        Role::Weight { layer, part } if QKVZ.contains(&part) => (layer, "in_proj_qkvz", &QKVZ[..]),
        Role::Weight { layer, part } if BA.contains(&part) => (layer, "in_proj_ba", &BA[..]),
        _ => return locate(model, role, are_experts_stacked),
    };
    let key_heads = model.layer(layer).delta_net().expect("only a DeltaNet has these parts").key_heads;
    let module = format!("{}.linear_attn.{module}", layer_name(model, layer));
    let fused = TensorLocation::fused(model, role, module, parts);
    let rows = model.shape(role).rows;
    let runs = InterleavedRuns { length: rows / key_heads, stride: fused.shape[0] / key_heads };
    TensorLocation { first_row: fused.first_row / key_heads, runs: Some(runs), ..fused }
}
