//! Mamba2, forward and backward.

use std::ops::Range;

use enginery_model::{Mamba2, Part, Result};
use rayon::prelude::*;

use crate::activation::{sigmoid, silu, silu_slope, softplus};
use crate::convolution::{causal_convolution, causal_convolution_backward};
use crate::gradient::OnGradients;
use crate::matrix::{Matrix, add_into};
use crate::op_input::OpInput;

pub fn forward(op: &Mamba2, input: OpInput) -> Result<Matrix> {
    let operands = Operands::compute(op, input)?;
    let gated = operands.run_heads().zip_with(&operands.gate, |output, gate| output * silu(gate));
    input.linear(&normalize_groups(op, input, gated)?, Part::StateOutput)
}

/// The gradient of the input, from that of what [`forward`] gives.
pub fn backward(op: &Mamba2, input: OpInput, gradient: &Matrix, on_gradients: OnGradients) -> Result<Matrix> {
    let reference = input.reference;
    let operands = Operands::compute(op, input)?;
    let outputs = operands.run_heads();
    let gated = outputs.clone().zip_with(&operands.gate, |output, gate| output * silu(gate));
    let normalized = normalize_groups(op, input, gated.clone())?;

    let normalized_gradient =
        reference.linear_backward(&[(input.role(Part::StateOutput), gradient)], &normalized, on_gradients)?;
    let unweighted_gradient = times_row(normalized_gradient, &input.read(Part::StateNorm)?);
    let gated_gradient = reference.norm_backward_by(&gated, &group_of_ones(op), unweighted_gradient);
    let gate_gradient = outputs
        .zip_with(&gated_gradient, |output, gradient| output * gradient)
        .zip_with(&operands.gate, |gradient, gate| gradient * silu_slope(gate));
    let output_gradient = gated_gradient.zip_with(&operands.gate, |gradient, gate| gradient * silu(gate));

    let HeadsGradient { channels, steps } = operands.run_heads_backward(&output_gradient);
    let convolved_gradient = channels.zip_with(&operands.convolved, |gradient, x| gradient * silu_slope(x));
    let channel_gradient = causal_convolution_backward(&convolved_gradient, &operands.kernel, &operands.runs);
    let step_gradient = steps.zip_with(&operands.raw_steps, |gradient, step| gradient * sigmoid(step));
    let projected_gradient = Matrix::side_by_side(&[gate_gradient, channel_gradient, step_gradient]);
    reference.linear_backward(&[(input.role(Part::StateInput), &projected_gradient)], input.x, on_gradients)
}

/// Each group of heads is normalized by itself, but every channel has a weight of its own.
fn normalize_groups(op: &Mamba2, input: OpInput, x: Matrix) -> Result<Matrix> {
    let normalized = input.reference.norm_by(x, &group_of_ones(op));
    Ok(times_row(normalized, &input.read(Part::StateNorm)?))
}

fn group_of_ones(op: &Mamba2) -> Vec<f32> {
    vec![1.0; op.inner_size() / op.groups]
}

fn times_row(x: Matrix, factors: &[f32]) -> Matrix {
    x.map_rows(|_, row| {
        for (value, factor) in row.iter_mut().zip(factors) {
            *value *= factor;
        }
    })
}

/// What the heads and the gate work on. Each matrix has a row for each token.
struct Operands {
    op: Mamba2,
    gate: Matrix,
    /// The convolution's result, before its activation.
    convolved: Matrix,
    /// Each head's step size, before its softplus.
    raw_steps: Matrix,
    kernel: Matrix,
    decay_logs: Vec<f32>,
    skips: Vec<f32>,
    runs: Vec<Range<usize>>,
}

/// The gradients of the activated channels and of the step sizes.
struct HeadsGradient {
    channels: Matrix,
    steps: Matrix,
}

impl Operands {
    fn compute(op: &Mamba2, input: OpInput) -> Result<Self> {
        let projected = input.linear(input.x, Part::StateInput)?;
        let channels = op.inner_size()..op.inner_size() + op.channels();
        let kernel = Matrix::read_all(input.reference.weights, input.role(Part::Convolution))?;
        let runs = input.reference.runs(input.windows);
        let convolved = causal_convolution(&projected.column_range(channels.clone()), &kernel, &runs);
        Ok(Self {
            op: *op,
            gate: projected.column_range(0..channels.start),
            convolved: input.reference.add_bias(convolved, input.role(Part::Convolution))?,
            raw_steps: projected
                .column_range(channels.end..projected.columns)
                .plus_row(&input.read(Part::StepBias)?),
            kernel,
            decay_logs: input.read(Part::DecayLog)?,
            skips: input.read(Part::StateSkip)?,
            runs,
        })
    }

    /// The convolution's channels that are a head's values, its `B` and its `C`.
    fn channels_of(&self, head: usize) -> [Range<usize>; 3] {
        let Mamba2 { heads, head_size, state_size, groups, .. } = self.op;
        let values = head * head_size;
        let writes = self.op.inner_size() + head / (heads / groups) * state_size;
        let reads = writes + groups * state_size;
        [values..values + head_size, writes..writes + state_size, reads..reads + state_size]
    }

    fn head(&self, head: usize) -> Head {
        let activated = |channels| self.convolved.column_range(channels).map_values(silu);
        let [values, writes, reads] = self.channels_of(head).map(activated);
        let steps: Vec<f32> =
            self.raw_steps.values.chunks(self.op.heads).map(|steps| softplus(steps[head])).collect();
        let rate = self.decay_logs[head].exp();
        let mut decays: Vec<f32> = steps.iter().map(|step| (-rate * step).exp()).collect();
        for run in &self.runs {
            decays[run.start] = 0.0;
        }
        Head { values, writes, reads, steps, decays, rate, skip: self.skips[head] }
    }

    fn run_heads(&self) -> Matrix {
        let outputs: Vec<Matrix> =
            (0..self.op.heads).into_par_iter().map(|head| self.head(head).forward()).collect();
        Matrix::side_by_side(&outputs)
    }

    fn run_heads_backward(&self, gradient: &Matrix) -> HeadsGradient {
        let backward = |head: usize| {
            let [values, ..] = self.channels_of(head);
            self.head(head).backward(&gradient.column_range(values))
        };
        let heads: Vec<HeadGradient> = (0..self.op.heads).into_par_iter().map(backward).collect();
        let channels = Matrix::zeros(gradient.rows(), self.op.channels()).map_rows(|token, row| {
            for (index, head) in heads.iter().enumerate() {
                for (range, part) in self.channels_of(index).into_iter().zip(&head.channels) {
                    add_into(&mut row[range], part.row(token));
                }
            }
        });
        let steps = Matrix::zeros(gradient.rows(), self.op.heads).map_rows(|token, row| {
            for (value, head) in row.iter_mut().zip(&heads) {
                *value = head.steps[token];
            }
        });
        HeadsGradient { channels, steps }
    }
}

/// One head's operands for all tokens.
struct Head {
    values: Matrix,
    /// This is `B`.
    writes: Matrix,
    /// This is `C`.
    reads: Matrix,
    steps: Vec<f32>,
    /// The share of the state that is left when each token comes. It is zero where a text starts.
    decays: Vec<f32>,
    rate: f32,
    skip: f32,
}

struct HeadGradient {
    /// Those of the values, of `B` and of `C`.
    channels: [Matrix; 3],
    steps: Vec<f32>,
}

#[derive(Clone, Copy)]
enum Direction {
    Forward,
    Backward,
}

impl Head {
    /// What each token adds to the state.
    fn updates(&self) -> Matrix {
        self.values.clone().scale_rows(|token| self.steps[token])
    }

    fn forward(&self) -> Matrix {
        let recalled = self.scan(Direction::Forward, &self.reads, &self.writes, &self.updates());
        recalled.zip_with(&self.values, |recalled, value| recalled + self.skip * value)
    }

    /// The scan is linear in each of its three matrices, so the gradient of each is a scan too.
    fn backward(&self, gradient: &Matrix) -> HeadGradient {
        let updates = self.updates();
        let update_gradient = self.scan(Direction::Backward, &self.writes, &self.reads, gradient);
        let write_gradient = self.scan(Direction::Backward, &updates, gradient, &self.reads);
        let read_gradient = self.scan(Direction::Forward, gradient, &updates, &self.writes);

        // A token's decay acts on all that is read from it on, less what is written from it on.
        let mut steps = vec![0.0; self.steps.len()];
        let mut log_decay_gradient = 0.0;
        for (token, step_gradient) in steps.iter_mut().enumerate().rev() {
            let dot = |a: &Matrix, b: &Matrix| -> f64 {
                a.row(token).iter().zip(b.row(token)).map(|(a, b)| f64::from(a * b)).sum()
            };
            log_decay_gradient += dot(&read_gradient, &self.reads) - dot(&write_gradient, &self.writes);
            *step_gradient =
                (dot(&update_gradient, &self.values) - f64::from(self.rate) * log_decay_gradient) as f32;
        }
        let value_gradient = update_gradient
            .scale_rows(|token| self.steps[token])
            .zip_with(gradient, |through_state, gradient| through_state + self.skip * gradient);
        HeadGradient { channels: [value_gradient, write_gradient, read_gradient], steps }
    }

    /// Gives each token the sum of its own `values` and those of all tokens that come before it in this direction. Each
    /// is weighed by the product of the query with its key, and by the decays in between.
    fn scan(&self, direction: Direction, queries: &Matrix, keys: &Matrix, values: &Matrix) -> Matrix {
        let tokens = values.rows();
        let mut state = vec![0.0; keys.columns * values.columns];
        let mut outputs = Matrix::zeros(tokens, values.columns);
        for index in 0..tokens {
            let (token, decay) = match direction {
                Direction::Forward => (index, self.decays[index]),
                Direction::Backward => {
                    (tokens - 1 - index, self.decays.get(tokens - index).copied().unwrap_or(0.0))
                }
            };
            let output = outputs.row_mut(token);
            for ((cells, query), key) in
                state.chunks_mut(values.columns).zip(queries.row(token)).zip(keys.row(token))
            {
                for ((cell, value), sum) in cells.iter_mut().zip(values.row(token)).zip(output.iter_mut()) {
                    *cell = decay * *cell + key * value;
                    *sum += query * *cell;
                }
            }
        }
        outputs
    }
}
