//! The trait that every form of checkpoint implements.

use super::TensorError;
use crate::family::{Locate, TensorLocation};
use crate::tensor::{SharedTensor, StoredTensor};
use crate::{Description, Quantizers, Role};

/// The tensors of a checkpoint. Each is taken out as its role is filled, so that unused ones can be reported.
pub trait Form {
    /// Whether the checkpoint has weights for the module of this location.
    fn has_module(&self, _location: &TensorLocation) -> bool {
        true
    }

    /// Drops `alias` if it is only a second name for `original`, which is how PyTorch stores a tied head.
    fn drop_alias(&mut self, _alias: &TensorLocation, _original: &TensorLocation) {}

    /// Takes the whole tensor at this location. The stored tensors that it is made of count as used.
    fn take(
        &mut self,
        model: &Description,
        role: Role,
        location: &TensorLocation,
    ) -> Result<SharedTensor, TensorError>;

    /// How the checkpoint quantizes activations. This is called once every role has its tensor.
    fn quantizers(&self, _model: &Description, _locate: Locate) -> Result<Quantizers, TensorError> {
        Ok(Quantizers::new())
    }

    fn into_leftovers(self: Box<Self>) -> Leftovers;
}

/// What is left of a checkpoint once every role has its tensor.
#[derive(Default)]
pub struct Leftovers {
    /// The names of tensors that have no role.
    pub unused: Vec<String>,
    pub extra_biases: Vec<ExtraBias>,
}

/// A bias that has no role. It may be left out if it is all zero.
pub struct ExtraBias {
    pub name: String,
    pub bias: StoredTensor,
}
