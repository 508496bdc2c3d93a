//! The check `weights` for a compiled engine: each row is finite, and no further from the checkpoint's than rounding
//! explains.
//!
//! A row's error is the length of its difference from the checkpoint's row. The constants below give errors as
//! shares of that row's length. A misplaced or zeroed row is off by 1 or more.

use enginery_model::{Description, Result, Role, Shape, TensorKind, Weights};
use rayon::prelude::*;

use super::folds::{FoldedLayer, fit_columns};
use super::stored::StoredWeights;
use crate::check::{Check, CheckName, three_digits};
use crate::observer::ProgressObserver;
use crate::statistics::max_abs;

/// Rounding to `b` bits may move a row by this number divided by 2^b. A block with one outlier needs about 3.3.
const ROUNDING_ERROR: f64 = 6.0;
/// Calibration moves a row on purpose, by up to a quarter of its length, and its error feedback adds to that.
const CALIBRATION_ERROR: f64 = 0.4;
const MAX_CALIBRATED_ERROR: f64 = 0.8;
/// A folded scale is estimated from its row, and so is known only as well as the row is.
const FOLDED_SCALE_ERROR: f64 = 0.15;
/// Folding a scale into floats rounds them once more.
const MIN_FOLDED_ERROR: f64 = 1e-5;
/// No row of fewer than eight bits may be off by more than this. The cap is so high because a four-bit row with a
/// single scale loses most of its other weights to one outlier.
const MAX_LOW_BIT_ERROR: f64 = 0.9;
/// A column's size may differ by this share from what the scale folded into the preceding tensor implies.
const COLUMN_SCALE_ERROR: f64 = 0.5;
/// Every weight may be off by this absolute amount, which is below what an f16 scale can resolve.
const NEGLIGIBLE_WEIGHT: f64 = 2e-6;
const WEIGHTS_PER_TASK: usize = 1 << 16;

/// What the compiler did to the weights beyond rounding each block by itself. Each widens the allowed error.
#[derive(Debug, Clone, Copy, Default)]
pub struct WeightTransforms {
    /// Channel scales were moved between neighbouring tensors.
    pub folds_scales: bool,
    /// Weights were clipped, or changed to make up for the rounding of others.
    pub adjusts_weights: bool,
    /// One scale serves a larger group, a row, or at eight bits a whole matrix.
    pub shares_scales: bool,
}

/// The worst row or column of one role.
struct Deviation {
    /// The error as a multiple of what is allowed, so that more than 1 fails.
    error_ratio: f64,
    /// What to report if it fails.
    detail: String,
}

pub fn check(
    engine: &dyn StoredWeights,
    checkpoint: &dyn Weights,
    transforms: WeightTransforms,
    observer: &mut dyn ProgressObserver,
) -> Check {
    let hint =
        "the engine's file is damaged or was written wrongly; rebuild it, and report this if it repeats";
    let model = engine.description();
    let total = model.parameters();
    let mut comparison = WeightComparison { engine, checkpoint, transforms, folded_layer: None };
    let mut done = 0;
    let mut largest_ratio = 0.0f64;
    for role in model.roles() {
        let deviation = match comparison.compare_role(role) {
            Ok(deviation) => deviation,
            Err(error) => return Check::failed(CheckName::Weights, error.to_string(), hint),
        };
        if deviation.error_ratio > 1.0 {
            let check = Check::failed(CheckName::Weights, deviation.detail, hint);
            return check.with_value(deviation.error_ratio, Some(1.0));
        }
        largest_ratio = largest_ratio.max(deviation.error_ratio);
        let Shape { rows, columns } = model.shape(role);
        done += (rows * columns) as u64;
        observer.progress(done, total);
    }
    let detail = "every row is finite, and within rounding of the checkpoint's";
    Check::passed(CheckName::Weights, detail).with_value(largest_ratio, Some(1.0))
}

struct WeightComparison<'a> {
    engine: &'a dyn StoredWeights,
    checkpoint: &'a dyn Weights,
    transforms: WeightTransforms,
    /// Roles come layer by layer, so the scales of the latest layer are kept.
    folded_layer: Option<FoldedLayer<'a>>,
}

impl WeightComparison<'_> {
    fn compare_role(&mut self, role: Role) -> Result<Deviation> {
        let layer = match role.layer() {
            Some(layer) if self.transforms.folds_scales => layer,
            _ => return self.compare_rows(self.checkpoint, role),
        };
        let expected = match self.folded_layer.take() {
            Some(folded) if folded.layer == layer => folded,
            _ => FoldedLayer::new(self.checkpoint, self.engine, layer)?,
        };
        let mut worst = self.compare_rows(&expected, role)?;
        if worst.error_ratio <= 1.0 && !role.is_vector() {
            let worst_column = self.compare_columns(&expected, role)?;
            if worst_column.error_ratio > worst.error_ratio {
                worst = worst_column;
            }
        }
        self.folded_layer = Some(expected);
        Ok(worst)
    }

    /// Finds a scale that only one of two neighbouring tensors has. It shows in a single column, which hardly moves
    /// any row.
    fn compare_columns(&self, expected: &dyn Weights, role: Role) -> Result<Deviation> {
        // A column far smaller than the others may be rounded to zero, so each may be off by this much on top.
        let bits = self.engine.significant_bits(role)?.min(6);
        let coarseness = if self.transforms.shares_scales { 4.0 } else { 1.0 };
        let rounding_noise = coarseness * ROUNDING_ERROR / 2f64.powi(bits + 1);

        let mut worst = WorstColumn { column: 0, scale: 1.0, error_ratio: 0.0 };
        for (column, fit) in fit_columns(self.engine, expected, role)?.into_iter().enumerate() {
            // A column of zeros has no scale.
            if fit.ratio.is_nan() {
                continue;
            }
            let scale = f64::from(fit.ratio);
            let size = f64::from(fit.relative_size);
            let error_ratio = (scale - 1.0).abs() * size / (COLUMN_SCALE_ERROR * size + rounding_noise);
            if error_ratio.total_cmp(&worst.error_ratio).is_ge() {
                worst = WorstColumn { column, scale, error_ratio };
            }
        }
        let detail = format!(
            "column {} of {} is {} times what the tensor before it calls for",
            worst.column,
            self.engine.place(role),
            three_digits(worst.scale)
        );
        Ok(Deviation { error_ratio: worst.error_ratio, detail })
    }

    fn compare_rows(&self, expected: &dyn Weights, role: Role) -> Result<Deviation> {
        let tolerance = self.row_tolerance(expected, role)?;
        let worst = find_worst_row(self.engine, expected, role, &tolerance)?;
        let fault = if worst.relative_error.is_nan() {
            "holds NaN or infinity".into()
        } else {
            format!(
                "is off by {} of its length, where rounding explains at most {}",
                three_digits(worst.relative_error),
                three_digits(tolerance.relative_error)
            )
        };
        let detail = format!("row {} of {} {fault}", worst.row, self.engine.place(role));
        Ok(Deviation { error_ratio: worst.error_ratio, detail })
    }

    fn row_tolerance(&self, expected: &dyn Weights, role: Role) -> Result<RowTolerance> {
        let bits = self.engine.significant_bits(role)?;
        let is_in_layer = role.layer().is_some();
        let is_quantized_projection = self.engine.is_quantized(role)
            && !role.is_vector()
            && (is_in_layer || role == self.engine.description().head());
        let has_estimated_scales = has_estimated_scales(self.engine.description(), role);

        let rounding_error = ROUNDING_ERROR / 2f64.powi(bits);
        let relative_error =
            if self.transforms.adjusts_weights && (is_quantized_projection || has_estimated_scales) {
                (rounding_error + CALIBRATION_ERROR).min(MAX_CALIBRATED_ERROR)
            } else if self.transforms.folds_scales && has_estimated_scales {
                rounding_error + FOLDED_SCALE_ERROR
            } else if self.transforms.folds_scales {
                rounding_error.max(MIN_FOLDED_ERROR)
            } else {
                rounding_error
            };

        let spans_rows = self.transforms.shares_scales || self.engine.is_transposed(role);
        let shares_scales = spans_rows && is_quantized_projection && is_in_layer;
        let matrix_max = if shares_scales && bits == 8 { max_abs(&expected.read_all(role)?) } else { 0.0 };
        Ok(RowTolerance { bits, relative_error, shares_scales, matrix_max: matrix_max.into() })
    }
}

/// Whether the role is a part of a fold whose scales can only be estimated from the rows of a matrix.
fn has_estimated_scales(model: &Description, role: Role) -> bool {
    let (Some(layer), Some(part)) = (role.layer(), role.part()) else { return false };
    let mut folds = model.layer(layer).blocks.iter().flat_map(|block| block.op.spec().folds());
    folds.any(|fold| {
        fold.source.kind() == TensorKind::Matrix && (fold.source == part || fold.readers.contains(&part))
    })
}

/// How far the rows of one role may be from the checkpoint's.
struct RowTolerance {
    bits: i32,
    /// The allowed error as a share of a row's length.
    relative_error: f64,
    shares_scales: bool,
    /// The largest weight of the matrix, if one scale may serve all of it, and otherwise zero.
    matrix_max: f64,
}

impl RowTolerance {
    /// Returns the allowed error for the checkpoint's `row`, whose length is `row_length`.
    fn allowed_error(&self, row: &[f32], row_length: f64) -> f64 {
        // An error of `e` in every weight gives the row an error of `e` times this.
        let sqrt_columns = (row.len() as f64).sqrt();
        let mut allowed = self.relative_error * row_length;
        if self.shares_scales {
            // Each weight may be off by half a step of the grid that the largest weight sets.
            let largest = f64::from(max_abs(row)).max(self.matrix_max);
            allowed += sqrt_columns * largest / 2f64.powi(self.bits);
        }
        if self.bits < 8 {
            allowed = allowed.min(MAX_LOW_BIT_ERROR * row_length);
        }
        allowed + NEGLIGIBLE_WEIGHT * sqrt_columns
    }
}

struct WorstColumn {
    column: usize,
    /// How many times as large as expected the column is.
    scale: f64,
    error_ratio: f64,
}

#[derive(Clone, Copy, Default)]
struct RowError {
    row: usize,
    /// The error as a multiple of what is allowed.
    error_ratio: f64,
    /// The error as a share of the row's length. It is NaN if either side holds NaN or infinity.
    relative_error: f64,
}

impl RowError {
    fn measure(row: usize, actual: &[f32], expected: &[f32], tolerance: &RowTolerance) -> Self {
        let error = vector_length(actual, expected, |actual, expected| actual - expected);
        let length = vector_length(actual, expected, |_, expected| expected);
        if !error.is_finite() {
            return Self { row, error_ratio: f64::INFINITY, relative_error: f64::NAN };
        }
        Self {
            row,
            error_ratio: error / tolerance.allowed_error(expected, length),
            relative_error: error / length,
        }
    }

    fn worse(self, other: Self) -> Self {
        if other.error_ratio > self.error_ratio { other } else { self }
    }
}

/// The rows that one thread compares at a time.
#[derive(Default)]
struct RowBuffers {
    actual: Vec<f32>,
    expected: Vec<f32>,
}

fn find_worst_row(
    engine: &dyn Weights,
    expected: &dyn Weights,
    role: Role,
    tolerance: &RowTolerance,
) -> Result<RowError> {
    let Shape { rows, columns } = engine.description().shape(role);
    let rows_per_task = WEIGHTS_PER_TASK.div_ceil(columns);
    let run_task = |buffers: &mut RowBuffers, first_row: usize| -> Result<RowError> {
        let weight_count = rows_per_task.min(rows - first_row) * columns;
        buffers.actual.resize(weight_count, 0.0);
        buffers.expected.resize(weight_count, 0.0);
        engine.read(role, first_row, &mut buffers.actual)?;
        expected.read(role, first_row, &mut buffers.expected)?;

        let mut worst = RowError::default();
        let row_pairs = buffers.actual.chunks(columns).zip(buffers.expected.chunks(columns));
        for (row, (actual_row, expected_row)) in (first_row..).zip(row_pairs) {
            worst = worst.worse(RowError::measure(row, actual_row, expected_row, tolerance));
        }
        Ok(worst)
    };
    let first_rows = (0..rows).into_par_iter().step_by(rows_per_task);
    first_rows.map_init(RowBuffers::default, run_task).try_reduce(RowError::default, |a, b| Ok(a.worse(b)))
}

/// Returns the Euclidean length of the vector whose elements are `combine(a[i], b[i])`.
fn vector_length(a: &[f32], b: &[f32], combine: impl Fn(f32, f32) -> f32) -> f64 {
    // Separate sums let the compiler vectorize the loop.
    const LANES: usize = 16;
    let square = |(a, b): (&f32, &f32)| f64::from(combine(*a, *b)).powi(2);
    let (a_chunks, a_rest) = a.as_chunks::<LANES>();
    let (b_chunks, b_rest) = b.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (a_chunk, b_chunk) in a_chunks.iter().zip(b_chunks) {
        for (sum, pair) in sums.iter_mut().zip(a_chunk.iter().zip(b_chunk)) {
            *sum += square(pair);
        }
    }
    let rest = a_rest.iter().zip(b_rest).map(square);
    sums.into_iter().chain(rest).sum::<f64>().sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn even_the_widest_tolerance_refuses_a_zeroed_row_and_nan() {
        let tolerance = RowTolerance {
            bits: 4,
            relative_error: MAX_CALIBRATED_ERROR,
            shares_scales: true,
            matrix_max: 0.0,
        };
        let expected: Vec<f32> = (0..40).map(|index| index as f32 - 20.0).collect();
        let error_ratio = |actual: &[f32]| RowError::measure(0, actual, &expected, &tolerance).error_ratio;
        assert_eq!(error_ratio(&expected), 0.0);
        assert!(error_ratio(&[0.0; 40]) > 1.0);

        let mut with_nan = expected.clone();
        with_nan[39] = f32::NAN;
        assert!(error_ratio(&with_nan) > 1.0);
    }
}
