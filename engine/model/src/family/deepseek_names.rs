//! The names of the tensors in a model with DeepSeek V3's latent attention and experts.

use super::location::InterleavedRuns;
use super::{Locate, TensorLocation, deepseek_moe};
use crate::{Description, LatentAttention, Part, Role};

pub const NAMINGS: &[Locate] = &[
    |model, role| locate_attention(model, role).unwrap_or_else(|| deepseek_moe::locate(model, role)),
    |model, role| locate_attention(model, role).unwrap_or_else(|| deepseek_moe::locate_stacked(model, role)),
];
/// `transformers` and the makers' code give the norms of the latents this epsilon, whatever `rms_norm_eps` is.
const LATENT_EPSILON: f64 = 1e-6;

fn locate_attention(model: &Description, role: Role) -> Option<TensorLocation> {
    let Role::Weight { layer, part } = role else { return None };
    let module = |name: &str| format!("model.layers.{layer}.self_attn.{name}");
    let mut location = match part {
        Part::QueryDown => TensorLocation::whole(model, role, module("q_a_proj")),
        Part::QueryLatentNorm => TensorLocation::whole(model, role, module("q_a_layernorm")),
        Part::QueryUp => TensorLocation::whole(model, role, module("q_b_proj")),
        Part::KvDown | Part::RotaryKey => {
            TensorLocation::fused(model, role, module("kv_a_proj_with_mqa"), &[Part::KvDown, Part::RotaryKey])
        }
        Part::KvLatentNorm => TensorLocation::whole(model, role, module("kv_a_layernorm")),
        Part::KeyUp | Part::ValueUp => {
            // Each head has the rows of its key, and then those of its value.
            let LatentAttention { heads, unrotated_size, value_size, .. } = model.latent_attention()?;
            let fused =
                TensorLocation::fused(model, role, module("kv_b_proj"), &[Part::KeyUp, Part::ValueUp]);
            let runs = InterleavedRuns {
                length: model.shape(role).rows / heads,
                stride: unrotated_size + value_size,
            };
            TensorLocation { first_row: fused.first_row / heads, runs: Some(runs), ..fused }
        }
        _ => return None,
    };
    // llama.cpp has one epsilon for all norms. With a latent that is this much larger, that gives the same result.
    if matches!(part, Part::QueryDown | Part::KvDown) {
        location.factor = (model.norm_epsilon / LATENT_EPSILON).sqrt() as f32;
    }
    Some(location)
}
