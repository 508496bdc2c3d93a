//! Phi-3: Llama with fused projections, and with LongRoPE in its long-context versions.

use serde_json::json;

use super::rope_config::{RotatedShare, with_rope};
use super::{Family, Place, common, glm};
use crate::config::Config;
use crate::{Architecture, Description, Pairs, Part, Role};

pub const FAMILIES: &[Family] = &[Family::new("phi3", describe, &[locate])];

fn describe(config: &mut Config) -> Description {
    config.set_defaults(json!({
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }));
    common::require_silu(config);
    let divisors = &["rope_factors_long", "rope_factors_short"];
    let gguf =
        Architecture { divisors, fuses_attention: true, fuses_gate: true, ..Architecture::named("phi3") };
    let model = common::base_description(config, gguf);
    let model = with_rope(model, config, RotatedShare::Configurable { default: 1.0 }, Pairs::Halves);
    common::require_plain_heads(config, &model);
    Description { window: common::read_window(config, vec![true; model.layers]), ..model }
}

fn locate(model: &Description, role: Role) -> Place {
    match role {
        Role::Weight { layer, part: Part::Query | Part::Key | Part::Value } => {
            Place::fused(model, role, format!("model.layers.{layer}.self_attn.qkv_proj"), &Part::PROJECTIONS)
        }
        _ => glm::locate(model, role),
    }
}
