//! Phi-3: Llama with fused projections, and with LongRoPE in its long-context versions.

use serde_json::json;

use super::rope_config::{RotatedShare, with_rope};
use super::{Family, TensorLocation, common, glm};
use crate::config::Config;
use crate::{Description, GgufArchitecture, Part, Role, RopePairing};

pub const FAMILIES: &[Family] = &[Family::new("phi3", describe, &[locate])];

fn describe(config: &mut Config) -> Description {
    config.set_defaults(json!({
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }));
    common::require_silu(config);
    let divisors = &["rope_factors_long", "rope_factors_short"];
    let gguf = GgufArchitecture {
        divisors,
        fuses_attention: true,
        fuses_gate: true,
        ..GgufArchitecture::named("phi3")
    };
    let transformer = common::base_transformer(config, gguf);
    let mut transformer =
        with_rope(transformer, config, RotatedShare::Configurable { default: 1.0 }, RopePairing::Halves);
    common::require_plain_heads(config, &transformer);
    let all_layers = vec![true; transformer.layer_count];
    common::read_window(config, &mut transformer, all_layers);
    transformer.finish()
}

fn locate(model: &Description, role: Role) -> TensorLocation {
    match role {
        Role::Weight { layer, part: Part::Query | Part::Key | Part::Value } => TensorLocation::fused(
            model,
            role,
            format!("model.layers.{layer}.self_attn.qkv_proj"),
            &Part::PROJECTIONS,
        ),
        _ => glm::locate(model, role),
    }
}
