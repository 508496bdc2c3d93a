//! Turns a matrix's gradients into its loss in each type, by really quantizing a few of its rows.

use std::collections::HashMap;

use enginery_model::{Fold, Problem, Result, Role, Shape};
use enginery_reference::{ActivationScale, Matrix, NumberType, Reference, Rounding, dot, matmul_transposed};

use super::calibration::{Calibration, Method};
use super::inputs::{Hessian, InputStats, divide_columns, multiply_columns, token_weights};
use super::losses::QuantizationLosses;
use crate::Format;
use crate::quantize::{ErrorMetric, ScaleChoice, quantize};

const SAMPLED_ROWS: usize = 32;
const ROWS_READ_AT_ONCE: usize = 4096;

/// The squares of a gradient, summed along each of its axes.
#[derive(Default)]
pub struct GradientSquares {
    per_output: Vec<f32>,
    per_token: Vec<f32>,
}

impl GradientSquares {
    pub fn new(gradient: &Matrix) -> Self {
        let mut squares = Self::default();
        squares.add(gradient);
        squares
    }

    /// Adds the gradient of more tokens.
    pub fn add(&mut self, gradient: &Matrix) {
        self.per_output.resize(gradient.columns, 0.0);
        for row in gradient.values.chunks(gradient.columns) {
            for (sum, value) in self.per_output.iter_mut().zip(row) {
                *sum += value * value;
            }
            self.per_token.push(dot(row, row));
        }
    }

    /// The summed loss of `errors`, which has a row for each token and a column for each sampled row of the matrix.
    fn loss(&self, errors: &Matrix, sample_weights: &[f32]) -> f64 {
        let total = self.per_output.iter().sum::<f32>().max(f32::MIN_POSITIVE);
        let shares: Vec<f32> = sample_weights.iter().map(|weight| weight / total).collect();
        let token_loss = |(errors, square): (&[f32], &f32)| {
            let mean_square: f32 =
                errors.iter().zip(&shares).map(|(error, share)| share * error * error).sum();
            f64::from(square * mean_square)
        };
        errors.values.chunks(errors.columns).zip(&self.per_token).map(token_loss).sum()
    }
}

struct RowSample {
    rows: Matrix,
    /// For each row, the summed importance of the matrix's rows that it stands for.
    weights: Vec<f32>,
}

pub struct SensitivityMeter<'a> {
    pub calibration: &'a Calibration<'a>,
    pub formats: &'a [Format],
    pub tokens: usize,
    pub losses: QuantizationLosses,
}

impl SensitivityMeter<'_> {
    /// Records the losses of the matrices that read the input `x`, with the scales that `fold` would get.
    pub fn measure(
        &mut self,
        readers: &[(Role, GradientSquares)],
        x: &Matrix,
        fold: Option<&Fold>,
    ) -> Result<()> {
        // A matrix that is never quantized, such as a router, has no loss to measure.
        if !readers[0].0.is_quantizable() {
            return Ok(());
        }
        let mut stats = InputStats::for_method(self.calibration.method, x, &token_weights(x, None));
        let mut scales = None;
        if let Some(fold) = fold {
            // The types are still unknown, so the scales are chosen for four bits.
            let form = Format::Iq4Nl.fallback_for_row(x.columns).into();
            let forms = readers.iter().map(|(role, _)| (*role, form)).collect();
            scales = self.calibration.channel_scales(fold, &stats, &forms)?;
        }
        let scales = scales.unwrap_or_else(|| vec![1.0; x.columns]);
        let mut x = x.clone();
        divide_columns(&mut x, &scales);
        stats.divide_columns(&scales);

        let metric = self.metric(&x, &stats);
        let mut input_errors = HashMap::new();
        for (role, squares) in readers {
            let mut sample = self.sample_rows(*role, &squares.per_output)?;
            multiply_columns(&mut sample.rows.values, &scales);
            for format in self.formats_fitting(x.columns) {
                let quantized = self.quantized(*role, &sample.rows, format, &metric)?;
                let weight_errors = quantized.clone().minus(&sample.rows);
                if *role == Role::Embedding {
                    // The embedding is measured here as the tied head. Error feedback lowers the error of the outputs
                    // but raises that of the weights themselves, and token lookups will see the latter.
                    self.losses
                        .set_embedding_error(format, relative_squared_error(&weight_errors, &sample.rows));
                }
                let mut output_errors = matmul_transposed(&x, &weight_errors);
                // ggml's kernels also round the input of a quantized matrix.
                let block_size = format.block_weights();
                if block_size > 1 {
                    let rounding =
                        Rounding { numbers: NumberType::Int8, scale: ActivationScale::Block(block_size) };
                    let input_error =
                        input_errors.entry(block_size).or_insert_with(|| rounding.apply(x.clone()).minus(&x));
                    output_errors = output_errors.plus(&matmul_transposed(input_error, &quantized));
                }
                self.record(*role, format, squares.loss(&output_errors, &sample.weights))?;
            }
        }
        Ok(())
    }

    /// Adds what the embedding's errors cost where its rows are looked up. `gradient` is that of the first layer's input.
    pub fn measure_lookups(&mut self, windows: &[&[u32]], gradient: &Matrix) -> Result<()> {
        let weights = self.calibration.weights;
        let model = weights.description();
        let cost = lookup_cost(&Reference::new(weights).embed(windows)?, gradient);
        let rows = self.sample_rows(Role::Embedding, &vec![1.0; model.vocabulary])?.rows;
        let errors_as_head = self.losses.take_embedding_errors();
        for format in self.formats_fitting(model.hidden) {
            let quantized =
                self.quantized(Role::Embedding, &rows, format, &ErrorMetric::uniform(model.hidden))?;
            let uncalibrated_error = relative_squared_error(&quantized.minus(&rows), &rows);
            let error = errors_as_head.get(&format).copied().unwrap_or(uncalibrated_error);
            self.record(Role::Embedding, format, cost * error)?;
        }
        Ok(())
    }

    /// Adds what the per-layer embedding's errors cost in one layer, which has `looked_up` these values. The errors are
    /// taken from the rows of a few of the text's tokens, as the table is too large to read for each layer.
    pub fn measure_per_layer_lookups(
        &mut self,
        windows: &[&[u32]],
        looked_up: &Matrix,
        gradient: &Matrix,
    ) -> Result<()> {
        const ROLE: Role = Role::PerLayerEmbedding;
        let weights = self.calibration.weights;
        let columns = weights.description().shape(ROLE).columns;
        let ids = windows.concat();
        let mut rows = Matrix::zeros(SAMPLED_ROWS, columns);
        for (index, row) in rows.values.chunks_mut(columns).enumerate() {
            weights.read(ROLE, ids[index * ids.len() / SAMPLED_ROWS] as usize, row)?;
        }
        let cost = lookup_cost(looked_up, gradient);
        for format in self.formats_fitting(columns) {
            let quantized = self.quantized(ROLE, &rows, format, &ErrorMetric::uniform(columns))?;
            self.record(ROLE, format, cost * relative_squared_error(&quantized.minus(&rows), &rows))?;
        }
        Ok(())
    }

    fn formats_fitting(&self, columns: usize) -> Vec<Format> {
        self.formats.iter().copied().filter(|format| columns.is_multiple_of(format.block_weights())).collect()
    }

    fn metric(&self, x: &Matrix, stats: &InputStats) -> ErrorMetric {
        match self.calibration.method {
            Method::Gptq => {
                // Every other run of 64 tokens is held out, so that the gain of error feedback is not overrated.
                let fitted_tokens = (0..x.rows()).filter(|token| token / 64 % 2 == 0);
                let fitted = Matrix::from_rows(x.columns, fitted_tokens.map(|token| x.row(token)));
                Hessian::new(&fitted, &token_weights(&fitted, None)).metric
            }
            Method::Awq => ErrorMetric::diagonal(stats.column_costs()),
            Method::Rtn | Method::Smoothquant => ErrorMetric::uniform(x.columns),
        }
    }

    fn quantized(&self, role: Role, rows: &Matrix, format: Format, metric: &ErrorMetric) -> Result<Matrix> {
        let mut quantized = rows.clone();
        quantize(format.into(), metric, ScaleChoice::Search, &mut quantized)
            .map_err(|weight| weight.into_problem(&self.calibration.weights.name(role), format))?;
        Ok(quantized)
    }

    /// Draws rows in proportion to their squared length times their `importance`.
    fn sample_rows(&self, role: Role, importance: &[f32]) -> Result<RowSample> {
        let weights = self.calibration.weights;
        let Shape { rows: row_count, columns } = weights.description().shape(role);
        let mut squared_norms = Vec::new();
        for first in (0..row_count).step_by(ROWS_READ_AT_ONCE) {
            let rows = Matrix::read(weights, role, first..row_count.min(first + ROWS_READ_AT_ONCE))?;
            squared_norms.extend(rows.values.chunks(columns).map(|row| dot(row, row)));
        }
        let mut total = 0.0;
        let mut cumulative = Vec::new();
        for (squared_norm, importance) in squared_norms.iter().zip(importance) {
            total += f64::from(squared_norm * importance);
            cumulative.push(total);
        }
        let step = total / SAMPLED_ROWS as f64;
        let mut sample = RowSample { rows: Matrix::zeros(SAMPLED_ROWS, columns), weights: Vec::new() };
        for (index, out) in sample.rows.values.chunks_mut(columns).enumerate() {
            let row = cumulative.partition_point(|end| *end < (index as f64 + 0.5) * step).min(row_count - 1);
            weights.read(role, row, out)?;
            sample.weights.push(step as f32 / squared_norms[row].max(f32::MIN_POSITIVE));
        }
        Ok(sample)
    }

    /// Records a loss as a mean KL divergence. `summed_loss` is the Fisher matrix's quadratic form, summed over all
    /// tokens, and the KL divergence is half of that form.
    fn record(&mut self, role: Role, format: Format, summed_loss: f64) -> Result<()> {
        if !summed_loss.is_finite() {
            let place = self.calibration.weights.place(role);
            let message = format!("the sensitivity analysis of {place} gives NaN or infinity");
            return Err(
                Problem::new(message, "check the checkpoint, or name a type in place of `auto`").into()
            );
        }
        self.losses.add(role, format, summed_loss / (2.0 * self.tokens as f64));
        Ok(())
    }
}

/// The summed loss if each row that was `looked_up` were off by its own length, in a random direction.
fn lookup_cost(looked_up: &Matrix, gradient: &Matrix) -> f64 {
    let squared_norm = |matrix: &Matrix, token| dot(matrix.row(token), matrix.row(token));
    let token_cost = |token| f64::from(squared_norm(gradient, token) * squared_norm(looked_up, token));
    (0..gradient.rows()).map(token_cost).sum::<f64>() / gradient.columns as f64
}

fn relative_squared_error(errors: &Matrix, original: &Matrix) -> f64 {
    f64::from(
        dot(&errors.values, &errors.values) / dot(&original.values, &original.values).max(f32::MIN_POSITIVE),
    )
}
