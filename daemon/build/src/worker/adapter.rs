//! Writes and gates a LoRA adapter that is served beside an engine.

use std::fs;
use std::path::Path;

use enginery_artifact::Attachment;
use enginery_artifact::engine::{self, Manifest};
use enginery_base::error::{Error, Result};
use enginery_base::state::StateFolder;
use enginery_compiler::calibrate::Method;
use enginery_gate::{FoldedScales, Gate, GateSetup, ProgressObserver, ReferenceWeights, Verdict};
use enginery_model::files::GGUF;
use enginery_model::{Checkpoint, Files, ModelChanges, ScaledLora, digest};

use super::opened::OpenSource;
use crate::protocol::ServedAdapter;

/// Adds the adapter's check to the engine's verdict. The reference for that check is the checkpoint with the adapter
/// merged in.
pub fn build_adapter(
    adapter: &ServedAdapter,
    opened: &OpenSource,
    state: &StateFolder,
    setup: GateSetup,
    verdict: &mut Verdict,
    observer: &mut dyn ProgressObserver,
) -> Result<Attachment> {
    let source = opened.source;
    let id = adapter.recipe.id();
    let folder = state.engine(&id);
    let manifest = match engine::verify(&folder, None) {
        Ok(manifest) => manifest,
        Err(_) => write_adapter(adapter, opened, state, setup.engine)?,
    };

    let mut changes = source.changes();
    // A served adapter is applied at its full scale of 1.
    changes.lora.push(ScaledLora { adapter: adapter.files.clone(), scale: 1.0 });
    let merged = Checkpoint::open_with_changes(source.reference.as_ref().unwrap_or(&source.files), &changes)?;
    let merged_id =
        digest::of_value(&(adapter.recipe.weights_id(&adapter.recipe.files), &source.reference_id));
    let gate = Gate {
        checkpoint: None,
        transforms: opened.allowed_deviation(),
        original: Some(ReferenceWeights { weights: &merged, id: &merged_id }),
        text: opened.text.as_ref(),
        setup,
        cache: &state.cache("reference"),
    };
    gate.check_adapter(&adapter.name, &folder.join(GGUF), verdict, observer)?;
    Ok(Attachment { id, sha256: manifest.weights_sha256() })
}

/// Writes the adapter as a GGUF for the engine in `engine_folder`.
fn write_adapter(
    adapter: &ServedAdapter,
    opened: &OpenSource,
    state: &StateFolder,
    engine_folder: &Path,
) -> Result<Manifest> {
    let source = opened.source;
    let base = opened.checkpoint().expect("the plan refuses adapters without a checkpoint");
    let only_this_adapter = ModelChanges {
        lora: vec![ScaledLora { adapter: adapter.files.clone(), scale: 1.0 }],
        prompt_tuning: None,
        ..source.changes()
    };
    let adapted = Checkpoint::open_with_changes(&source.files, &only_this_adapter)?;
    // A calibration folds channel scales into the engine's weights, so the adapter's factors need them too.
    let folds = if source.recipe.method() == Method::Rtn {
        None
    } else {
        Some(FoldedScales::read(engine_folder, base)?)
    };
    let bytes = enginery_compiler::gguf::lora_adapter_file(base, &|role| {
        if role.layer().is_none() {
            return Ok(None);
        }
        let mut factors = adapted.lora_factors(role)?;
        if let (Some(folds), Some(factors)) = (&folds, &mut factors) {
            folds.apply(role, factors);
        }
        Ok(factors)
    })?;

    let staging = state.create_staging()?;
    let folder = staging.folder.path();
    let sha256 = digest::of_bytes(&bytes);
    fs::write(folder.join(GGUF), bytes).map_err(Error::io(folder))?;
    let manifest =
        engine::write_metadata(folder, &adapter.recipe, &source.contents, sha256, &Files::default(), None)?;
    source.confirm_unchanged()?;
    engine::install(folder, manifest, &adapter.recipe.id(), state)
}
