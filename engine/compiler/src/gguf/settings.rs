//! The architecture's keys, as llama.cpp reads them.

use enginery_model::{Description, RopeScaling};

use super::header::Metadata;
use crate::Precision;

pub fn describe(model: &Description, precision: Precision, metadata: &mut Metadata) {
    let key = |name: &str| format!("{}.{name}", model.gguf_architecture);
    metadata.set("general.architecture", model.gguf_architecture);
    metadata.set("general.type", "model");
    metadata.set("general.file_type", precision.weights.fitting(model.hidden).file_type());
    metadata.set("general.quantization_version", 2u32);

    let sizes = [
        ("vocab_size", Some(model.vocabulary)),
        ("context_length", Some(model.positions)),
        ("embedding_length", Some(model.hidden)),
        ("block_count", Some(model.layers)),
        ("feed_forward_length", Some(model.feed_forward)),
        ("attention.head_count", Some(model.heads)),
        ("attention.head_count_kv", Some(model.kv_heads)),
        ("attention.key_length", Some(model.head_size)),
        ("attention.value_length", Some(model.head_size)),
        ("rope.dimension_count", Some(model.head_size)),
        ("expert_count", model.experts.map(|experts| experts.count)),
        ("expert_used_count", model.experts.map(|experts| experts.used)),
    ];
    for (name, size) in sizes {
        size.inspect(|size| metadata.set(&key(name), *size as u32));
    }
    let numbers = [
        ("attention.layer_norm_rms_epsilon", Some(model.norm_epsilon)),
        ("rope.freq_base", Some(model.rope.base)),
        ("embedding_scale", model.scales.embedding),
        ("attention.scale", model.scales.attention),
        ("residual_scale", model.scales.residual),
        ("logit_scale", model.scales.logits),
    ];
    for (name, number) in numbers {
        number.inspect(|number| metadata.set(&key(name), *number as f32));
    }
    match model.rope.scaling {
        RopeScaling::Linear { factor } => {
            metadata.set(&key("rope.scaling.type"), "linear");
            metadata.set(&key("rope.scaling.factor"), factor as f32);
        }
        // Llama 3's scaling travels as the tensor `rope_freqs`.
        RopeScaling::None | RopeScaling::Llama3 { .. } => {}
    }
}
