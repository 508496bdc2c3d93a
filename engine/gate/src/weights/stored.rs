//! What the check `weights` needs to know of an engine's weights, whatever their file format.

use enginery_model::{Result, Role, Weights};

/// The bits of precision that a float32 counts as.
pub const FLOAT32_BITS: i32 = 23;

/// An engine's weights, decoded to floats and in the checkpoint's order.
pub trait StoredWeights: Weights {
    /// Returns how many significant bits the role's weights are stored with.
    fn significant_bits(&self, role: Role) -> Result<i32>;
    /// Whether the role's weights are quantized, as opposed to stored as floats.
    fn is_quantized(&self, role: Role) -> bool;
    /// Whether the role is stored transposed, so that weights of different rows share a scale.
    fn is_transposed(&self, _role: Role) -> bool {
        false
    }
}
