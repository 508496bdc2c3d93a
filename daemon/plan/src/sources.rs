//! All the checkpoints that a build reads: the model, its adapters and its reference.

use std::collections::BTreeMap;

use enginery_artifact::HubPin;
use enginery_compiler::calibrate::CalibrationSample;
use enginery_model::{Files, ModelChanges};

use crate::checkpoint::CheckpointMetadata;

pub struct Sources {
    pub model: CheckpointMetadata,
    /// The adapters that are merged into the model, and the overrides of its config.
    pub changes: ModelChanges<CheckpointMetadata>,
    /// The spec's `validate.reference`.
    pub reference: Option<CheckpointMetadata>,
    /// The spec's `serve.adapters`, which are served beside the engine and not merged.
    pub adapters: BTreeMap<String, CheckpointMetadata>,
    pub dataset: Option<CalibrationDataset>,
}

/// A calibration file on the Hub. The recipe depends on its text, so it is fetched before planning.
pub struct CalibrationDataset {
    pub pin: HubPin,
    pub samples: Vec<CalibrationSample>,
}

impl Sources {
    pub fn pins(&self) -> Vec<HubPin> {
        let mut pins: Vec<HubPin> =
            self.all().into_iter().filter_map(|checkpoint| checkpoint.pin.clone()).collect();
        if let Some(dataset) = &self.dataset {
            pins.push(dataset.pin.clone());
        }
        pins
    }

    /// Returns the model, the merged adapters, the reference and the served adapters, in this order.
    pub fn all(&self) -> Vec<&CheckpointMetadata> {
        let mut checkpoints = vec![&self.model];
        checkpoints.extend(self.changes.adapters());
        checkpoints.extend(&self.reference);
        checkpoints.extend(self.adapters.values());
        checkpoints
    }

    pub fn all_mut(&mut self) -> Vec<&mut CheckpointMetadata> {
        let mut checkpoints = vec![&mut self.model];
        checkpoints.extend(self.changes.adapters_mut());
        checkpoints.extend(&mut self.reference);
        checkpoints.extend(self.adapters.values_mut());
        checkpoints
    }

    /// Returns the changes, with each merged adapter replaced by its files.
    pub fn merged_adapter_files(&self) -> ModelChanges<Files> {
        self.changes.with_adapters(self.changes.adapters().map(|adapter| adapter.parts.files.clone()))
    }

    /// Returns the model's files, with the tokenizer and the chat template of a merged adapter that has its own.
    pub(crate) fn engine_text_files(&self) -> Files {
        self.model
            .parts
            .files
            .with_adapter_text_files(self.changes.adapters().map(|adapter| &adapter.parts.files))
    }
}
