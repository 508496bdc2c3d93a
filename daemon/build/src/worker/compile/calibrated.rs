//! Calibrates a checkpoint on a text, and writes an engine from the result.

use std::collections::HashMap;
use std::path::Path;

use enginery_artifact::export::ExportRecipe;
use enginery_artifact::{EngineContents, RoundingRecipe};
use enginery_base::error::Result;
use enginery_compiler::calibrate::{
    Calibration, CalibrationFindings, Method, QuantizationLosses, WorkFolder,
};
use enginery_compiler::gguf::{QuantizableTensor, TiledWeights, TypeOverrides};
use enginery_compiler::quantize::QuantTarget;
use enginery_compiler::{Format, allocate};
use enginery_gate::ProgressObserver;
use enginery_model::files::GGUF;
use enginery_model::{Checkpoint, Role, Storage, Weights, digest};

use super::export_files::write_export;
use super::lock::lock_folder;
use super::staged::{EngineWriter, StagedEngine};
use crate::worker::progress::log;

/// The sensitivity analysis counts its progress in this many steps for each block.
const SENSITIVITY_STEPS_PER_BLOCK: u64 = 4;

pub struct CalibratedCompiler<'a> {
    pub writer: &'a EngineWriter<'a>,
    pub checkpoint: &'a Checkpoint,
    pub rounding: &'a RoundingRecipe,
    /// The token ids of the calibration text.
    pub windows: &'a [&'a [u32]],
    /// The folder in the cache that keeps the finished layers.
    pub work_folder: &'a Path,
}

impl CalibratedCompiler<'_> {
    /// Estimates what each matrix would lose in each type. The result stays in the cache, since it does not depend on
    /// the size or the limits that `weights: auto` aims at.
    pub fn measure_sensitivity(&self, observer: &mut dyn ProgressObserver) -> Result<QuantizationLosses> {
        let recipe = &self.writer.opened.source.recipe;
        let RoundingRecipe { method, text, .. } = self.rounding;
        let key = digest::of_value(&(recipe.version, recipe.weights_id(&recipe.files), method, text));
        let folder = self.work_folder.with_file_name(format!("survey-{key:.16}"));
        let _lock = lock_folder(&folder)?;
        let work = self.open_work(&folder)?;
        let total_steps = SENSITIVITY_STEPS_PER_BLOCK * self.checkpoint.description().blocks().count() as u64;
        let mut progress = |done| observer.progress(done as u64, total_steps);
        Ok(self.calibration(&work).measure_sensitivity(&allocate::candidate_formats(), &mut progress)?)
    }

    pub fn write_export(
        &self,
        export: &ExportRecipe,
        observer: &mut dyn ProgressObserver,
    ) -> Result<StagedEngine> {
        let work = self.open_work(self.work_folder)?;
        let forms = export.artifact.forms(self.checkpoint.description());
        let notes = self.run_calibration(self.calibration(&work), &forms, observer)?;
        let mut contents = self.writer.opened.source.contents.clone();
        contents.quantization = Some(self.writer.quantization_summary(notes.warnings()));
        write_export(self.writer, export, self.checkpoint, Some((&work, &notes)), &contents, observer)
    }

    /// `types` overrides the recipe's precision for some tensors. `losses` go into the manifest.
    pub fn write_gguf(
        &self,
        types: &TypeOverrides,
        losses: Option<&QuantizationLosses>,
        observer: &mut dyn ProgressObserver,
    ) -> Result<StagedEngine> {
        let blueprint = self.writer.blueprint(self.checkpoint, types)?;
        let matrices = blueprint.quantizable_tensors();
        let work = self.open_work(&self.work_folder.join(digest::of_value(types)))?;
        let tiled = TiledWeights::new(self.checkpoint);
        let mut calibration = Calibration { weights: &tiled, ..self.calibration(&work) };
        if self.rounding.method == Method::Rtn {
            // Rounding to nearest needs no calibration text. The recipe has one only for the sensitivity analysis.
            calibration.windows = &[];
        }
        let notes = self.run_calibration(calibration, &self.forms(&matrices, types), observer)?;

        let staging = self.writer.state.create_staging()?;
        let mut progress = |done| observer.progress(done, blueprint.bytes());
        let sha256 = blueprint.write(
            self.checkpoint,
            Some(&work),
            &staging.folder.path().join(GGUF),
            &mut progress,
        )?;

        let mut contents = EngineContents::from_blueprint(
            self.checkpoint.description(),
            self.writer.precision(),
            types,
            &blueprint,
        );
        // The manifest lists the tensors only if their types are mixed.
        let listed_stacks: &[QuantizableTensor] = if types.is_empty() { &[] } else { &matrices };
        let summary = self.writer.quantization_summary(notes.warnings());
        contents.quantization = Some(summary.with_tensors(listed_stacks, losses));
        self.writer.complete(staging, &contents, sha256)
    }

    /// Opens the folder for a calibration's results. They are saved only while the local checkpoints are unchanged.
    fn open_work(&self, folder: &Path) -> Result<WorkFolder> {
        let sources = self.writer.opened.source.folders.clone();
        Ok(WorkFolder::open(folder, move || sources.iter().all(|source| source.confirm_unchanged().is_ok()))?)
    }

    fn calibration<'a>(&'a self, work: &'a WorkFolder) -> Calibration<'a> {
        Calibration {
            weights: self.checkpoint,
            method: self.rounding.method,
            alpha: self.rounding.alpha.unwrap_or_default(),
            corrects_drift: self.rounding.corrects_drift,
            windows: self.windows,
            work,
        }
    }

    /// Calibrates all layers, and then begins the step `compile`.
    fn run_calibration(
        &self,
        calibration: Calibration,
        forms: &HashMap<Role, QuantTarget>,
        observer: &mut dyn ProgressObserver,
    ) -> Result<CalibrationFindings> {
        let layers = self.checkpoint.description().layers.len();
        let mut is_first_report = true;
        let notes = calibration.run(forms, &mut |layer| {
            if is_first_report && layer > 0 {
                log(format!("the calibration resumes after {layer} of {layers} layers"));
            }
            is_first_report = false;
            observer.progress(layer as u64, layers as u64);
        })?;
        for warning in notes.warnings() {
            log(format!("warning: {warning}"));
        }
        observer.step("compile");
        Ok(notes)
    }

    /// Returns what each matrix is rounded to, by its role, which says which weight of the model it is. The spec's own
    /// groups or channels (`plain`) apply only to the layers' matrices that have no entry in `types`. A matrix that stays
    /// MXFP4 is left out, and so is written as it is stored.
    fn forms(&self, matrices: &[QuantizableTensor], types: &TypeOverrides) -> HashMap<Role, QuantTarget> {
        let mut forms = HashMap::new();
        for matrix in matrices {
            let takes_plain_groups = matrix.roles[0].layer().is_some() && !types.contains_key(&matrix.name);
            let plain = match self.rounding.plain {
                Some(plain) if takes_plain_groups && plain.ggml_format() == Some(matrix.format) => {
                    Some(plain)
                }
                _ => None,
            };
            for role in &matrix.roles {
                let is_kept =
                    matrix.format == Format::Mxfp4 && self.checkpoint.storage(*role) == Storage::Mxfp4;
                if !is_kept {
                    forms.insert(*role, QuantTarget { format: matrix.format, plain });
                }
            }
        }
        forms
    }
}
