//! What guides the quantization of the matrices that read one input: a metric, and perhaps a correction for drift.

use enginery_reference::{Matrix, dot, matmul_transposed, second_moments};

use super::inputs::Hessian;
use super::observer::ActivationStatistics;
use crate::quantize::ErrorMetric;

/// Drift correction moves no row by more than this share of its length. The tolerance of the gate's check `weights`
/// relies on this bound.
const MAX_RELATIVE_MOVE: f32 = 0.25;
/// The share of the drift that is corrected. The rest is more likely to be noise that is peculiar to the calibration
/// text.
const CORRECTED_SHARE: f32 = 0.8;

pub struct Guidance {
    pub metric: ErrorMetric,
    /// Whether the metric comes from a singular Hessian.
    pub is_singular: bool,
    correction: Option<DriftCorrection>,
}

/// `X` is the quantized model's input, `F` the original's, `Y` the wanted output, and `H = XᵀX`.
enum DriftCorrection {
    /// Holds `XᵀF - H`.
    TowardInputs(Matrix),
    /// `target_moments` is `YᵀX`.
    TowardOutputs { target_moments: Matrix, hessian: Matrix },
}

impl From<ErrorMetric> for Guidance {
    fn from(metric: ErrorMetric) -> Self {
        Self { metric, is_singular: false, correction: None }
    }
}

impl From<Hessian> for Guidance {
    fn from(Hessian { metric, is_singular, .. }: Hessian) -> Self {
        Self { metric, is_singular, correction: None }
    }
}

impl Guidance {
    /// `x` is the input in the quantized model, and `target` comes from the original model.
    pub fn with_drift_correction(x: &Matrix, row_weights: &[f32], target: &ActivationStatistics) -> Self {
        let Hessian { moments: hessian, metric, is_singular } = Hessian::new(x, row_weights);
        let correction = match target {
            ActivationStatistics::Input(input) => {
                DriftCorrection::TowardInputs(second_moments(x, input, row_weights).minus(&hessian))
            }
            ActivationStatistics::Output(output) => DriftCorrection::TowardOutputs {
                target_moments: second_moments(output, x, row_weights),
                hessian,
            },
        };
        Self { metric, is_singular, correction: Some(correction) }
    }

    /// Moves `weights` toward the rows that would give the original's outputs from the quantized model's inputs.
    pub fn correct_drift(&self, weights: Matrix, first_row: usize) -> Matrix {
        let mut changes = match &self.correction {
            None => return weights,
            Some(DriftCorrection::TowardInputs(difference)) => matmul_transposed(&weights, difference),
            Some(DriftCorrection::TowardOutputs { target_moments, hessian }) => {
                matmul_transposed(&weights, hessian).map_rows(|row, values| {
                    for (value, target) in values.iter_mut().zip(target_moments.row(first_row + row)) {
                        *value = target - *value;
                    }
                })
            }
        };
        self.metric.solve(&mut changes);
        weights.map_rows(|row, values| {
            let change = changes.row(row);
            let share =
                (MAX_RELATIVE_MOVE * (dot(values, values) / dot(change, change)).sqrt()).min(CORRECTED_SHARE);
            for (value, change) in values.iter_mut().zip(change) {
                *value += share * change;
            }
        })
    }
}
