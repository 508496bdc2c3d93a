//! Makes an engine's folder, straight from the source or by way of a calibration.

mod calibrated;
mod export_files;
mod lock;
mod search;
mod staged;

use std::fs;

use enginery_artifact::engine::{self, Manifest};
use enginery_artifact::{EngineKind, RoundingRecipe};
use enginery_base::error::Result;
use enginery_base::state::StateFolder;
use enginery_gate::{GateSetup, ProgressObserver};
use enginery_model::Checkpoint;

use self::calibrated::CalibratedCompiler;
pub use self::export_files::write_text_files;
use self::lock::lock_folder;
use self::staged::EngineWriter;
use super::opened::{OpenSource, OpenWeights};

/// Compiles the source's recipe into the state folder. With `weights: auto`, candidates are gated as `setup` says.
pub fn compile_engine(
    opened: &OpenSource,
    state: &StateFolder,
    setup: GateSetup,
    observer: &mut dyn ProgressObserver,
) -> Result<Manifest> {
    let writer = EngineWriter { opened, state };
    let source = opened.source;
    if let (Some(rounding), Some(checkpoint)) = (&source.recipe.rounding, opened.checkpoint()) {
        return compile_calibrated(&writer, checkpoint, rounding, setup, observer);
    }
    observer.step("compile");
    let staged = match (&opened.weights, source.recipe.kind()) {
        (OpenWeights::ReadyGguf(parts), _) => writer.copy_ready_gguf(parts, observer)?,
        (OpenWeights::Checkpoint(checkpoint), EngineKind::Embedded) => {
            writer.write_gguf(checkpoint, observer)?
        }
        (OpenWeights::Checkpoint(checkpoint), EngineKind::Export(export)) => {
            export_files::write_export(&writer, export, checkpoint, None, &source.contents, observer)?
        }
    };
    writer.install(staged)
}

/// The calibration keeps its work in a folder of the cache, so that a build that was interrupted can resume.
fn compile_calibrated(
    writer: &EngineWriter,
    checkpoint: &Checkpoint,
    rounding: &RoundingRecipe,
    setup: GateSetup,
    observer: &mut dyn ProgressObserver,
) -> Result<Manifest> {
    let source = writer.opened.source;
    let id = source.recipe.id();
    observer.step(if rounding.goal.is_some() { "survey" } else { "calibrate" });
    let work_folder = writer.state.cache("calibration").join(&id);
    let _lock = lock_folder(&work_folder)?;
    // Another job with the same recipe may have finished while this one waited for the lock.
    let result = engine::verify(&writer.state.engine(&id), None).or_else(|_| {
        let windows: Vec<&[u32]> = source.windows.iter().map(Vec::as_slice).collect();
        let compiler =
            CalibratedCompiler { writer, checkpoint, rounding, windows: &windows, work_folder: &work_folder };
        let staged = match (source.recipe.kind(), &rounding.goal) {
            (EngineKind::Export(export), _) => compiler.write_export(export, observer)?,
            (EngineKind::Embedded, None) => compiler.write_gguf(&source.recipe.types, None, observer)?,
            (EngineKind::Embedded, Some(goal)) => search::compile_for_goal(&compiler, goal, setup, observer)?,
        };
        writer.install(staged)
    });
    if result.is_ok() || source.confirm_unchanged().is_err() {
        // The saved work is of no further use once the engine exists or the checkpoint has changed. `gc` removes what
        // cannot be removed now.
        let _ = fs::remove_dir_all(&work_folder);
    }
    result
}
