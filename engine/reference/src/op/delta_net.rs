//! The gated DeltaNet, forward and backward: all that lies before and after its recurrence.

use std::ops::Range;

use enginery_model::{DeltaNet, Part, Result};

use super::delta_rule::{DeltaRule, Signals};
use crate::activation::{sigmoid, silu, silu_slope, softplus};
use crate::convolution::{causal_convolution, causal_convolution_backward};
use crate::gradient::OnGradients;
use crate::matrix::{Matrix, dot};
use crate::op_input::OpInput;

pub fn forward(op: &DeltaNet, input: OpInput) -> Result<Matrix> {
    let runs = input.reference.runs(input.windows);
    let projections = Projections::new(op, input, &runs)?;
    let rule = DeltaRule { op, runs: &runs, signals: projections.signals(op) };
    let normalized = input.norm(rule.outputs(), Part::StateNorm)?;
    input.linear(&apply_gate(normalized, &projections.gate), Part::StateOutput)
}

/// The gradient of the input, from that of what [`forward`] gives.
pub fn backward(
    op: &DeltaNet,
    input: OpInput,
    gradient: &Matrix,
    on_gradients: OnGradients,
) -> Result<Matrix> {
    let OpInput { reference, x, .. } = input;
    let runs = reference.runs(input.windows);
    let projections = Projections::new(op, input, &runs)?;
    let rule = DeltaRule { op, runs: &runs, signals: projections.signals(op) };
    let outputs = rule.outputs();
    let normalized = input.norm(outputs.clone(), Part::StateNorm)?;
    let gated = apply_gate(normalized.clone(), &projections.gate);

    let gated_gradient =
        reference.linear_backward(&[(input.role(Part::StateOutput), gradient)], &gated, on_gradients)?;
    let gate = normalized
        .zip_with(&gated_gradient, |value, gradient| value * gradient)
        .zip_with(&projections.gate, |gradient, gate| gradient * silu_slope(gate));
    let normalized_gradient = apply_gate(gated_gradient, &projections.gate);
    let output_gradient =
        reference.norm_backward(&outputs, input.role(Part::StateNorm), normalized_gradient)?;
    let Signals { queries, keys, values, strengths, log_decays } =
        projections.signals_backward(op, rule.backward(&output_gradient), &runs);

    let wide_outputs = [
        (input.role(Part::DeltaQuery), &queries),
        (input.role(Part::DeltaKey), &keys),
        (input.role(Part::DeltaValue), &values),
        (input.role(Part::AttentionGate), &gate),
    ];
    // These two are never quantized, so they are reported apart from the others.
    let narrow_outputs =
        [(input.role(Part::WriteStrength), &strengths), (input.role(Part::Step), &log_decays)];
    let x_gradient = reference.linear_backward(&wide_outputs, x, on_gradients)?;
    Ok(x_gradient.plus(&reference.linear_backward(&narrow_outputs, x, on_gradients)?))
}

fn apply_gate(values: Matrix, gate: &Matrix) -> Matrix {
    values.zip_with(gate, |value, gate| value * silu(gate))
}

/// What the input's projections give, before any activation function.
struct Projections {
    queries: Convolved,
    keys: Convolved,
    values: Convolved,
    gate: Matrix,
    strengths: Matrix,
    /// These have their bias.
    steps: Matrix,
    /// For each head, the logarithm of the decay over a step of length one.
    log_decay_rates: Vec<f32>,
}

impl Projections {
    fn new(op: &DeltaNet, input: OpInput, runs: &[Range<usize>]) -> Result<Self> {
        let convolved = |part: Part, first_channel: usize| -> Result<Convolved> {
            let projected = input.linear(input.x, part)?;
            let channels = first_channel..first_channel + projected.columns;
            let kernel = Matrix::read(input.reference.weights, input.role(Part::Convolution), channels)?;
            Ok(Convolved { sums: causal_convolution(&projected, &kernel, runs), kernel })
        };
        Ok(Self {
            queries: convolved(Part::DeltaQuery, 0)?,
            keys: convolved(Part::DeltaKey, op.key_width())?,
            values: convolved(Part::DeltaValue, 2 * op.key_width())?,
            gate: input.linear(input.x, Part::AttentionGate)?,
            strengths: input.linear(input.x, Part::WriteStrength)?,
            steps: input.linear(input.x, Part::Step)?.plus_row(&input.read(Part::StepBias)?),
            log_decay_rates: input.read(Part::DecayLog)?.iter().map(|log| -log.exp()).collect(),
        })
    }

    fn signals(&self, op: &DeltaNet) -> Signals {
        Signals {
            queries: normalize_heads(self.queries.activated(), op.head_size).scaled(query_scale(op)),
            keys: normalize_heads(self.keys.activated(), op.head_size),
            values: self.values.activated(),
            strengths: self.strengths.clone().map_values(sigmoid),
            log_decays: self.times_rates(self.steps.clone().map_values(softplus)),
        }
    }

    /// The gradients of the projections that the signals come from, from those of the signals.
    fn signals_backward(&self, op: &DeltaNet, gradients: Signals, runs: &[Range<usize>]) -> Signals {
        let through_length = |source: &Convolved, gradient: Matrix| {
            source.backward(normalize_heads_backward(&source.activated(), op.head_size, gradient), runs)
        };
        let through_sigmoid = |gradient: f32, x: f32| gradient * sigmoid(x) * sigmoid(-x);
        let through_softplus = |gradient: f32, x: f32| gradient * sigmoid(x);
        Signals {
            queries: through_length(&self.queries, gradients.queries.scaled(query_scale(op))),
            keys: through_length(&self.keys, gradients.keys),
            values: self.values.backward(gradients.values, runs),
            strengths: gradients.strengths.zip_with(&self.strengths, through_sigmoid),
            log_decays: self.times_rates(gradients.log_decays).zip_with(&self.steps, through_softplus),
        }
    }

    fn times_rates(&self, by_head: Matrix) -> Matrix {
        by_head.map_rows(|_, row| {
            for (value, rate) in row.iter_mut().zip(&self.log_decay_rates) {
                *value *= rate;
            }
        })
    }
}

/// A projection after the convolution, with the part of the kernel that belongs to it.
struct Convolved {
    sums: Matrix,
    kernel: Matrix,
}

impl Convolved {
    fn activated(&self) -> Matrix {
        self.sums.clone().map_values(silu)
    }

    /// The gradient of the projection, from that of [`Self::activated`].
    fn backward(&self, gradient: Matrix, runs: &[Range<usize>]) -> Matrix {
        let sums_gradient = gradient.zip_with(&self.sums, |gradient, sum| gradient * silu_slope(sum));
        causal_convolution_backward(&sums_gradient, &self.kernel, runs)
    }
}

fn query_scale(op: &DeltaNet) -> f64 {
    (op.head_size as f64).powf(-0.5)
}

fn squared_length(head: &[f32]) -> f32 {
    dot(head, head) + DeltaNet::LENGTH_EPSILON as f32
}

/// Gives each head a length of one.
fn normalize_heads(x: Matrix, head_size: usize) -> Matrix {
    x.map_rows(|_, row| {
        for head in row.chunks_mut(head_size) {
            let length = squared_length(head).sqrt();
            for value in head {
                *value /= length;
            }
        }
    })
}

fn normalize_heads_backward(x: &Matrix, head_size: usize, gradient: Matrix) -> Matrix {
    gradient.map_rows(|token, row| {
        for (gradient, head) in row.chunks_mut(head_size).zip(x.row(token).chunks(head_size)) {
            let square = squared_length(head);
            // The result ignores the head's length, so the gradient loses its part along the head.
            let along_head = dot(gradient, head) / square;
            for (value, x) in gradient.iter_mut().zip(head) {
                *value = (*value - along_head * x) / square.sqrt();
            }
        }
    })
}
