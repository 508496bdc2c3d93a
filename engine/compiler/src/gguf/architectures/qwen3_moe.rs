//! Qwen3's mixture of experts, which has a key of its own for the width of an expert.

use enginery_model::Description;

use crate::gguf::architecture::{Architecture, key};
use crate::gguf::header::Metadata;

pub struct Qwen3Moe;

impl Architecture for Qwen3Moe {
    fn set_keys(&self, model: &Description, metadata: &mut Metadata) {
        let width = model.mlp().width as u32;
        metadata.set_after(
            &key(model, "expert_used_count"),
            &key(model, "expert_feed_forward_length"),
            width,
        );
    }
}
