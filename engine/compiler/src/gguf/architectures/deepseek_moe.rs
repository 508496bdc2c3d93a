//! The keys of DeepSeek V3's mixture of experts, which several architectures read.

use enginery_model::{Description, Routing};

use crate::gguf::architecture::key;
use crate::gguf::header::Metadata;

/// llama.cpp's number for sigmoid scores.
const SIGMOID: usize = 2;

pub fn set_expert_keys(model: &Description, metadata: &mut Metadata) {
    let moe = model.experts().expect("this architecture has experts");
    let sizes = [
        ("leading_dense_block_count", model.leading_dense_layers()),
        ("expert_feed_forward_length", moe.expert.width),
        ("expert_shared_count", moe.shared.map_or(0, |shared| shared.mlp.width / moe.expert.width)),
        ("expert_gating_func", SIGMOID),
    ];
    for (name, size) in sizes {
        metadata.set(&key(model, name), size as u32);
    }
    set_routing_keys(model, moe.routing, metadata);
}

pub fn set_routing_keys(model: &Description, routing: Routing, metadata: &mut Metadata) {
    if let Some(groups) = routing.groups {
        metadata.set(&key(model, "expert_group_count"), groups.count as u32);
        metadata.set(&key(model, "expert_group_used_count"), groups.used as u32);
    }
    metadata.set(&key(model, "expert_weights_norm"), routing.normalizes);
    metadata.set(&key(model, "expert_weights_scale"), routing.scale as f32);
}
