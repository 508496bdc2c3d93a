//! The backward pass through whole blocks. It tells how much a change of each matrix's output matters.

use enginery_model::{BlockId, Result, Role};

use crate::gradient::OnGradients;
use crate::matrix::Matrix;
use crate::op;
use crate::op_input::OpInput;
use crate::reference::Reference;
use crate::shared_kv::SharedKv;
use crate::stream::Stream;

impl Reference<'_> {
    /// The gradient of the stream that enters a block, from that of what [`Self::block`] gives for it.
    pub fn block_backward(
        &self,
        id: BlockId,
        stream: &Stream,
        windows: &[&[u32]],
        gradient: Stream,
        on_gradients: OnGradients,
    ) -> Result<Stream> {
        let model = self.weights.description();
        let block = model.block(id);
        let residual = model.scales.residual.unwrap_or(1.0);
        let x = self.block_norm(stream.hidden.clone(), id, block.norms.input)?;
        let input = OpInput { reference: self, layer: id.layer, x: &x, windows };
        let op_output = || op::forward(&block.op, input, &mut stream.shared.clone());

        let Stream { hidden: result_gradient, shared: mut shared_gradients } = gradient;
        let mut sum_gradient = result_gradient.scaled(self.result_scale(id)?);
        if let Some(norm) = block.norms.sum {
            let update = self.block_norm(op_output()?, id, block.norms.output)?;
            let sum = update.scaled(residual).plus(&stream.hidden);
            sum_gradient = self.norm_backward(&sum, input.role(norm), sum_gradient)?;
        }
        let mut output_gradient = sum_gradient.clone().scaled(residual);
        if let Some(norm) = block.norms.output {
            output_gradient = self.norm_backward(&op_output()?, input.role(norm), output_gradient)?;
        }
        let shared = SharedKv { values: &stream.shared, gradients: &mut shared_gradients };
        let mut input_gradient = op::backward(&block.op, input, shared, &output_gradient, on_gradients)?;
        if let Some(norm) = block.norms.input {
            input_gradient = self.norm_backward(&stream.hidden, input.role(norm), input_gradient)?;
        }
        Ok(Stream { hidden: sum_gradient.plus(&input_gradient), shared: shared_gradients })
    }

    /// The gradient of `x`, from that of what [`Self::final_norm`] gives for it.
    pub fn final_norm_backward(&self, x: &Matrix, gradient: Matrix) -> Result<Matrix> {
        if self.weights.description().final_norm {
            self.norm_backward(x, Role::FinalNorm, gradient)
        } else {
            Ok(gradient)
        }
    }
}
