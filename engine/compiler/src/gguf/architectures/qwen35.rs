//! Qwen3.5, dense and with experts. The order of its value heads is in [`crate::gguf::value_heads`].

use enginery_model::{Description, Layer, Part, Role};

use crate::gguf::architecture::{Architecture, key};
use crate::gguf::header::Metadata;
use crate::gguf::names::standard_name;

pub struct Qwen35;

impl Architecture for Qwen35 {
    fn tensor_name(&self, model: &Description, role: Role) -> String {
        match role.part() {
            Some(Part::FeedForwardNorm) => standard_name(model, role.with_part(Part::PostAttentionNorm)),
            _ => standard_name(model, role),
        }
    }

    fn set_keys(&self, model: &Description, metadata: &mut Metadata) {
        let op = model.layers.iter().find_map(Layer::delta_net).expect("the family has a DeltaNet");
        let experts = model.experts();
        let sizes = [
            ("ssm.conv_kernel", Some(op.kernel_size)),
            ("ssm.state_size", Some(op.head_size)),
            ("ssm.group_count", Some(op.key_heads)),
            ("ssm.time_step_rank", Some(op.value_heads)),
            ("ssm.inner_size", Some(op.value_width())),
            ("expert_feed_forward_length", experts.map(|moe| moe.expert.width)),
            ("expert_shared_feed_forward_length", experts.and_then(|moe| Some(moe.shared?.mlp.width))),
        ];
        for (name, size) in sizes {
            if let Some(size) = size {
                metadata.set(&key(model, name), size as u32);
            }
        }
        let layers = model.layers.iter().chain(&model.prediction_layer);
        let recurrent_layers: Vec<bool> = layers.map(|layer| layer.delta_net().is_some()).collect();
        metadata.set(&key(model, "attention.recurrent_layers"), recurrent_layers);

        // llama.cpp deals the rotated pairs out to three axes in turn, which all have a text token's position. A pair
        // that is left over would not be rotated, so each axis must have room for its share.
        let pairs = model.rope.as_ref().map_or(0, |rope| rope.features / 2) as i32;
        let sections = vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0];
        metadata.set(&key(model, "rope.dimension_sections"), sections);
    }
}
