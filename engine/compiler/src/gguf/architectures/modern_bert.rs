//! ModernBERT, whose activation function is GELU unless a key names another.

use enginery_model::{Activation, Description};

use crate::gguf::architecture::{Architecture, key};
use crate::gguf::header::Metadata;

pub struct ModernBert;

impl Architecture for ModernBert {
    fn set_keys(&self, model: &Description, metadata: &mut Metadata) {
        if model.mlp().activation == Activation::Silu {
            metadata.set(&key(model, "hidden_activation"), "silu");
        }
    }
}
