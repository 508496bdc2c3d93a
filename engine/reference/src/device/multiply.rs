//! The one operation that a device must have.

use crate::matrix::Matrix;

/// Computes `x · wᵀ`, or says why the device could not.
pub type Multiply = dyn Fn(&Matrix, &Matrix) -> Result<Matrix, String> + Send + Sync;
