//! A layer's own embedding of each token, forward and backward.
//!
//! `transformers` computes those of all layers at the start. Here each layer computes its own from the token ids, so
//! that nothing is held for the layers that follow.

use std::f64::consts::FRAC_1_SQRT_2;

use enginery_model::{Part, PerLayerInput, Result, Role};
use rayon::prelude::*;

use crate::activation::{activate, slope};
use crate::gradient::OnGradients;
use crate::matrix::Matrix;
use crate::op_input::OpInput;

/// The two sources of a layer's embedding.
struct Sources {
    /// The layer's columns of the table, scaled.
    looked_up: Matrix,
    /// The projection of the first layer's input, before its scale and its norm.
    projected: Matrix,
}

pub fn forward(op: &PerLayerInput, input: OpInput) -> Result<Matrix> {
    let embedding = Sources::new(op, input, &input.reference.embed(input.windows)?)?.combine(input)?;
    let gate = input.linear(input.x, Part::PerLayerGate)?;
    input.linear(&gated(op, embedding, &gate), Part::PerLayerOutput)
}

/// The gradient of the input, from that of what [`forward`] gives. For the table, `on_gradients` gets the values that
/// were looked up and their gradient. What the projection passes back to the token embedding is left out.
pub fn backward(
    op: &PerLayerInput,
    input: OpInput,
    gradient: &Matrix,
    on_gradients: OnGradients,
) -> Result<Matrix> {
    let reference = input.reference;
    let first_input = reference.embed(input.windows)?;
    let sources = Sources::new(op, input, &first_input)?;
    let embedding = sources.combine(input)?;
    let gate = input.linear(input.x, Part::PerLayerGate)?;
    let product_gradient = reference.linear_backward(
        &[(input.role(Part::PerLayerOutput), gradient)],
        &gated(op, embedding.clone(), &gate),
        on_gradients,
    )?;

    let source_gradient = gated(op, product_gradient.clone(), &gate).scaled(FRAC_1_SQRT_2);
    on_gradients(&[(Role::PerLayerEmbedding, &source_gradient)], &sources.looked_up)?;
    let scale = projection_scale(input);
    let norm_input = sources.projected.scaled(scale);
    let projection_gradient =
        reference.norm_backward(&norm_input, Role::PerLayerNorm, source_gradient)?.scaled(scale);
    on_gradients(&[(input.role(Part::EmbeddingProjection), &projection_gradient)], &first_input)?;

    let gate_gradient = product_gradient
        .zip_with(&embedding, |gradient, embedding| gradient * embedding)
        .zip_with(&gate, |gradient, gate| gradient * slope(op.activation, gate));
    reference.linear_backward(&[(input.role(Part::PerLayerGate), &gate_gradient)], input.x, on_gradients)
}

impl Sources {
    fn new(op: &PerLayerInput, input: OpInput, first_input: &Matrix) -> Result<Self> {
        let projected = input.linear(first_input, Part::EmbeddingProjection)?;
        Ok(Self { looked_up: look_up(op, input)?, projected })
    }

    fn combine(&self, input: OpInput) -> Result<Matrix> {
        let norm_input = self.projected.clone().scaled(projection_scale(input));
        let normalized = input.reference.norm(norm_input, Role::PerLayerNorm)?;
        Ok(normalized.plus(&self.looked_up).scaled(FRAC_1_SQRT_2))
    }
}

/// The table is larger than all layers together, so each thread holds only one of its rows.
fn look_up(op: &PerLayerInput, input: OpInput) -> Result<Matrix> {
    let weights = input.reference.weights;
    let table_columns = input.model().shape(Role::PerLayerEmbedding).columns;
    let ids = input.windows.concat();
    let mut values = Matrix::zeros(ids.len(), op.width);
    let copy_columns = |table_row: &mut Vec<f32>, (row, id): (&mut [f32], u32)| -> Result<()> {
        weights.read(Role::PerLayerEmbedding, id as usize, table_row)?;
        row.copy_from_slice(&table_row[input.layer * op.width..][..op.width]);
        Ok(())
    };
    let rows = values.values.par_chunks_mut(op.width).zip(ids);
    rows.try_for_each_init(|| vec![0.0; table_columns], copy_columns)?;
    Ok(values.scaled((op.width as f64).sqrt()))
}

fn projection_scale(input: OpInput) -> f64 {
    (input.model().hidden as f64).powf(-0.5)
}

fn gated(op: &PerLayerInput, values: Matrix, gate: &Matrix) -> Matrix {
    values.zip_with(gate, |value, gate| value * activate(op.activation, gate))
}
