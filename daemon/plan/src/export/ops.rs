//! The ops that only the export for vLLM has. The other runtimes' exports have one plain attention and one plain
//! feed-forward block for all layers.

use enginery_model::{Attention, Description, Moe, Op, Routing};

/// Names the first op of the model that those exports lack, or else says that its layers differ.
pub fn missing_op(model: &Description) -> Option<String> {
    if model.is_uniform() {
        return None;
    }
    let name = model.blocks().find_map(|id| missing_name(&model.block(id).op));
    Some(format!("its export has no {}", name.unwrap_or("layers that differ from each other")))
}

fn missing_name(op: &Op) -> Option<&'static str> {
    match op {
        Op::Attention(attention) => unusual_attention(attention),
        Op::Mlp(_) => None,
        Op::Moe(experts) => unusual_experts(experts),
        _ => Some(op.spec().name()),
    }
}

fn unusual_attention(attention: &Attention) -> Option<&'static str> {
    if attention.has_sinks {
        Some("attention with sinks")
    } else if attention.has_output_gate {
        Some("attention with an output gate")
    } else if attention.temperature.is_some() {
        Some("attention whose queries grow with their position")
    } else if attention.skips_rope {
        Some("attention without rotary positions")
    } else if attention.kv_source.is_some() {
        Some("attention that reads another layer's keys and values")
    } else if !attention.has_plain_values() {
        Some("attention with normalized values")
    } else {
        None
    }
}

fn unusual_experts(experts: &Moe) -> Option<&'static str> {
    if experts.shared.is_some() {
        Some("shared expert")
    } else if experts.expert.has_bias {
        Some("experts with biases")
    } else if experts.routing != Routing::SOFTMAX {
        Some("routing other than a softmax over the best experts")
    } else {
        None
    }
}
