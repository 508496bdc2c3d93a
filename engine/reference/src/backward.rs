//! The backward pass through whole blocks. It tells how much a change of each matrix's output matters.

use enginery_model::{NormPlace, Result, Role};

use crate::block::Block;
use crate::gradient::OnGradients;
use crate::matrix::Matrix;
use crate::reference::Reference;
use crate::{attention, feed_forward};

impl Reference<'_> {
    /// The gradient of `x`, from that of what [`Self::block`] gives for it.
    pub fn block_backward(
        &self,
        (layer, block): (usize, Block),
        (x, windows): (&Matrix, &[&[u32]]),
        gradient: Matrix,
        on_gradients: OnGradients,
    ) -> Result<Matrix> {
        let model = self.weights.description();
        let [before, after] = block.norms(layer);
        let residual = model.scales.residual.unwrap_or(1.0);
        let is_post_norm = model.norm_place == NormPlace::After;
        let input = if is_post_norm { x.clone() } else { self.norm(x.clone(), before)? };

        let mut sum_gradient = gradient;
        if is_post_norm {
            let sum = self.sublayer(layer, block, &input, windows)?.scaled(residual).plus(x);
            sum_gradient = self.norm_backward(&sum, after, sum_gradient)?;
        }
        let mut update_gradient = sum_gradient.clone().scaled(residual);
        if model.norm_place == NormPlace::Around {
            let update = self.sublayer(layer, block, &input, windows)?;
            update_gradient = self.norm_backward(&update, after, update_gradient)?;
        }
        let mut input_gradient = match block {
            Block::Attention => {
                attention::backward(self, layer, &input, windows, &update_gradient, on_gradients)?
            }
            Block::FeedForward => {
                feed_forward::backward(self, layer, &input, &update_gradient, on_gradients)?
            }
        };
        if !is_post_norm {
            input_gradient = self.norm_backward(x, before, input_gradient)?;
        }
        Ok(sum_gradient.plus(&input_gradient))
    }

    /// The gradient of `x`, from that of what [`Self::final_norm`] gives for it.
    pub fn final_norm_backward(&self, x: &Matrix, gradient: Matrix) -> Result<Matrix> {
        match self.weights.description().norm_place {
            NormPlace::After => Ok(gradient),
            _ => self.norm_backward(x, Role::FinalNorm, gradient),
        }
    }
}
