//! What Gemma 4's checkpoints call their tensors.

use crate::family::{Locate, TensorLocation, gemma};
use crate::{Description, Part, Role};

pub const NAMINGS: &[Locate] = &[locate];

fn locate(model: &Description, role: Role) -> TensorLocation {
    match role {
        Role::Weight { layer, part: Part::LayerScale } => {
            TensorLocation::named(model, role, format!("model.layers.{layer}.layer_scalar"))
        }
        // Unlike the earlier versions, this one stores the weights of its norms as they are.
        _ => TensorLocation { offset: 0.0, ..gemma::locate(model, role) },
    }
}
