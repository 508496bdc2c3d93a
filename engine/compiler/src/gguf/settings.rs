//! The architecture's keys, as llama.cpp reads them.

use enginery_model::{Description, Norm, RopeScaling};

use super::header::Metadata;
use super::{architectures, embedding};
use crate::Precision;

pub fn describe(model: &Description, precision: Precision, metadata: &mut Metadata) {
    let key = |name: &str| format!("{}.{name}", model.gguf.name);
    metadata.set("general.architecture", model.gguf.name);
    metadata.set("general.type", "model");
    metadata.set("general.file_type", precision.weights.fallback_for_row(model.hidden).file_type());
    metadata.set("general.quantization_version", 2u32);

    let rope = model.rope.as_ref();
    let window = model.window.as_ref();
    let attention = model.attention();
    let experts = model.experts();
    let prediction_layers = model.prediction_layer.as_ref().map(|_| 1);
    let sizes = [
        ("vocab_size", Some(model.vocabulary)),
        ("context_length", Some(model.ignored_window().unwrap_or(model.positions))),
        ("embedding_length", Some(model.hidden)),
        ("block_count", Some(model.layers.len() + prediction_layers.unwrap_or(0))),
        ("nextn_predict_layers", prediction_layers),
        ("feed_forward_length", Some(model.dense_mlp().unwrap_or(model.mlp()).width)),
        ("attention.head_count", Some(attention.heads)),
        ("attention.head_count_kv", Some(attention.kv_heads)),
        ("attention.key_length", Some(attention.head_size)),
        ("attention.value_length", Some(attention.head_size)),
        ("rope.dimension_count", rope.map(|rope| rope.features)),
        ("expert_count", experts.map(|experts| experts.count)),
        ("expert_used_count", experts.map(|experts| experts.used)),
        ("attention.sliding_window", window.map(|window| window.size)),
    ];
    for (name, size) in sizes {
        if let Some(size) = size {
            metadata.set(&key(name), size as u32);
        }
    }
    let epsilon = if model.norm == Norm::Rms {
        "attention.layer_norm_rms_epsilon"
    } else {
        "attention.layer_norm_epsilon"
    };
    let numbers = [
        (epsilon, Some(model.norm_epsilon)),
        ("rope.freq_base", rope.map(|rope| rope.base)),
        ("embedding_scale", model.scales.embedding),
        ("attention.scale", attention.scale),
        ("residual_scale", model.scales.residual),
        ("logit_scale", model.scales.logits),
        ("rope.freq_base_swa", window.and_then(|window| window.rope.as_ref()).map(|rope| rope.base)),
        ("attn_logit_softcapping", attention.score_cap),
        ("final_logit_softcapping", model.logit_cap),
    ];
    for (name, number) in numbers {
        if let Some(number) = number {
            metadata.set(&key(name), number as f32);
        }
    }
    // llama.cpp aborts on a pattern without a window.
    let windowed_layers = model.windowed_layers();
    if model.gguf.applies_window && windowed_layers.contains(&true) {
        metadata.set(&key("attention.sliding_window_pattern"), windowed_layers);
    }
    describe_rope_scaling(model, metadata);
    if let Some(embedding) = &model.embedding {
        embedding::describe(model, embedding, metadata);
    }
    architectures::of(model).set_keys(model, metadata);
}

fn describe_rope_scaling(model: &Description, metadata: &mut Metadata) {
    let key = |name: &str| format!("{}.{name}", model.gguf.name);
    match model.rope.as_ref().map(|rope| &rope.scaling) {
        Some(&RopeScaling::Linear { factor }) => {
            metadata.set(&key("rope.scaling.type"), "linear");
            metadata.set(&key("rope.scaling.factor"), factor as f32);
        }
        Some(&RopeScaling::Yarn { factor, original_positions, attention_factor, ramp, .. }) => {
            metadata.set(&key("rope.scaling.type"), "yarn");
            metadata.set(&key("rope.scaling.factor"), factor as f32);
            metadata.set(&key("rope.scaling.original_context_length"), original_positions as u32);
            // llama.cpp applies YaRN's usual factor by itself.
            metadata.set(
                &key("rope.scaling.attn_factor"),
                (attention_factor / (1.0 + 0.1 * factor.max(1.0).ln())) as f32,
            );
            if !ramp.is_usual() {
                metadata.set(&key("rope.scaling.yarn_beta_fast"), ramp.beta_fast as f32);
                metadata.set(&key("rope.scaling.yarn_beta_slow"), ramp.beta_slow as f32);
            }
        }
        Some(&RopeScaling::LongRope { attention_factor, .. }) => {
            metadata.set(&key("rope.scaling.attn_factor"), attention_factor as f32);
            if let Some(positions) = model.short_rope_positions() {
                metadata.set(&key("rope.scaling.type"), "longrope");
                metadata.set(&key("rope.scaling.original_context_length"), positions as u32);
            }
        }
        // These kinds of scaling need no key, because they are stored as a tensor of divisors.
        Some(RopeScaling::None | RopeScaling::Llama3 { .. } | RopeScaling::Proportional { .. }) | None => {}
    }
}
