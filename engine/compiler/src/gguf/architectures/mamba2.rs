//! The hybrids of Mamba2 and attention: Granite 4 and Nemotron-H.

use enginery_model::{Description, Layer, Op, Part, Role};

use super::deepseek_moe::set_routing_keys;
use crate::gguf::architecture::{Architecture, key};
use crate::gguf::header::Metadata;

pub struct Mamba2Hybrid;

impl Architecture for Mamba2Hybrid {
    fn dimensions(&self, model: &Description, role: Role, standard: Vec<usize>) -> Vec<usize> {
        match (role.part(), model.mamba()) {
            (Some(Part::DecayLog | Part::StateSkip), Some(mamba)) => vec![1, mamba.heads],
            (Some(Part::StateNorm), Some(mamba)) => vec![mamba.inner_size() / mamba.groups, mamba.groups],
            _ => standard,
        }
    }

    fn set_keys(&self, model: &Description, metadata: &mut Metadata) {
        if let Some(mamba) = model.mamba() {
            for (name, size) in [
                ("ssm.conv_kernel", mamba.taps),
                ("ssm.inner_size", mamba.inner_size()),
                ("ssm.state_size", mamba.state_size),
                ("ssm.time_step_rank", mamba.heads),
                ("ssm.group_count", mamba.groups),
            ] {
                metadata.set(&key(model, name), size as u32);
            }
        }
        // llama.cpp takes a layer without KV heads for one of Mamba2.
        let kv_heads = |layer: &Layer| layer.attention().map_or(0, |attention| attention.kv_heads as u32);
        metadata
            .set(&key(model, "attention.head_count_kv"), Vec::from_iter(model.layers.iter().map(kv_heads)));
        if let Some(shared) = model.experts().and_then(|experts| experts.shared) {
            metadata.set(&key(model, "expert_shared_feed_forward_length"), shared.mlp.width as u32);
        }
        if model.gguf.name == "granitehybrid" {
            // In this architecture, the key says whether there are rotary positions at all.
            metadata.set(&key(model, "rope.scaling.finetuned"), model.rope.is_some());
        } else {
            set_nemotron_keys(model, metadata);
        }
    }
}

fn set_nemotron_keys(model: &Description, metadata: &mut Metadata) {
    // llama.cpp takes a layer with a width for a feed-forward block.
    let width = |layer: &Layer| match layer.blocks[0].op {
        Op::Mlp(mlp) => mlp.width as u32,
        Op::Moe(moe) => moe.expert.width as u32,
        _ => 0,
    };
    metadata.set(&key(model, "feed_forward_length"), Vec::from_iter(model.layers.iter().map(width)));
    // llama.cpp requires this key, although only its prediction layers have such a norm.
    metadata.set(&key(model, "attention.layer_norm_epsilon"), model.norm_epsilon as f32);

    let Some(experts) = model.experts() else { return };
    metadata.set(&key(model, "expert_feed_forward_length"), experts.expert.width as u32);
    set_routing_keys(model, experts.routing, metadata);
    if let Some(size) = experts.latent_size {
        metadata.set(&key(model, "moe_latent_size"), size as u32);
    }
}
