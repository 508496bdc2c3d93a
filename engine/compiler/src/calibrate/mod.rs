//! Calibrated quantization: runs sample text through the model, and uses its activations to round the weights.
//!
//! [`Calibration::run`] quantizes half a layer at a time. [`Calibration::survey`] measures what each type would cost
//! each matrix, for `weights: auto`.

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
