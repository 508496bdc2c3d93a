//! How far an engine that was not compiled here can be trusted.

use enginery_model::{Description, RopeScaling, Summary};

use crate::build::prebuilt::Prebuilt;
use crate::build::require_followed_config;
use crate::error::Result;
use crate::spec::Job;

/// Ends a ready GGUF's context where that of the model behind it does.
pub fn limit_to_original(gguf: &mut Summary, original: &Description) {
    gguf.ignored_window = gguf.lost_window(original).or(gguf.ignored_window);
    // Only a scaling says what the model is past the positions of its config.
    if original.rope.as_ref().is_none_or(|rope| rope.scaling == RopeScaling::None) {
        gguf.positions = gguf.positions.min(original.positions);
    }
}

/// Refuses an engine from elsewhere that is wrong, or unproven, at a length that this job would serve.
pub fn limit_to_proof(job: &Job, prebuilt: &Prebuilt, summary: &mut Summary) -> Result<()> {
    let (recipe, report) = (&prebuilt.manifest.recipe, prebuilt.report.as_ref());
    recipe.require_short_factors(report)?;
    require_followed_config(recipe, &prebuilt.files)?;
    // What a ready GGUF's reference said of its window and its positions is not in the file.
    let Some(report) = report.filter(|report| !recipe.is_compiled() && report.reference.is_some()) else {
        return Ok(());
    };
    let gated = report.load.sequence_length;
    if job.spec.target.sequence_length.is_some_and(|length| length > gated) {
        let cause =
            format!("is more than the {gated} that this GGUF was gated for, and its reference is not here");
        let hint =
            format!("set it to {gated} or less, or gate the GGUF for this length and take that engine");
        return Err(job.refusal("target.sequence_length", &cause, &hint).into());
    }
    summary.positions = summary.positions.min(gated + summary.soft_prompt);
    Ok(())
}
