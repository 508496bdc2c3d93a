//! A way into the forward pass, for calibration and simulation.

use enginery_model::{Part, Result, Role, Weights};

use crate::Matrix;
use crate::product::product;

/// For an expert: the token that each row of its input is, in rising order, and its share of that token.
pub type Routed<'a> = Option<&'a [(usize, f32)]>;

pub trait Probe: Sync {
    /// Stands in for [`product_of`]. Roles come in the order of the forward pass.
    fn product(&self, role: Role, x: &Matrix, routed: Routed) -> Result<Matrix>;

    /// What attention reads back of the keys or the values that go into the KV cache.
    fn cached(&self, _layer: usize, _part: Part, values: Matrix) -> Matrix {
        values
    }
}

/// `x` times the transpose of the role's matrix.
pub fn product_of(weights: &dyn Weights, role: Role, x: &Matrix) -> Result<Matrix> {
    product(x, weights.description().shape(role).0, |first, out| weights.read(role, first, out))
}
