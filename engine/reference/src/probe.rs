//! Hooks through which calibration and simulation observe or replace steps of the forward pass.

use enginery_model::{Part, Result, Role};

use crate::matrix::Matrix;

/// A token that the router sends to an expert.
#[derive(Debug, Clone, Copy)]
pub struct ExpertRoute {
    pub token: usize,
    /// The expert's share of the token's output.
    pub weight: f32,
}

/// For an expert, the route of each row of its input, with the tokens in rising order.
pub type Routed<'a> = Option<&'a [ExpertRoute]>;

pub trait Probe: Sync {
    /// Replaces the multiplication of `x` by the role's matrix. Roles come in the order of the forward pass.
    fn product(&self, role: Role, x: &Matrix, routed: Routed) -> Result<Matrix>;

    /// What attention reads back of the keys or the values that go into the KV cache.
    fn cached(&self, _layer: usize, _part: Part, values: Matrix) -> Matrix {
        values
    }
}
