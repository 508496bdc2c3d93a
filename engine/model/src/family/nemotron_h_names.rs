//! The names of Nemotron-H's tensors.

use super::{TensorLocation, mamba};
use crate::{Description, Part, Role};

/// NVIDIA calls the model `backbone`, and transformers `model`. The layers that predict further tokens are left out.
pub fn canonical_name(name: &str) -> Option<String> {
    if name.starts_with("mtp.") {
        return None;
    }
    Some(name.strip_prefix("model.").map_or(name.into(), |rest| format!("backbone.{rest}")))
}

pub fn locate(model: &Description, role: Role) -> TensorLocation {
    let (Some(layer), Some(part)) = (role.layer(), role.part()) else {
        let module = match role {
            Role::Embedding => "backbone.embeddings",
            Role::FinalNorm => "backbone.norm_f",
            _ => "lm_head",
        };
        return TensorLocation::whole(model, role, module);
    };
    let mut block = format!("backbone.layers.{layer}.mixer");
    if let Some(location) = mamba::locate(model, role, &block) {
        return location;
    }
    if let Role::Expert { expert, .. } = role {
        block = format!("{block}.experts.{expert}");
    }
    let module = match part {
        Part::AttentionNorm => {
            return TensorLocation::whole(model, role, format!("backbone.layers.{layer}.norm"));
        }
        Part::SelectionBias => {
            return TensorLocation::named(model, role, format!("{block}.gate.e_score_correction_bias"));
        }
        Part::Query => "q_proj",
        Part::Key => "k_proj",
        Part::Value => "v_proj",
        Part::Output => "o_proj",
        Part::Up => "up_proj",
        Part::Down => "down_proj",
        Part::Router => "gate",
        Part::LatentDown => "fc1_latent_proj",
        Part::LatentUp => "fc2_latent_proj",
        Part::SharedUp => "shared_experts.up_proj",
        Part::SharedDown => "shared_experts.down_proj",
        _ => unreachable!("Nemotron-H has no {part:?}"),
    };
    TensorLocation::whole(model, role, format!("{block}.{module}"))
}
