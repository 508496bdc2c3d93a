//! What LFM2 calls its tensors.

use crate::family::{TensorLocation, llama};
use crate::{Description, Part, Role, ShortConv};

pub fn locate(model: &Description, role: Role) -> TensorLocation {
    let module = match role {
        Role::FinalNorm => "model.embedding_norm".into(),
        Role::Weight { layer, part } => format!("model.layers.{layer}.{}", module_name(part)),
        Role::Expert { layer, part, expert } => {
            let module = module_name(part).replace('.', &format!(".experts.{expert}."));
            format!("model.layers.{layer}.{module}")
        }
        _ => return llama::locate(model, role),
    };
    match role.part() {
        Some(Part::SelectionBias) => TensorLocation::named(model, role, module),
        Some(part) if ShortConv::PROJECTIONS.contains(&part) => {
            TensorLocation::fused(model, role, module, &ShortConv::PROJECTIONS)
        }
        _ => TensorLocation::whole(model, role, module),
    }
}

/// Finds the experts as `transformers` 5 holds them in memory.
pub fn locate_stacked(model: &Description, role: Role) -> TensorLocation {
    let Role::Expert { layer, .. } = role else { return locate(model, role) };
    let experts = format!("model.layers.{layer}.feed_forward.experts");
    TensorLocation::stacked(model, role, format!("{experts}.gate_up_proj"), format!("{experts}.down_proj"))
}

fn module_name(part: Part) -> &'static str {
    match part {
        Part::AttentionNorm => "operator_norm",
        Part::Query => "self_attn.q_proj",
        Part::Key => "self_attn.k_proj",
        Part::Value => "self_attn.v_proj",
        Part::QueryNorm => "self_attn.q_layernorm",
        Part::KeyNorm => "self_attn.k_layernorm",
        Part::Output => "self_attn.out_proj",
        Part::ShortConvInputGate | Part::ShortConvOutputGate | Part::ShortConvValues => "conv.in_proj",
        Part::ShortConvKernel => "conv.conv",
        Part::ShortConvOutput => "conv.out_proj",
        Part::FeedForwardNorm => "ffn_norm",
        Part::Router => "feed_forward.gate",
        Part::SelectionBias => "feed_forward.expert_bias",
        Part::Gate => "feed_forward.w1",
        Part::Down => "feed_forward.w2",
        Part::Up => "feed_forward.w3",
        _ => unreachable!("LFM2 has no {part:?}"),
    }
}
