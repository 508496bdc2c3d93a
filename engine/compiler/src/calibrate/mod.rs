//! Calibrated quantization: runs sample text through the model, and uses its activations to round the weights.
//!
//! [`Calibration::run`] quantizes one *block* at a time: one op of a layer, such as its attention, with its norms.
//! [`Calibration::measure_sensitivity`] measures what each type would cost each matrix, for `weights: auto`.
//!
//! A *role* names a tensor by its place in the model, such as the query matrix of layer 3. *Drift* is the difference
//! between the quantized model's activations and the original's, which the rounding of earlier blocks has caused.

mod calibration;
mod cost;
mod fold;
mod guidance;
mod inputs;
mod losses;
mod notes;
mod observer;
mod quantizer;
mod roles;
mod run;
mod samples;
mod scaling;
mod sensitivity;
mod sensitivity_meter;
mod work;

pub use self::calibration::{Calibration, Method};
pub use self::cost::CalibrationCost;
pub use self::losses::QuantizationLosses;
pub use self::notes::CalibrationFindings;
pub use self::samples::{CalibrationSample, built_in_samples, token_windows};
pub use self::work::WorkFolder;
