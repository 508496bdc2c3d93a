//! Reconstructs the spec of a release that 0.1.0 built. That version kept only each job's last spec.

use std::path::Path;

use enginery_artifact::{EngineKind, Recipe, Report, engine};
use enginery_base::error::{Error, Result};
use enginery_base::state::StateFolder;
use enginery_build::Regate;
use enginery_compiler::calibrate::Method;
use enginery_model::files::CHAT_TEMPLATE;
use enginery_model::{Files, digest};
use enginery_spec::quantization::{Quantization, WeightsSetting};
use enginery_spec::{Job, Origin};

/// Overwrites `job`, the last spec, with what the release's report and recipe say. A wrong reconstruction does no
/// harm, because the build checks the files that it finds against the recipe.
pub fn restore_spec(mut job: Job, regate: &Regate, state: &StateFolder) -> Result<Job> {
    let Regate { report, recipe } = regate;
    let engine_folder = state.engine(&report.engine);
    if report.text_sha256.is_none() {
        job.gate_text = None;
    } else if report.text_sha256 != job.gate_text_sha256() {
        return Err(Error::stall("the text that it was gated on is gone", "restore it in `validate.file`"));
    }
    // The gate's limits come from the report. Nothing records which files the reference and the served adapters had.
    job.spec.validate = Default::default();
    job.reference = None;
    job.adapters.clear();
    job.spec.model.follow = None;
    job.spec.model.chat_template = None;
    match recipe.kind() {
        EngineKind::Embedded => restore_embedded_target(&mut job, report),
        EngineKind::Export(_) => {}
    }
    if report.is_adopted() {
        job.origin = Origin::Engine(engine::read_pin(&engine_folder)?);
        job.changes = Default::default();
        job.template = None;
        job.spec.quantization.kv_cache = Some(report.load.kv_cache);
        return Ok(job);
    }

    job.origin = restore_origin(report, recipe);
    if let Some(precision) = recipe.precision {
        // Nothing is compiled, so these two keys only affect the plan's size estimates.
        job.spec.quantization.weights = Some(WeightsSetting::Ggml(precision.weights));
        job.spec.quantization.method = Some(Method::Rtn);
    }
    restore_changes(&mut job, recipe);
    restore_template(&mut job, recipe, &engine_folder)?;
    Ok(job)
}

/// Targets the hardware and the load that an embedded engine was gated with.
fn restore_embedded_target(job: &mut Job, report: &Report) {
    let hardware = Some(report.placement.hardware);
    if job.runtime() != report.placement.runtime || job.spec.target.hardware != hardware {
        job.spec.target = Default::default();
        job.spec.target.hardware = hardware;
    }
    if report.ranks == 1 {
        job.spec.parallelism = Default::default();
    }
    job.spec.target.batch_size = Some(report.load.batch_size);
    job.spec.target.sequence_length = Some(report.load.sequence_length);
    job.spec.serve = None;
    job.spec.quantization = Quantization::default();
    job.samples = None;
}

/// Parses the report's `model`, which is what an [`Origin`] displays, and pins it to the commit that was built.
fn restore_origin(report: &Report, recipe: &Recipe) -> Origin {
    let mut location = report.model.as_str();
    let mut file = None;
    for name in recipe.files.keys() {
        if let Some(parent) = report.model.strip_suffix(&format!("/{name}")) {
            location = parent;
            file = Some(name.as_str());
            break;
        }
    }
    match &report.commit {
        Some(commit) => {
            let repo = location.split_once('@').map_or(location, |(repo, _revision)| repo);
            Origin::hub(repo, Some(commit), file)
        }
        None => Origin::folder(location.into(), file),
    }
}

/// Restores the config overrides, and drops the merged adapters that the recipe does not have.
fn restore_changes(job: &mut Job, recipe: &Recipe) {
    job.changes.overrides.clone_from(&recipe.changes.overrides);
    job.changes.lora.truncate(recipe.changes.lora.len());
    for (lora, recipe_lora) in job.changes.lora.iter_mut().zip(&recipe.changes.lora) {
        lora.scale = recipe_lora.scale;
    }
    if recipe.changes.prompt_tuning.is_none() {
        job.changes.prompt_tuning = None;
    }
}

/// Takes the chat template from the engine's folder if the spec's is not the one in the recipe.
fn restore_template(job: &mut Job, recipe: &Recipe, engine_folder: &Path) -> Result<()> {
    let digest_in_spec = job.template.as_ref().map(|source| digest::of_bytes(source.as_bytes()));
    if recipe.chat_template.is_none() {
        job.template = None;
    } else if recipe.chat_template != digest_in_spec {
        job.template = Files::in_folder(engine_folder)?.text(CHAT_TEMPLATE)?;
    }
    Ok(())
}
