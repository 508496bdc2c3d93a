//! Self-attention, forward and backward.

use enginery_model::{Attention, Part, Result};

use super::output_gate::OutputGate;
use crate::gradient::OnGradients;
use crate::heads::Heads;
use crate::matrix::Matrix;
use crate::op_input::OpInput;
use crate::rope::Rotations;
use crate::shared_kv::{SharedKv, index_of_keys};

pub fn forward(op: &Attention, input: OpInput, shared: &mut Vec<Matrix>) -> Result<Matrix> {
    let (queries, gate) = OutputGate::split(op, input.linear(input.x, Part::Query)?);
    let heads = project(op, input, queries, shared)?;
    let attended = gate.apply(heads.attend());
    if index_of_keys(input.model(), input.layer).is_some() {
        shared.extend([heads.keys, heads.values]);
    }
    input.linear(&attended, Part::Output)
}

/// The gradient of the input, from that of what [`forward`] gives.
pub fn backward(
    op: &Attention,
    input: OpInput,
    shared: SharedKv,
    gradient: &Matrix,
    on_gradients: OnGradients,
) -> Result<Matrix> {
    let OpInput { reference, x, .. } = input;
    let (raw_queries, gate) = OutputGate::split(op, input.linear(x, Part::Query)?);
    let heads = project(op, input, raw_queries.clone(), shared.values)?;
    let gated = gate.apply(heads.attend());
    let gated_gradient =
        reference.linear_backward(&[(input.role(Part::Output), gradient)], &gated, on_gradients)?;
    let [queries, keys, values] = heads.attend_backward(&gate.apply(gated_gradient.clone()));

    let rows = &heads.rows;
    let rotations = rows.rotations(input.model().rope_of(op));
    let reversed: Vec<Rotations> = rotations.into_iter().map(Rotations::reversed).collect();
    let mut queries = scale_queries(op, rows.rotate(queries, op.head_size, &reversed), &rows.positions);
    if op.head_norms {
        queries = reference.norm_backward(&raw_queries, input.role(Part::QueryNorm), queries)?;
    }
    let mut outputs = vec![(Part::Query, gate.join_gradients(queries, gated, &gated_gradient))];
    if let Some(index) = index_of_source(op, input) {
        shared.add_gradients(index, [keys, values]);
    } else {
        let [keys, values] = shared.total_gradients([keys, values]);
        let keys = rows.rotate(keys, op.head_size, &reversed);
        outputs.extend(keys_and_values_backward(op, input, keys, values)?);
    }
    let outputs: Vec<_> = outputs.iter().map(|(part, gradient)| (input.role(*part), gradient)).collect();
    reference.linear_backward(&outputs, x, on_gradients)
}

/// The gradients of the projections' outputs, from those of what [`project_keys_and_values`] gives.
fn keys_and_values_backward(
    op: &Attention,
    input: OpInput,
    mut keys: Matrix,
    mut values: Matrix,
) -> Result<Vec<(Part, Matrix)>> {
    let OpInput { reference, x, .. } = input;
    if op.head_norms {
        keys = reference.norm_backward(&input.linear(x, Part::Key)?, input.role(Part::KeyNorm), keys)?;
    }
    if op.normalizes_values {
        let projected = input.linear(x, if op.keys_are_values { Part::Key } else { Part::Value })?;
        values = reference.norm_backward_by(&projected, &vec![1.0; op.head_size], values);
    }
    if op.keys_are_values {
        return Ok(vec![(Part::Key, keys.plus(&values))]);
    }
    Ok(vec![(Part::Key, keys), (Part::Value, values)])
}

/// Computes the queries, keys and values as the heads read them. `queries` come from their projection.
fn project<'a>(
    op: &Attention,
    input: OpInput<'a>,
    mut queries: Matrix,
    shared: &[Matrix],
) -> Result<Heads<'a>> {
    let model = input.model();
    let rows = input.token_rows();
    let rotations = rows.rotations(model.rope_of(op));

    if op.head_norms {
        queries = input.norm(queries, Part::QueryNorm)?;
    }
    let queries = rows.rotate(scale_queries(op, queries, &rows.positions), op.head_size, &rotations);

    let [keys, values] = match index_of_source(op, input) {
        Some(index) => [shared[index].clone(), shared[index + 1].clone()],
        None => {
            let [keys, values] = project_keys_and_values(op, input)?;
            let keys = rows.rotate(keys, op.head_size, &rotations);
            [
                input.reference.through_cache(input.layer, Part::Key, keys),
                input.reference.through_cache(input.layer, Part::Value, values),
            ]
        }
    };
    let sinks = if op.has_sinks { Some(input.read(Part::Sinks)?) } else { None };
    Ok(Heads { model, op: *op, rows, queries, keys, values, sinks })
}

fn project_keys_and_values(op: &Attention, input: OpInput) -> Result<[Matrix; 2]> {
    let mut keys = input.linear(input.x, Part::Key)?;
    let mut values = if op.keys_are_values { keys.clone() } else { input.linear(input.x, Part::Value)? };
    if op.head_norms {
        keys = input.norm(keys, Part::KeyNorm)?;
    }
    if op.normalizes_values {
        values = input.reference.norm_by(values, &vec![1.0; op.head_size]);
    }
    Ok([keys, values])
}

/// The factor of the scores is applied to the queries, which are fewer.
fn scale_queries(op: &Attention, queries: Matrix, positions: &[usize]) -> Matrix {
    let queries = queries.scaled(op.score_scale());
    let Some(temperature) = op.temperature else { return queries };
    queries.scale_rows(|row| {
        let periods = (positions[row] / temperature.period) as f64;
        (1.0 + temperature.strength * periods.ln_1p()) as f32
    })
}

/// Where the shared keys and values are that the layer reads, if it has none of its own.
fn index_of_source(op: &Attention, input: OpInput) -> Option<usize> {
    index_of_keys(input.model(), op.kv_source?)
}
