//! Limits the context of an engine that was not compiled here to the length for which it can be trusted.

use enginery_base::error::Result;
use enginery_model::{Description, RopeScaling, Summary};
use enginery_spec::Job;

use crate::prebuilt::Prebuilt;

/// Limits a ready GGUF's context length to that of the model that it was converted from.
pub fn limit_to_original(gguf: &mut Summary, original: &Description) {
    gguf.ignored_window = gguf.lost_window(original).or(gguf.ignored_window);
    // Only a RoPE scaling defines what the model computes past the positions of its config.
    if original.rope.as_ref().is_none_or(|rope| rope.scaling == RopeScaling::None) {
        gguf.positions = gguf.positions.min(original.positions);
    }
}

/// Limits the context of a prebuilt engine that holds a ready GGUF to the length that it was gated for. The reference
/// of that gate may have had a sliding window or fewer positions, and the GGUF records neither.
pub fn limit_to_gated_length(job: &Job, prebuilt: &Prebuilt, summary: &mut Summary) -> Result<()> {
    let Some(report) = &prebuilt.report else { return Ok(()) };
    if prebuilt.manifest.recipe.is_compiled() || report.reference.is_none() {
        return Ok(());
    }
    let gated = report.load.sequence_length;
    if job.spec.target.sequence_length.is_some_and(|length| length > gated) {
        let cause =
            format!("is more than the {gated} that this GGUF was gated for, and its reference is not here");
        let hint =
            format!("set it to {gated} or less, or gate the GGUF for this length and take that engine");
        return Err(job.key_problem("target.sequence_length", &cause, &hint).into());
    }
    summary.positions = summary.positions.min(gated + summary.soft_prompt);
    Ok(())
}
