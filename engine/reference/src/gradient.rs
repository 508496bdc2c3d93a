//! The forward pass in reverse. It tells how much a change of each matrix's output matters.

use enginery_model::{Norm, NormPlace, Result, Role};

use crate::{Block, Matrix, Reference, attention, feed_forward, product_with};

/// Rows of a matrix that are held at once.
const ROWS: usize = 4096;

/// Hears of the matrices that read one input: the gradient of each one's output, and that input.
pub type Hear<'a> = &'a mut dyn FnMut(&[(Role, &Matrix)], &Matrix) -> Result<()>;

impl Reference<'_> {
    /// The gradient of `x`, from that of what [`Self::block`] gives for it.
    pub fn block_back(
        &self,
        (layer, block): (usize, Block),
        (x, windows): (&Matrix, &[&[u32]]),
        gradient: Matrix,
        hear: Hear,
    ) -> Result<Matrix> {
        let (model, [before, after]) = (self.weights.description(), block.norms(layer));
        let (place, residual) = (model.norm_place, model.scales.residual.unwrap_or(1.0));
        let input = if place == NormPlace::After { x.clone() } else { self.norm(x.clone(), before)? };
        let change = || self.change(layer, block, &input, windows);
        let of_sum = match place {
            NormPlace::After => self.norm_back(&change()?.scaled(residual).plus(x), after, gradient)?,
            _ => gradient,
        };
        let mut of_change = of_sum.clone().scaled(residual);
        if place == NormPlace::Around {
            of_change = self.norm_back(&change()?, after, of_change)?;
        }
        let of_input = match block {
            Block::Attention => attention::backward(self, layer, (&input, windows), &of_change, hear)?,
            Block::FeedForward => feed_forward::backward(self, layer, &input, &of_change, hear)?,
        };
        Ok(of_sum.plus(&if place == NormPlace::After {
            of_input
        } else {
            self.norm_back(x, before, of_input)?
        }))
    }

    /// The same for [`Self::last`].
    pub fn last_back(&self, x: &Matrix, gradient: Matrix) -> Result<Matrix> {
        match self.weights.description().norm_place {
            NormPlace::After => Ok(gradient),
            _ => self.norm_back(x, Role::FinalNorm, gradient),
        }
    }

    /// The gradient of the input `x` of these matrices, from those of their outputs.
    pub fn back(&self, outputs: &[(Role, &Matrix)], x: &Matrix, hear: Hear) -> Result<Matrix> {
        hear(outputs, x)?;
        let mut sum = Matrix::zeros(x.rows(), x.columns);
        for (role, gradient) in outputs {
            for first in (0..gradient.columns).step_by(ROWS) {
                let rows = first..gradient.columns.min(first + ROWS);
                let part = gradient.values.chunks(gradient.columns).map(|row| &row[rows.clone()]);
                let part = Matrix::of_rows(rows.len(), part);
                sum = sum.plus(&product_with(&part, &Matrix::read(self.weights, *role, rows)?.transposed()));
            }
        }
        Ok(sum)
    }

    pub(crate) fn norm_back(&self, x: &Matrix, role: Role, gradient: Matrix) -> Result<Matrix> {
        let (model, weights) = (self.weights.description(), self.weights.read_all(role)?);
        let size = weights.len() as f32;
        let centre =
            |values: &[f32]| if model.norm == Norm::Layer { values.iter().sum::<f32>() / size } else { 0.0 };
        Ok(gradient.change_rows(|token, row| {
            for (row, x) in row.chunks_mut(weights.len()).zip(x.row(token).chunks(weights.len())) {
                row.iter_mut().zip(&weights).for_each(|(value, weight)| *value *= weight);
                let (middle, shift) = (centre(x), centre(row));
                let square =
                    x.iter().map(|x| (x - middle).powi(2)).sum::<f32>() / size + model.norm_epsilon as f32;
                let along =
                    row.iter().zip(x).map(|(value, x)| value * (x - middle)).sum::<f32>() / (size * square);
                let scale = square.sqrt().recip();
                row.iter_mut()
                    .zip(x)
                    .for_each(|(value, x)| *value = scale * (*value - shift - along * (x - middle)));
            }
        }))
    }
}
