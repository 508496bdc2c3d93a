//! Statistics of a matrix's input, which say how much an error in each of its columns costs.

use enginery_reference::{Matrix, Routed, dot, second_moments};
use rayon::prelude::*;

use super::calibration::Method;
use crate::quantize::ErrorMetric;

/// No token counts for more than this many tokens of median squared length. Without the cap, the first token of a text
/// would dominate, as it may be a million times as large.
const MAX_TOKEN_WEIGHT: f32 = 8.0;
const SAMPLE_TOKENS: usize = 1024;
const TOKENS_PER_TASK: usize = 256;
/// The least cost of a column, in units of a typical column's mean square.
const COST_FLOOR: f32 = 0.6;
/// The damping of the Hessian's diagonal, in units of a typical column's mean square. It is far more than GPTQ's
/// usual 0.01, which does 5% better on text like the calibration's, but a third worse on other text.
const DAMPING: f32 = 1.3;

/// How much each row of `x` counts. The weights add up to one.
pub fn token_weights(x: &Matrix, routed: Routed) -> Vec<f32> {
    let squared_norms: Vec<f32> = x.values.par_chunks(x.columns).map(|row| dot(row, row)).collect();
    let limit = MAX_TOKEN_WEIGHT * median(&squared_norms);
    let weight = |(row, &squared_norm): (usize, &f32)| {
        let routing = routed.map_or(1.0, |routed| routed[row].weight.powi(2));
        let outlier_damping = if squared_norm > limit && limit > 0.0 { limit / squared_norm } else { 1.0 };
        routing * outlier_damping
    };
    let weights: Vec<f32> = squared_norms.iter().enumerate().map(weight).collect();
    let total = weights.iter().sum::<f32>().max(f32::MIN_POSITIVE);
    weights.into_iter().map(|weight| weight / total).collect()
}

pub fn median(values: &[f32]) -> f32 {
    if values.is_empty() {
        return 0.0;
    }
    *values.to_vec().select_nth_unstable_by(values.len() / 2, f32::total_cmp).1
}

pub fn multiply_columns(rows: &mut [f32], scales: &[f32]) {
    for row in rows.chunks_mut(scales.len()) {
        for (value, scale) in row.iter_mut().zip(scales) {
            *value *= scale;
        }
    }
}

pub fn divide_columns(x: &mut Matrix, scales: &[f32]) {
    x.values.par_chunks_mut(x.columns).with_min_len(64).for_each(|row| {
        for (value, scale) in row.iter_mut().zip(scales) {
            *value /= scale;
        }
    });
}

/// Statistics of each column of an input.
#[derive(Clone)]
pub struct InputStats {
    pub tokens: usize,
    pub mean_squares: Vec<f32>,
    /// The largest magnitudes.
    pub peaks: Vec<f32>,
    /// For `awq`, some of the rows, each scaled by the square root of its weight. Otherwise it is empty.
    pub sample: Matrix,
}

impl InputStats {
    pub fn empty(columns: usize) -> Self {
        let zeros = vec![0.0; columns];
        Self { tokens: 0, mean_squares: zeros.clone(), peaks: zeros, sample: Matrix::zeros(0, columns) }
    }

    pub fn new(x: &Matrix, row_weights: &[f32]) -> Self {
        let tasks =
            x.values.par_chunks(TOKENS_PER_TASK * x.columns).zip(row_weights.par_chunks(TOKENS_PER_TASK));
        let parts: Vec<Self> =
            tasks.map(|(rows, weights)| Self::from_rows(rows, weights, x.columns)).collect();
        // The parts are added in order, so that the sums do not depend on the threads.
        let mut total = Self::empty(x.columns);
        for part in &parts {
            total.merge(part);
        }
        total
    }

    /// Like [`Self::new`], with a sample if the method needs one.
    pub fn for_method(method: Method, x: &Matrix, row_weights: &[f32]) -> Self {
        let mut stats = Self::new(x, row_weights);
        if method == Method::Awq {
            // The step is odd, so that the sample does not take the same few positions from every window.
            let step = (x.rows() / SAMPLE_TOKENS) | 1;
            let sample = Matrix::from_rows(x.columns, x.values.chunks(x.columns).step_by(step));
            stats.sample = sample.scale_rows(|row| row_weights[row * step].sqrt());
        }
        stats
    }

    fn from_rows(rows: &[f32], row_weights: &[f32], columns: usize) -> Self {
        let mut stats = Self { tokens: rows.len() / columns, ..Self::empty(columns) };
        for (row, weight) in rows.chunks(columns).zip(row_weights) {
            for (square, value) in stats.mean_squares.iter_mut().zip(row) {
                *square += weight * value * value;
            }
            for (peak, value) in stats.peaks.iter_mut().zip(row) {
                *peak = peak.max(value.abs());
            }
        }
        stats
    }

    /// Adds the statistics of more rows.
    pub fn merge(&mut self, more: &Self) {
        self.tokens += more.tokens;
        for column in 0..self.peaks.len() {
            self.mean_squares[column] += more.mean_squares[column];
            self.peaks[column] = self.peaks[column].max(more.peaks[column]);
        }
    }

    /// The statistics of several inputs as one, in which each counts alike. Its sample is about as large as theirs.
    pub fn pooled(parts: &[&Self]) -> Option<Self> {
        let columns = parts.first()?.peaks.len();
        let mut total = Self::empty(columns);
        for part in parts {
            total.merge(part);
            total.sample.values.extend(part.sample.values.chunks(columns).step_by(parts.len()).flatten());
        }
        Some(total)
    }

    pub fn divide_columns(&mut self, scales: &[f32]) {
        for ((square, peak), scale) in self.mean_squares.iter_mut().zip(&mut self.peaks).zip(scales) {
            *square /= scale * scale;
            *peak /= scale;
        }
        divide_columns(&mut self.sample, scales);
    }

    pub fn peak(&self) -> f32 {
        self.peaks.iter().copied().fold(0.0, f32::max)
    }

    /// Returns what an error costs in each column: its mean square plus a floor. The floor is there because a column
    /// that is near zero on this text may be large on another. It is higher if there were few tokens.
    pub fn column_costs(&self) -> Vec<f32> {
        let floor = (COST_FLOOR + 8.0 / self.tokens as f32) * typical_square(&self.mean_squares);
        self.mean_squares.iter().map(|square| square + floor).collect()
    }
}

/// Returns a positive value near the median of `squares`, so that a few outliers hardly move it.
fn typical_square(squares: &[f32]) -> f32 {
    let typical = median(squares) + 0.01 * squares.iter().sum::<f32>() / squares.len() as f32;
    if typical > 1e-30 { typical } else { 1.0 }
}

/// The second moments of an input, and the metric that they give after damping.
pub struct Hessian {
    pub moments: Matrix,
    pub metric: ErrorMetric,
    /// Whether the tokens leave most directions of the input unexplored.
    pub is_singular: bool,
}

impl Hessian {
    pub fn new(x: &Matrix, row_weights: &[f32]) -> Self {
        let moments = second_moments(x, x, row_weights);
        let diagonal: Vec<f32> = (0..x.columns).map(|column| moments.row(column)[column]).collect();
        // The fewer tokens there are for each column, the less their correlations are trusted.
        let columns_per_token = (x.columns as f32 * dot(row_weights, row_weights)).min(x.columns as f32);
        let relative_damping = 0.01 + 0.2 * columns_per_token;
        let absolute_damping = (DAMPING + columns_per_token) * typical_square(&diagonal);
        let damping: Vec<f32> =
            diagonal.iter().map(|square| relative_damping * square + absolute_damping).collect();
        let metric = ErrorMetric::from_hessian(&moments, &damping);
        // If the input spans only a handful of directions, most columns are nearly combinations of the others, and the
        // share of their variance that the others do not explain falls below this bound.
        let is_singular = metric.median_unexplained_share(&damping, &diagonal) < 8.0 / x.columns as f32;
        Self { moments, metric, is_singular }
    }
}
