//! The gate on the output of attention's heads, whose values come from the query projection.

use enginery_model::Attention;

use crate::activation::sigmoid;
use crate::matrix::Matrix;

pub struct OutputGate {
    head_size: usize,
    /// The factor for each of the heads' outputs, if the attention has a gate.
    factors: Option<Matrix>,
}

impl OutputGate {
    /// Splits what the query projection gives into the queries and the gate.
    pub fn split(op: &Attention, projected: Matrix) -> (Matrix, Self) {
        let head_size = op.head_size;
        if !op.has_output_gate {
            return (projected, Self { head_size, factors: None });
        }
        let every_other_head = |first: usize| {
            Matrix::from_rows(op.heads * head_size, projected.values.chunks(head_size).skip(first).step_by(2))
        };
        (every_other_head(0), Self { head_size, factors: Some(every_other_head(1).map_values(sigmoid)) })
    }

    pub fn apply(&self, outputs: Matrix) -> Matrix {
        match &self.factors {
            Some(factors) => outputs.zip_with(factors, |output, factor| output * factor),
            None => outputs,
        }
    }

    /// The gradient of the query projection's output. `gated` is what [`Self::apply`] gave.
    pub fn join_gradients(&self, query_gradient: Matrix, gated: Matrix, gated_gradient: &Matrix) -> Matrix {
        let Some(factors) = &self.factors else { return query_gradient };
        let gate_gradient = gated
            .zip_with(gated_gradient, |gated, gradient| gated * gradient)
            .zip_with(factors, |product, factor| product * (1.0 - factor));
        let heads =
            query_gradient.values.chunks(self.head_size).zip(gate_gradient.values.chunks(self.head_size));
        Matrix::from_rows(2 * factors.columns, heads.flat_map(|(query, gate)| [query, gate]))
    }
}
