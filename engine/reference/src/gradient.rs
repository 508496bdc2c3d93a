//! The gradients of matrix products and of norms.

use enginery_model::{Norm, Result, Role};

use crate::matmul::matmul_transposed;
use crate::matrix::Matrix;
use crate::reference::Reference;

const ROWS_AT_ONCE: usize = 4096;

/// A callback for each set of matrices that read one input. It gets the gradient of each one's output, and that input.
pub type OnGradients<'a> = &'a mut dyn FnMut(&[(Role, &Matrix)], &Matrix) -> Result<()>;

impl Reference<'_> {
    /// The gradient of the input `x` of these matrices, from those of their outputs.
    pub fn linear_backward(
        &self,
        outputs: &[(Role, &Matrix)],
        x: &Matrix,
        on_gradients: OnGradients,
    ) -> Result<Matrix> {
        on_gradients(outputs, x)?;
        let mut sum = Matrix::zeros(x.rows(), x.columns);
        for (role, gradient) in outputs {
            for first in (0..gradient.columns).step_by(ROWS_AT_ONCE) {
                let rows = first..gradient.columns.min(first + ROWS_AT_ONCE);
                let gradient_rows = gradient.values.chunks(gradient.columns).map(|row| &row[rows.clone()]);
                let gradient_part = Matrix::from_rows(rows.len(), gradient_rows);
                let weights = Matrix::read(self.weights, *role, rows)?;
                sum = sum.plus(&matmul_transposed(&gradient_part, &weights.transposed()));
            }
        }
        Ok(sum)
    }

    /// The gradient of a norm's input `x`, from that of its output.
    pub(crate) fn norm_backward(&self, x: &Matrix, role: Role, gradient: Matrix) -> Result<Matrix> {
        Ok(self.norm_backward_by(x, &self.weights.read_all(role)?, gradient))
    }

    /// The same for a norm with these weights.
    pub(crate) fn norm_backward_by(&self, x: &Matrix, weights: &[f32], gradient: Matrix) -> Matrix {
        let model = self.weights.description();
        let size = weights.len() as f32;
        // An RMS norm subtracts no mean.
        let mean =
            |values: &[f32]| if model.norm == Norm::Layer { values.iter().sum::<f32>() / size } else { 0.0 };
        gradient.map_rows(|token, row| {
            for (gradient, x) in row.chunks_mut(weights.len()).zip(x.row(token).chunks(weights.len())) {
                for (value, weight) in gradient.iter_mut().zip(weights) {
                    *value *= weight;
                }
                let x_mean = mean(x);
                let gradient_mean = mean(gradient);
                let variance =
                    x.iter().map(|x| (x - x_mean).powi(2)).sum::<f32>() / size + model.norm_epsilon as f32;
                let dot: f32 = gradient.iter().zip(x).map(|(value, x)| value * (x - x_mean)).sum();
                // The norm ignores the length of its input, so the gradient loses its part along that input.
                let along_x = dot / (size * variance);
                let scale = variance.sqrt().recip();
                for (value, x) in gradient.iter_mut().zip(x) {
                    *value = scale * (*value - gradient_mean - along_x * (x - x_mean));
                }
            }
        })
    }
}
