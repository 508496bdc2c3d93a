//! gpt-oss, which has another name for the norm before its experts.

use enginery_model::{Description, Part, Role, RopeScaling, YARN_TRUNCATE_KEY};

use crate::gguf::architecture::{Architecture, key};
use crate::gguf::header::Metadata;
use crate::gguf::names::standard_name;

pub struct GptOss;

impl Architecture for GptOss {
    fn tensor_name(&self, model: &Description, role: Role) -> String {
        match role {
            Role::Weight { layer, part: Part::FeedForwardNorm } => {
                format!("blk.{layer}.post_attention_norm.weight")
            }
            _ => standard_name(model, role),
        }
    }

    fn set_keys(&self, model: &Description, metadata: &mut Metadata) {
        metadata.set(&key(model, "expert_feed_forward_length"), model.mlp().width as u32);
        if let Some(&RopeScaling::Yarn { truncate, .. }) = model.rope.as_ref().map(|rope| &rope.scaling) {
            metadata.set(YARN_TRUNCATE_KEY, truncate);
        }
    }
}
