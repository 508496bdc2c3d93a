//! Chooses the channel scales that each method folds into the model.

use std::collections::HashMap;

use enginery_model::{Fold, Result, Role, Shape};
use enginery_reference::{Matrix, dot, matmul_transposed};

use super::calibration::{Calibration, Method};
use super::inputs::{InputStats, divide_columns, median, multiply_columns};
use crate::quantize::{ErrorMetric, QuantTarget, ScaleChoice, quantize};

/// `awq` and `gptq` scale no column up or down by more than this.
const MAX_SCALE: f32 = 8.0;
const MAX_SMOOTHQUANT_SCALE: f32 = 256.0;
/// The exponent with which `gptq` balances a column's cost against its weights. Without error feedback 0.25 would be
/// right, but the feedback already does a part of the scaling's work.
const GPTQ_EXPONENT: f32 = 0.15;
const AWQ_EXPONENTS: [f32; 9] = [0.0, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.8, 1.0];
/// The number of rows on which `awq` tries its exponents.
const AWQ_TRIAL_ROWS: usize = 96;

impl Calibration<'_> {
    /// The factor for each column of the fold's readers, or `None` if they are not rescaled.
    pub(super) fn channel_scales(
        &self,
        fold: &Fold,
        input: &InputStats,
        forms: &HashMap<Role, QuantTarget>,
    ) -> Result<Option<Vec<f32>>> {
        let is_quantized = |role: &Role| forms.get(role).is_some_and(|form| form.is_quantized());
        let readers: Vec<Role> = fold.readers.iter().copied().filter(is_quantized).collect();
        if self.method == Method::Rtn || readers.is_empty() {
            return Ok(None);
        }
        let weights = self.column_stats(&readers)?;
        let mut scales = if self.method == Method::Smoothquant {
            let input_peaks = self.pool_shared_columns(fold, &input.peaks, f32::max);
            let weight_peaks = self.pool_shared_columns(fold, &weights.peaks, f32::max);
            balance(&input_peaks, self.alpha, &weight_peaks, 1.0 - self.alpha, MAX_SMOOTHQUANT_SCALE)
        } else {
            let costs = self.pool_shared_columns(fold, &input.column_costs(), |a, b| a + b);
            let squares = self.pool_shared_columns(fold, &weights.mean_squares, |a, b| a + b);
            if self.method == Method::Gptq {
                balance(&costs, GPTQ_EXPONENT, &squares, GPTQ_EXPONENT, MAX_SCALE)
            } else {
                let candidates = AWQ_EXPONENTS.map(|exponent| {
                    balance(&costs, exponent / 2.0, &squares, exponent.min(0.5) / 2.0, MAX_SCALE)
                });
                self.best_awq_scales(&candidates, &readers, input, forms)?
            }
        };
        if fold.source.is_vector() {
            // The gate recovers each scale by dividing the engine's norm weight by the checkpoint's. That is impossible
            // for a weight of zero, so its column is not scaled.
            for (scale, weight) in scales.iter_mut().zip(self.weights.read_all(fold.source)?) {
                if weight.abs() < 1e-20 {
                    *scale = 1.0;
                }
            }
        }
        Ok(Some(scales))
    }

    /// Columns that read the same feature of the source must get the same scale, so each gets their combined value.
    fn pool_shared_columns(&self, fold: &Fold, values: &[f32], combine: fn(f32, f32) -> f32) -> Vec<f32> {
        let feature = |column| fold.source_feature(column);
        let mut pooled = vec![0.0; values.len()];
        for (column, value) in values.iter().enumerate() {
            pooled[feature(column)] = combine(pooled[feature(column)], *value);
        }
        (0..values.len()).map(|column| pooled[feature(column)]).collect()
    }

    /// Returns statistics of the readers' columns. For the mean squares each row is normalized to length one, since
    /// quantization gives each row scales of its own.
    fn column_stats(&self, readers: &[Role]) -> Result<InputStats> {
        let columns = self.weights.description().shape(readers[0]).columns;
        let mut stats = InputStats::empty(columns);
        for role in readers {
            let matrix = Matrix::read_all(self.weights, *role)?;
            let row_weights: Vec<f32> =
                matrix.values.chunks(columns).map(|row| 1.0 / dot(row, row).max(1e-30)).collect();
            stats.merge(&InputStats::new(&matrix, &row_weights));
        }
        Ok(stats)
    }

    /// AWQ's search: quantizes some rows under each candidate, and picks the one that changes their outputs least.
    fn best_awq_scales(
        &self,
        candidates: &[Vec<f32>],
        readers: &[Role],
        input: &InputStats,
        forms: &HashMap<Role, QuantTarget>,
    ) -> Result<Vec<f32>> {
        let mut losses = vec![0.0; candidates.len()];
        // If the readers are many experts, about five matrices are enough for the trial. Gates and up projections
        // alternate in the list, so an odd step takes some of both.
        let trial_roles: Vec<Role> = readers.iter().copied().step_by((readers.len() / 5) | 1).collect();
        for &role in &trial_roles {
            let Shape { rows: row_count, columns } = self.weights.description().shape(role);
            let mut rows = Matrix::zeros((AWQ_TRIAL_ROWS / trial_roles.len()).min(row_count), columns);
            let step = row_count / rows.rows();
            for (index, row) in rows.values.chunks_mut(columns).enumerate() {
                self.weights.read(role, index * step, row)?;
            }
            for (scales, loss) in candidates.iter().zip(&mut losses) {
                *loss += output_error(&rows, scales, input, forms[&role]);
            }
        }
        let best = candidates.iter().zip(losses).min_by(|(_, a), (_, b)| a.total_cmp(b));
        let (scales, _) = best.expect("there are candidates");
        Ok(scales.clone())
    }
}

/// The squared error of the outputs on the input's sample, if `rows` are quantized with these scales.
fn output_error(rows: &Matrix, scales: &[f32], input: &InputStats, form: QuantTarget) -> f32 {
    let mut quantized = rows.clone();
    multiply_columns(&mut quantized.values, scales);
    let costs = input.column_costs().iter().zip(scales).map(|(cost, scale)| cost / (scale * scale)).collect();
    if quantize(form, &ErrorMetric::diagonal(costs), ScaleChoice::Search, &mut quantized).is_err() {
        return f32::INFINITY;
    }
    divide_columns(&mut quantized, scales);
    let errors = matmul_transposed(&quantized.minus(rows), &input.sample).values;
    dot(&errors, &errors)
}

/// Computes `inputs^input_exponent / weights^weight_exponent`, with a median of one and within a factor `limit` of one.
fn balance(
    inputs: &[f32],
    input_exponent: f32,
    weights: &[f32],
    weight_exponent: f32,
    limit: f32,
) -> Vec<f32> {
    let ratio = |(input, weight): (&f32, &f32)| input.powf(input_exponent) / weight.powf(weight_exponent);
    let ratios: Vec<f32> = inputs.iter().zip(weights).map(ratio).collect();
    let usable_ratios: Vec<f32> = ratios.iter().copied().filter(|ratio| ratio.is_normal()).collect();
    let median = median(&usable_ratios);
    let normalize =
        |ratio: f32| if ratio.is_normal() { (ratio / median).clamp(1.0 / limit, limit) } else { 1.0 };
    ratios.into_iter().map(normalize).collect()
}
