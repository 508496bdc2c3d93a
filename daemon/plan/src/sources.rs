//! All the checkpoints that a build reads: the model, its adapters and its reference.

use std::collections::BTreeMap;

use enginery_artifact::Pin;
use enginery_base::error::Error;
use enginery_compiler::calibrate::Sample;
use enginery_model::{Changes, Files};

use crate::checkpoint::Checkpoint;

pub struct Sources {
    pub model: Checkpoint,
    pub changes: Changes<Checkpoint>,
    pub reference: Option<Checkpoint>,
    /// `serve.adapters`.
    pub adapters: BTreeMap<String, Checkpoint>,
    /// A calibration file on the Hub. It shapes the recipe, so a plan fetches it.
    pub dataset: Option<(Pin, Vec<Sample>)>,
}

/// Says which key an error is about.
pub fn within(key: &str) -> impl Fn(Error) -> Error {
    move |mut error| {
        for problem in error.problems.iter_mut().filter(|problem| !problem.message.contains(key)) {
            problem.message = format!("`{key}`: {}", problem.message);
        }
        error
    }
}

impl Sources {
    pub fn pins(&self) -> Vec<Pin> {
        let pins = self.all().into_iter().filter_map(|checkpoint| checkpoint.pin.clone());
        pins.chain(self.dataset.iter().map(|(pin, _)| pin.clone())).collect()
    }

    pub fn all(&self) -> Vec<&Checkpoint> {
        [&self.model]
            .into_iter()
            .chain(self.changes.adapters())
            .chain(&self.reference)
            .chain(self.adapters.values())
            .collect()
    }

    pub fn all_mut(&mut self) -> Vec<&mut Checkpoint> {
        [&mut self.model]
            .into_iter()
            .chain(self.changes.adapters_mut())
            .chain(&mut self.reference)
            .chain(self.adapters.values_mut())
            .collect()
    }

    pub fn adapter_files(&self) -> Changes<Files> {
        self.changes.with(self.changes.adapters().map(|adapter| adapter.parts.files.clone()))
    }
}
