//! The architecture of GLM-4.5 to 4.7.

use enginery_model::{Description, Part, Role};

use super::deepseek_moe::set_expert_keys;
use crate::gguf::architecture::Architecture;
use crate::gguf::header::Metadata;
use crate::gguf::names::standard_name;

pub struct Glm4Moe;

impl Architecture for Glm4Moe {
    fn tensor_name(&self, model: &Description, role: Role) -> String {
        match role.part() {
            Some(Part::FeedForwardNorm) => standard_name(model, role.with_part(Part::PostAttentionNorm)),
            _ => standard_name(model, role),
        }
    }

    fn set_keys(&self, model: &Description, metadata: &mut Metadata) {
        set_expert_keys(model, metadata);
    }
}
