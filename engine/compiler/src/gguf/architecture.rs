//! The ways in which one of llama.cpp's architectures may want its file other than most do.

use enginery_model::{Description, Part, Role};

use super::header::Metadata;
use super::names::standard_name;
use super::row_order::RowOrder;

pub trait Architecture: Sync {
    /// Roles with the same name are stacked into one tensor, in the order of the forward pass.
    fn tensor_name(&self, model: &Description, role: Role) -> String {
        standard_name(model, role)
    }

    /// The dimensions of the tensor that starts with the role, with the row length first.
    fn dimensions(&self, _model: &Description, _role: Role, standard: Vec<usize>) -> Vec<usize> {
        standard
    }

    fn row_order(&self, model: &Description, role: Role) -> Option<RowOrder> {
        RowOrder::for_rope(model, role)
    }

    /// If the file holds the role as a stack of transposed matrices, this is how many of its rows make up each.
    fn transposed_run(&self, _model: &Description, _role: Role) -> Option<usize> {
        None
    }

    /// Turns the values of a role that is never quantized into those that llama.cpp expects.
    fn transform(&self, _model: &Description, role: Role, values: &mut [f32]) {
        if role.part() == Some(Part::DecayLog) {
            for value in values {
                *value = -value.exp();
            }
        }
    }

    /// Adds, replaces or removes keys, after the usual ones have been set.
    fn set_keys(&self, _model: &Description, _metadata: &mut Metadata) {}
}

/// The full name of one of the architecture's keys.
pub fn key(model: &Description, name: &str) -> String {
    format!("{}.{name}", model.gguf.name)
}
