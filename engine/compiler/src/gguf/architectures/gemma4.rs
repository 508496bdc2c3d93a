//! Gemma 4. The usual keys describe its layers without a sliding window, and keys that end in `_swa` the others.

use enginery_model::{Attention, Description, Layer, Op, Part, Role};

use crate::gguf::architecture::{Architecture, key};
use crate::gguf::header::Metadata;
use crate::gguf::names::standard_name;

pub struct Gemma4;

impl Architecture for Gemma4 {
    fn tensor_name(&self, model: &Description, role: Role) -> String {
        let name = standard_name(model, role);
        match role.part() {
            // One tensor has the rows of all layers.
            Some(Part::EmbeddingProjection) => "per_layer_model_proj.weight".into(),
            Some(Part::RouterNorm | Part::ExpertScales) => name.replace(".weight", ".scale"),
            // The MLP keeps its usual names beside the experts.
            _ => name.replace("_shexp", ""),
        }
    }

    fn set_keys(&self, model: &Description, metadata: &mut Metadata) {
        for (suffix, is_windowed) in [("", false), ("_swa", true)] {
            let head_size = model.attention_by_window(is_windowed).head_size as u32;
            for name in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
                metadata.set(&key(model, &format!("{name}{suffix}")), head_size);
            }
        }
        let attentions: Vec<&Attention> = model.layers.iter().filter_map(Layer::attention).collect();
        let kv_heads: Vec<u32> = attentions.iter().map(|attention| attention.kv_heads as u32).collect();
        metadata.set(&key(model, "attention.head_count_kv"), kv_heads);
        let sharing_layers = attentions.iter().filter(|attention| attention.kv_source.is_some()).count();
        metadata.set(&key(model, "attention.shared_kv_layers"), sharing_layers as u32);

        let widths: Vec<u32> = model.layers.iter().filter_map(mlp_width).collect();
        metadata.set(&key(model, "feed_forward_length"), widths);
        if let Some(experts) = model.experts() {
            metadata.set(&key(model, "expert_feed_forward_length"), experts.expert.width as u32);
        }
        metadata.set(&key(model, "embedding_length_per_layer_input"), model.per_layer_width() as u32);
        // Without this key, llama.cpp would cap the logits at 30.
        metadata.set(&key(model, "final_logit_softcapping"), model.logit_cap.unwrap_or(0.0) as f32);
    }
}

fn mlp_width(layer: &Layer) -> Option<u32> {
    layer.blocks.iter().find_map(|block| match block.op {
        Op::Mlp(mlp) => Some(mlp.width as u32),
        Op::ParallelMoe(parallel) => Some(parallel.mlp.width as u32),
        _ => None,
    })
}
