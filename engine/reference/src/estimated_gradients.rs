//! A coarse stand-in for the backward pass of an op that has none.
//!
//! It assumes that an error of some share of a matrix's output changes the op's output by the same share, in a random
//! direction. That gives each matrix a gradient of about the right size for each token.

use std::sync::Mutex;

use enginery_model::{Op, Result, Role, Weights};

use crate::gradient::OnGradients;
use crate::matmul::matmul_by_role;
use crate::matrix::Matrix;
use crate::op;
use crate::op_input::OpInput;
use crate::probe::{Probe, Routed};

/// The matrices that read one input.
struct Readers {
    owner: Role,
    input: Matrix,
    /// For each row of the input, its token, and its weight in the op's output.
    routes: Vec<(usize, f32)>,
    /// For each matrix, the squared length of each row of its output.
    output_squares: Vec<(Role, Vec<f32>)>,
}

struct Recorder<'a> {
    weights: &'a dyn Weights,
    readers: Mutex<Vec<Readers>>,
}

impl Probe for Recorder<'_> {
    fn product(&self, role: Role, x: &Matrix, routed: Routed) -> Result<Matrix> {
        let output = matmul_by_role(self.weights, role, x)?;
        if !role.is_quantizable() {
            return Ok(output);
        }
        let owner = self.weights.description().input_owner(role);
        let mut all = self.readers.lock().unwrap();
        let index = all.iter().position(|readers| readers.owner == owner).unwrap_or(all.len());
        if index == all.len() {
            let routes = match routed {
                Some(routed) => routed.iter().map(|route| (route.token, route.weight)).collect(),
                None => (0..x.rows()).map(|token| (token, 1.0)).collect(),
            };
            all.push(Readers { owner, input: x.clone(), routes, output_squares: Vec::new() });
        }
        all[index].output_squares.push((role, row_squares(&output)));
        Ok(output)
    }
}

/// Calls `on_gradients` for each of the op's matrices. `gradient` is that of the op's output.
pub fn report(
    op: &Op,
    input: OpInput,
    shared: &[Matrix],
    gradient: &Matrix,
    on_gradients: OnGradients,
) -> Result<()> {
    let model = input.model();
    let recorder = Recorder { weights: input.reference.weights, readers: Mutex::default() };
    let reference = input.reference.with_probe(&recorder);
    let output = op::forward(op, OpInput { reference: &reference, ..input }, &mut shared.to_vec())?;

    // This is the expected square of the change in the loss, if each token's output were off by its own length.
    let token_costs: Vec<f32> = std::iter::zip(row_squares(gradient), row_squares(&output))
        .map(|(gradient, output)| gradient * output / model.hidden as f32)
        .collect();
    for readers in recorder.readers.into_inner().unwrap() {
        let mut gradients = Vec::new();
        for (role, output_squares) in &readers.output_squares {
            let (outputs, _) = model.shape(*role);
            gradients.push(Matrix::zeros(readers.input.rows(), outputs).map_rows(|row, values| {
                let (token, weight) = readers.routes[row];
                if output_squares[row].is_normal() {
                    values.fill(weight * (token_costs[token] / output_squares[row]).sqrt());
                }
            }));
        }
        let roles = readers.output_squares.iter().map(|(role, _)| *role);
        on_gradients(&roles.zip(&gradients).collect::<Vec<_>>(), &readers.input)?;
    }
    Ok(())
}

fn row_squares(matrix: &Matrix) -> Vec<f32> {
    matrix.values.chunks(matrix.columns).map(|row| row.iter().map(|value| value * value).sum()).collect()
}
