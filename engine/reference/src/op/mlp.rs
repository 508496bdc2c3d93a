//! The dense feed-forward network, forward and backward. A mixture runs each of its experts through it too.

use enginery_model::{Mlp, MlpParts, Part, Result, Role};

use crate::activation::{activate, slope, up_factor, up_factor_slope};
use crate::gradient::OnGradients;
use crate::matrix::Matrix;
use crate::op_input::OpInput;
use crate::probe::Routed;
use crate::reference::Reference;

pub fn forward(op: &Mlp, input: OpInput) -> Result<Matrix> {
    MlpPass::dense(*op, MlpParts::STANDARD, input).forward(input.x)
}

/// The gradient of the input, from that of what [`forward`] gives.
pub fn backward(op: &Mlp, input: OpInput, gradient: &Matrix, on_gradients: OnGradients) -> Result<Matrix> {
    Ok(MlpPass::dense(*op, MlpParts::STANDARD, input).backward(input.x, gradient, on_gradients)?.input)
}

pub struct MlpPass<'a> {
    pub reference: &'a Reference<'a>,
    pub op: Mlp,
    pub parts: MlpParts,
    /// This tells the layer and the expert of all three matrices.
    pub up_role: Role,
    pub routed: Routed<'a>,
}

pub struct MlpGradient {
    pub input: Matrix,
    /// For each token, the dot product of the output and its gradient.
    pub gains: Vec<f32>,
}

impl<'a> MlpPass<'a> {
    /// A pass of all tokens.
    pub fn dense(op: Mlp, parts: MlpParts, input: OpInput<'a>) -> Self {
        Self { reference: input.reference, op, parts, up_role: input.role(parts.up), routed: None }
    }

    fn role(&self, part: Part) -> Role {
        self.up_role.with_part(part)
    }

    fn linear(&self, x: &Matrix, part: Part) -> Result<Matrix> {
        self.reference.linear(x, self.role(part), self.routed)
    }

    fn gate(&self, x: &Matrix) -> Result<Option<Matrix>> {
        if self.op.gated { self.linear(x, self.parts.gate).map(Some) } else { Ok(None) }
    }

    /// The input of the down projection.
    fn hidden(&self, up: Matrix, gate: Option<&Matrix>) -> Matrix {
        let activation = self.op.activation;
        let activate = |x| activate(activation, x);
        match gate {
            Some(gate) => up.zip_with(gate, |up, gate| activate(gate) * up_factor(activation, up)),
            None => up.map_rows(|_, row| row.iter_mut().for_each(|value| *value = activate(*value))),
        }
    }

    pub fn forward(&self, x: &Matrix) -> Result<Matrix> {
        let hidden = self.hidden(self.linear(x, self.parts.up)?, self.gate(x)?.as_ref());
        self.linear(&hidden, self.parts.down)
    }

    pub fn backward(&self, x: &Matrix, gradient: &Matrix, on_gradients: OnGradients) -> Result<MlpGradient> {
        let activation = self.op.activation;
        let through_activation = |gradient: Matrix, input: &Matrix| {
            gradient.zip_with(input, |gradient, x| gradient * slope(activation, x))
        };
        let up = self.linear(x, self.parts.up)?;
        let gate = self.gate(x)?;
        let hidden = self.hidden(up.clone(), gate.as_ref());
        let hidden_gradient = self.reference.linear_backward(
            &[(self.role(self.parts.down), gradient)],
            &hidden,
            on_gradients,
        )?;
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let mut gains: Vec<f32> =
            (0..x.rows()).map(|token| dot(hidden.row(token), hidden_gradient.row(token))).collect();
        if let Some(bias) = self.reference.weights.description().bias(self.role(self.parts.down)) {
            let bias = self.reference.weights.read_all(bias)?;
            for (token, gain) in gains.iter_mut().enumerate() {
                *gain += dot(&bias, gradient.row(token));
            }
        }
        let x_gradient = match &gate {
            None => self.reference.linear_backward(
                &[(self.role(self.parts.up), &through_activation(hidden_gradient, &up))],
                x,
                on_gradients,
            ),
            Some(gate) => {
                let activated_gradient = hidden_gradient
                    .clone()
                    .zip_with(&up, |gradient, up| gradient * up_factor(activation, up));
                let gate_gradient = through_activation(activated_gradient, gate);
                let up_gradient = hidden_gradient
                    .zip_with(gate, |gradient, gate| gradient * activate(activation, gate))
                    .zip_with(&up, |gradient, up| gradient * up_factor_slope(activation, up));
                self.reference.linear_backward(
                    &[(self.role(self.parts.up), &up_gradient), (self.role(self.parts.gate), &gate_gradient)],
                    x,
                    on_gradients,
                )
            }
        };
        Ok(MlpGradient { input: x_gradient?, gains })
    }
}
