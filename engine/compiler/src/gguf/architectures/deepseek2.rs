//! The architecture of DeepSeek V3, Kimi K2 and GLM-4.7-Flash, in the form in which llama.cpp caches only the latent.

use enginery_model::{Description, LatentAttention, Part, Role, RopeScaling};

use super::deepseek_moe::set_expert_keys;
use crate::gguf::architecture::{Architecture, key};
use crate::gguf::header::Metadata;

pub struct Deepseek2;

fn attention(model: &Description) -> LatentAttention {
    model.latent_attention().expect("this architecture has latent attention")
}

impl Architecture for Deepseek2 {
    fn dimensions(&self, model: &Description, role: Role, standard: Vec<usize>) -> Vec<usize> {
        if role.part() != Some(Part::ValueUp) {
            return standard;
        }
        let LatentAttention { kv_rank, value_size, heads, .. } = attention(model);
        vec![kv_rank, value_size, heads]
    }

    /// llama.cpp takes each head's query into the latent's space, and so needs the keys' matrix the other way round.
    fn transposed_run(&self, model: &Description, role: Role) -> Option<usize> {
        (role.part() == Some(Part::KeyUp)).then(|| attention(model).unrotated_size)
    }

    fn set_keys(&self, model: &Description, metadata: &mut Metadata) {
        let attention = attention(model);
        let sizes = [
            ("attention.value_length", attention.kv_rank),
            ("attention.q_lora_rank", attention.query_rank.unwrap_or(0)),
            ("attention.kv_lora_rank", attention.kv_rank),
            ("attention.key_length_mla", attention.head_size()),
            ("attention.value_length_mla", attention.value_size),
        ];
        for (name, size) in sizes {
            metadata.set(&key(model, name), size as u32);
        }
        set_yarn_keys(model, attention.score_factor, metadata);
        set_expert_keys(model, metadata);
    }
}

/// llama.cpp multiplies the scores by the square of `attention_factor * (1 + log_multiplier * ln(factor))`.
fn set_yarn_keys(model: &Description, score_factor: f64, metadata: &mut Metadata) {
    let scaling = model.rope.as_ref().map(|rope| &rope.scaling);
    let Some(&RopeScaling::Yarn { factor, attention_factor, .. }) = scaling else { return };
    let log_multiplier = ((score_factor.sqrt() / attention_factor - 1.0) / factor.ln()) as f32;
    if log_multiplier != 0.0 {
        metadata.set(&key(model, "rope.scaling.yarn_log_multiplier"), log_multiplier);
        // With a multiplier, llama.cpp no longer applies YaRN's usual factor by itself.
        metadata.set(&key(model, "rope.scaling.attn_factor"), attention_factor as f32);
    }
}
