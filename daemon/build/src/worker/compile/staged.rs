//! Writes a GGUF engine into a staging folder, and installs a staged engine in the state folder.

use enginery_artifact::engine::{self, Manifest};
use enginery_artifact::{EngineContents, QuantizationReport};
use enginery_base::error::Result;
use enginery_base::state::{Staging, StateFolder};
use enginery_compiler::Precision;
use enginery_compiler::gguf::{Blueprint, PrebuiltGguf, TypeOverrides};
use enginery_gate::ProgressObserver;
use enginery_model::files::GGUF;
use enginery_model::text::TextProcessor;
use enginery_model::{Checkpoint, Weights, WeightsMetadata};
use enginery_plan::ready_gguf;

use crate::worker::opened::OpenSource;

/// A complete engine that has no name in the state folder yet. Dropping it removes its files.
pub struct StagedEngine {
    pub staging: Staging,
    pub manifest: Manifest,
}

pub struct EngineWriter<'a> {
    pub opened: &'a OpenSource<'a>,
    pub state: &'a StateFolder,
}

impl EngineWriter<'_> {
    /// Rounds each weight to the nearest value of its type, without a calibration.
    pub fn write_gguf(
        &self,
        checkpoint: &Checkpoint,
        observer: &mut dyn ProgressObserver,
    ) -> Result<StagedEngine> {
        let source = self.opened.source;
        let staging = self.state.create_staging()?;
        let blueprint = self.blueprint(checkpoint, &source.recipe.types)?;
        let mut contents = source.contents.clone();
        if !source.recipe.types.is_empty() {
            contents.quantization = Some(
                self.quantization_summary(Vec::new()).with_tensors(&blueprint.quantizable_tensors(), None),
            );
        }
        let mut progress = |done| observer.progress(done, source.contents.bytes);
        let sha256 = blueprint.write(checkpoint, None, &staging.folder.path().join(GGUF), &mut progress)?;
        self.complete(staging, &contents, sha256)
    }

    /// Copies a ready GGUF, and joins its parts into one file.
    pub fn copy_ready_gguf(
        &self,
        parts: &WeightsMetadata,
        observer: &mut dyn ProgressObserver,
    ) -> Result<StagedEngine> {
        let source = self.opened.source;
        let staging = self.state.create_staging()?;
        let part_paths: Vec<_> =
            parts.headers.iter().map(|header| source.files.0[&header.file].as_path()).collect();
        let mut progress = |done| observer.progress(done, source.contents.bytes);
        let path = staging.folder.path().join(GGUF);
        let sha256 = PrebuiltGguf(ready_gguf::tables(parts)).write(&part_paths, &path, &mut progress)?;
        self.complete(staging, &source.contents, sha256)
    }

    pub fn blueprint(&self, checkpoint: &Checkpoint, types: &TypeOverrides) -> Result<Blueprint> {
        let storage = |role| checkpoint.storage(role);
        Ok(Blueprint::with_overrides(
            checkpoint.description(),
            self.text(),
            self.precision(),
            types,
            &storage,
        )?)
    }

    pub fn text(&self) -> &TextProcessor {
        self.opened.text.as_ref().expect("a checkpoint has a tokenizer")
    }

    pub fn precision(&self) -> Precision {
        self.opened.source.recipe.precision.expect("the recipe of a compiled GGUF has a precision")
    }

    /// Describes the quantization for the manifest, without its tensors yet.
    pub fn quantization_summary(&self, warnings: Vec<String>) -> QuantizationReport {
        let source = self.opened.source;
        let tokens = source.windows.iter().map(Vec::len).sum();
        QuantizationReport {
            method: source.recipe.method(),
            tokens,
            warnings,
            tensors: Vec::new(),
            layers: Vec::new(),
        }
    }

    /// Adds the small files and the manifest to a folder that holds the GGUF with this digest.
    pub fn complete(
        &self,
        staging: Staging,
        contents: &EngineContents,
        sha256: String,
    ) -> Result<StagedEngine> {
        let OpenSource { source, companions, template, .. } = self.opened;
        let folder = staging.folder.path();
        let manifest = engine::write_metadata(
            folder,
            &source.recipe,
            contents,
            sha256,
            companions,
            template.as_deref(),
        )?;
        Ok(StagedEngine { staging, manifest })
    }

    /// Moves the engine to its id in the state folder.
    pub fn install(&self, staged: StagedEngine) -> Result<Manifest> {
        let source = self.opened.source;
        source.confirm_unchanged()?;
        engine::install(staged.staging.folder.path(), staged.manifest, &source.recipe.id(), self.state)
    }
}
