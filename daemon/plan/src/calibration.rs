//! Estimates the time, the memory and the disk that a calibration takes.

use enginery_artifact::AutoGoal;
use enginery_compiler::calibrate::CalibrationCost;
use enginery_spec::Job;
use serde::Serialize;

use crate::choices::CompileOutput;
use crate::inspection::Inspection;
use crate::memory::{FLOAT_BYTES, PROCESS_BYTES};

/// How many engines a build tries as it searches for the smallest that passes the gate.
pub const MAX_SEARCH_ROUNDS: usize = 4;

#[derive(Debug, Clone, Serialize)]
pub struct CalibrationEstimate {
    /// Where the calibration text comes from.
    pub text: String,
    pub tokens: usize,
    /// How many engines the build may try.
    pub engines: usize,
    /// Roughly how long this host takes if it tries all of them.
    pub seconds: u64,
    /// The scratch space that the build needs beside the engine.
    pub disk_bytes: u64,
    #[serde(skip)]
    pub(crate) memory_bytes: u64,
}

/// Returns `None` if the build does not calibrate.
pub fn estimate_calibration(
    job: &Job,
    inspection: &Inspection,
    threads: usize,
) -> Option<CalibrationEstimate> {
    let Inspection { choices, contents, .. } = inspection;
    let rounding = choices.rounding.as_ref()?;
    let tokens = choices.calibration_tokens();
    if tokens == 0 {
        return None;
    }
    let engines = match rounding.goal {
        Some(AutoGoal::Gate(_)) => MAX_SEARCH_ROUNDS,
        Some(AutoGoal::Size(_)) | None => 1,
    };
    let measures_sensitivity = rounding.goal.is_some();
    let cost = CalibrationCost::estimate(
        &contents.summary,
        rounding.method,
        rounding.corrects_drift,
        tokens,
        measures_sensitivity,
        engines,
    );
    let rounded_weights_bytes = match choices.output {
        // An export's rounded weights are kept as floats until they are packed.
        CompileOutput::Export { .. } => FLOAT_BYTES * contents.summary.parameters,
        CompileOutput::Gguf { .. } | CompileOutput::Unchanged => engines as u64 * contents.bytes,
    };
    Some(CalibrationEstimate {
        text: text_origin(job),
        tokens,
        engines,
        seconds: cost.seconds(threads).ceil() as u64,
        disk_bytes: rounded_weights_bytes + cost.disk_bytes,
        memory_bytes: PROCESS_BYTES + cost.memory_bytes,
    })
}

fn text_origin(job: &Job) -> String {
    if let Some(dataset) = job.calibration_dataset() {
        return dataset.to_string();
    }
    let calibration = job.spec.quantization.calibration.as_ref();
    let file = calibration.and_then(|calibration| calibration.file.clone());
    file.unwrap_or("the built-in text".into())
}
