//! The GGUF of GLM-4.5 to 4.7.

use enginery_model::{Description, Part, Result, Role};

use super::deepseek_moe::{SIGMOID, compare_expert_keys};
use crate::architecture::{Architecture, standard_name};
use crate::settings::SettingsComparison;

pub struct Glm4Moe;

impl Architecture for Glm4Moe {
    fn tensor_name(&self, model: &Description, role: Role) -> String {
        match role {
            Role::Weight { layer, part: Part::FeedForwardNorm } => {
                format!("blk.{layer}.post_attention_norm.weight")
            }
            _ => standard_name(model, role),
        }
    }

    fn compare_keys(&self, model: &Description, comparison: &mut SettingsComparison) -> Result<()> {
        compare_expert_keys(model, SIGMOID, comparison);
        Ok(())
    }
}
