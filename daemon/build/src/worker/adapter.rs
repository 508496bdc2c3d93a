//! Writes and gates a LoRA adapter that is served beside an engine.

use std::fs;
use std::path::Path;

use enginery_artifact::Attached;
use enginery_artifact::engine::{self, Manifest};
use enginery_base::error::{Error, Result};
use enginery_base::state::State;
use enginery_compiler::calibrate::Method;
use enginery_gate::{Folds, Gate, Known, Observer, Trial, Verdict};
use enginery_model::files::GGUF;
use enginery_model::{Changes, Checkpoint, Files, digest};

use super::opened::OpenSource;
use crate::protocol::ServedAdapter;

/// Adds the adapter's check to the engine's verdict. Its reference is the checkpoint with the adapter merged in.
pub fn build_adapter(
    adapter: &ServedAdapter,
    opened: &OpenSource,
    state: &State,
    trial: Trial,
    verdict: &mut Verdict,
    observer: &mut dyn Observer,
) -> Result<Attached> {
    let source = opened.source;
    let id = adapter.recipe.id();
    let folder = state.engine(&id);
    let manifest = match engine::verify(&folder, None) {
        Ok(manifest) => manifest,
        Err(_) => write_adapter(adapter, opened, state, trial.engine)?,
    };

    let mut changes = source.changes();
    changes.lora.push((adapter.files.clone(), 1.0));
    let merged = Checkpoint::changed(source.reference.as_ref().unwrap_or(&source.files), &changes)?;
    let merged_id =
        digest::of_value(&(adapter.recipe.weights_id(&adapter.recipe.files), &source.reference_id));
    let gate = Gate {
        checkpoint: None,
        leeway: opened.allowed_deviation(),
        original: Some(Known { weights: &merged, id: &merged_id }),
        text: opened.text.as_ref(),
        trial,
        cache: &state.cache("reference"),
    };
    gate.adapter(&adapter.name, &folder.join(GGUF), verdict, observer)?;
    Ok(Attached { id, sha256: manifest.sha256() })
}

/// Writes the adapter as a GGUF for the engine in `engine_folder`.
fn write_adapter(
    adapter: &ServedAdapter,
    opened: &OpenSource,
    state: &State,
    engine_folder: &Path,
) -> Result<Manifest> {
    let source = opened.source;
    let base = opened.checkpoint().expect("the plan refuses adapters without a checkpoint");
    let only_this_adapter =
        Changes { lora: vec![(adapter.files.clone(), 1.0)], prompt_tuning: None, ..source.changes() };
    let adapted = Checkpoint::changed(&source.files, &only_this_adapter)?;
    // A calibration folds channel scales into the engine's weights, so the adapter's factors need them too.
    let folds =
        if source.recipe.method() == Method::Rtn { None } else { Some(Folds::read(engine_folder, base)?) };
    let bytes = enginery_compiler::gguf::adapter(base, &|role| {
        if role.layer().is_none() {
            return Ok(None);
        }
        let mut factors = adapted.factors(role)?;
        if let (Some(folds), Some(factors)) = (&folds, &mut factors) {
            folds.apply(role, factors);
        }
        Ok(factors)
    })?;

    let staging = state.stage()?;
    let folder = staging.folder.path();
    let sha256 = digest::of_bytes(&bytes);
    fs::write(folder.join(GGUF), bytes).map_err(Error::io(folder))?;
    let manifest =
        engine::complete(folder, &adapter.recipe, &source.contents, sha256, &Files::default(), None)?;
    source.confirm_unchanged()?;
    engine::publish(folder, manifest, &adapter.recipe.id(), state)
}
