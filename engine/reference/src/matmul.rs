//! Matrix products `x · wᵀ`, on a GPU where that pays and on the CPU otherwise.

use enginery_model::{Role, Weights};

use crate::matrix::Matrix;
use crate::{cpu_matmul, device};

/// Computes `x · wᵀ` for a `w` with `outputs` rows. `read` fills a buffer with rows of `w`, from the given one on.
pub fn matmul_streamed<E: Send>(
    x: &Matrix,
    outputs: usize,
    read: impl Fn(usize, &mut [f32]) -> Result<(), E> + Sync,
) -> Result<Matrix, E> {
    if let Some(device) = device::for_sizes([x.rows(), x.columns, outputs])
        && let Some(result) = device.matmul(x, outputs, &read)?
    {
        return Ok(result);
    }
    cpu_matmul::matmul(x, outputs, read)
}

/// Computes `x · wᵀ` for a `w` that is in memory.
pub fn matmul_transposed(x: &Matrix, w: &Matrix) -> Matrix {
    let Ok(result) = matmul_streamed(x, w.rows(), w.row_reader());
    result
}

/// Multiplies `x` by the transpose of the role's matrix.
pub fn matmul_by_role(weights: &dyn Weights, role: Role, x: &Matrix) -> enginery_model::Result<Matrix> {
    let outputs = weights.description().shape(role).rows;
    matmul_streamed(x, outputs, |first_row, out| weights.read(role, first_row, out))
}
