//! LFM2 and its mixture of experts.

use enginery_model::{Description, Layer, Op, Role};

use crate::gguf::architecture::{Architecture, key};
use crate::gguf::header::Metadata;
use crate::gguf::names::standard_name;

/// llama.cpp's number for a router whose scores are sigmoids.
const SIGMOID_GATING: u32 = 2;

pub struct Lfm2;

impl Architecture for Lfm2 {
    fn tensor_name(&self, model: &Description, role: Role) -> String {
        match role {
            // Checkpoints call the last norm `embedding_norm`, and llama.cpp has kept that name.
            Role::FinalNorm => "token_embd_norm.weight".into(),
            _ => standard_name(model, role),
        }
    }

    fn set_keys(&self, model: &Description, metadata: &mut Metadata) {
        // llama.cpp takes a layer without KV heads for a convolution.
        let kv_heads = |layer: &Layer| layer.attention().map_or(0, |attention| attention.kv_heads as u32);
        let kv_heads: Vec<u32> = model.layers.iter().map(kv_heads).collect();
        metadata.set(&key(model, "attention.head_count_kv"), kv_heads);
        if let Some(convolution) = model.short_conv() {
            metadata.set(&key(model, "shortconv.l_cache"), convolution.taps as u32);
        }
        if let Some(experts) = model.experts() {
            let is_dense = |layer: &&Layer| matches!(layer.blocks[1].op, Op::Mlp(_));
            let dense_layers = model.layers.iter().take_while(is_dense).count();
            metadata.set(&key(model, "leading_dense_block_count"), dense_layers as u32);
            metadata.set(&key(model, "expert_feed_forward_length"), experts.expert.width as u32);
            metadata.set(&key(model, "expert_gating_func"), SIGMOID_GATING);
        }
    }
}
