//! LFM2's gated short convolution, forward and backward.

use std::ops::Range;

use enginery_model::{Part, Result};

use crate::convolution::{causal_convolution, causal_convolution_backward};
use crate::gradient::OnGradients;
use crate::matrix::Matrix;
use crate::op_input::OpInput;

/// What the convolution and its gates work on.
struct Operands {
    input_gate: Matrix,
    output_gate: Matrix,
    values: Matrix,
    kernel: Matrix,
    runs: Vec<Range<usize>>,
}

impl Operands {
    fn compute(input: OpInput) -> Result<Self> {
        Ok(Self {
            input_gate: input.linear(input.x, Part::ShortConvInputGate)?,
            output_gate: input.linear(input.x, Part::ShortConvOutputGate)?,
            values: input.linear(input.x, Part::ShortConvValues)?,
            kernel: Matrix::read_all(input.reference.weights, input.role(Part::ShortConvKernel))?,
            runs: input.reference.runs(input.windows),
        })
    }

    fn convolve(&self) -> Matrix {
        causal_convolution(&product(&self.input_gate, &self.values), &self.kernel, &self.runs)
    }
}

pub fn forward(input: OpInput) -> Result<Matrix> {
    let operands = Operands::compute(input)?;
    input.linear(&product(&operands.output_gate, &operands.convolve()), Part::ShortConvOutput)
}

/// The gradient of the input, from that of what [`forward`] gives.
pub fn backward(input: OpInput, gradient: &Matrix, on_gradients: OnGradients) -> Result<Matrix> {
    let operands = Operands::compute(input)?;
    let convolved = operands.convolve();
    let gated_gradient = input.reference.linear_backward(
        &[(input.role(Part::ShortConvOutput), gradient)],
        &product(&operands.output_gate, &convolved),
        on_gradients,
    )?;
    let convolved_gradient = product(&gated_gradient, &operands.output_gate);
    let product_gradient = causal_convolution_backward(&convolved_gradient, &operands.kernel, &operands.runs);
    let outputs = [
        (input.role(Part::ShortConvInputGate), &product(&product_gradient, &operands.values)),
        (input.role(Part::ShortConvOutputGate), &product(&gated_gradient, &convolved)),
        (input.role(Part::ShortConvValues), &product(&product_gradient, &operands.input_gate)),
    ];
    input.reference.linear_backward(&outputs, input.x, on_gradients)
}

/// Multiplies value by value.
fn product(left: &Matrix, right: &Matrix) -> Matrix {
    left.clone().zip_with(right, |left, right| left * right)
}
