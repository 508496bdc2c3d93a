//! Ministral 3, whose queries grow with their position.

use enginery_model::Description;

use crate::gguf::architecture::{Architecture, key};
use crate::gguf::header::Metadata;

pub struct Mistral3;

impl Architecture for Mistral3 {
    fn set_keys(&self, model: &Description, metadata: &mut Metadata) {
        if let Some(temperature) = model.attention().temperature {
            metadata.set(&key(model, "attention.temperature_scale"), temperature.strength as f32);
            metadata.set(&key(model, "rope.scaling.original_context_length"), temperature.period as u32);
        }
    }
}
