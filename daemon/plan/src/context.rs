//! How far an engine that was not compiled here can be trusted.

use enginery_artifact::Recipe;
use enginery_base::error::Result;
use enginery_model::files::CONFIG;
use enginery_model::{Description, Files, RopeScaling, Summary};
use enginery_spec::Job;
use serde_json::Value;

use crate::prebuilt::Prebuilt;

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

/// Keys of `config.json` that 0.1.0 passed over, and with which `transformers` is certain to compute something else.
/// Other refusals, such as that of `auto_map`, only say that nobody can tell.
const DECISIVE_KEYS: [&str; 4] = ["is_causal", "norm_topk_prob", "scale_attn_weights", "slow_but_exact"];

/// Refuses an engine whose own `config.json` asks for a computation that it does not do. `files` are the engine's, so
/// no later edit of a spec or a checkpoint can cause this.
pub fn require_followed_config(recipe: &Recipe, files: &Files) -> Result<()> {
    // A ready GGUF was not made from that file, and another runtime reads it by itself.
    if recipe.precision.is_none() {
        return Ok(());
    }
    let Ok(mut config) = files.object(CONFIG) else { return Ok(()) };
    let overrides = &recipe.changes.overrides;
    if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
        text_config.extend(overrides.clone());
    }
    config.extend(overrides.clone());
    let mut problems = Description::of_config(config).err().unwrap_or_default();
    problems.retain(|problem| DECISIVE_KEYS.iter().any(|key| problem.message.contains(&format!("`{key}`"))));
    if problems.is_empty() { Ok(()) } else { Err(problems.into()) }
}
