//! The metadata of a model that a plan starts from.

use enginery_artifact::HubPin;
use enginery_base::error::Result;
use enginery_model::Files;

use crate::checkpoint::CheckpointMetadata;
use crate::prebuilt::Prebuilt;
use crate::sources::Sources;

pub enum PlanInput {
    /// Checkpoints, or a ready GGUF, that the build makes an engine of.
    Sources(Box<Sources>),
    /// An engine that was built elsewhere.
    Prebuilt(Box<Prebuilt>),
}

impl PlanInput {
    /// Returns all checkpoints and adapters, with the model first.
    pub fn checkpoints(&self) -> Vec<&CheckpointMetadata> {
        match self {
            Self::Sources(sources) => sources.all(),
            Self::Prebuilt(_) => Vec::new(),
        }
    }

    /// Returns the model's own checkpoint.
    pub fn checkpoint(&self) -> Option<&CheckpointMetadata> {
        match self {
            Self::Sources(sources) => Some(&sources.model),
            Self::Prebuilt(_) => None,
        }
    }

    pub(crate) fn prebuilt(&self) -> Option<&Prebuilt> {
        match self {
            Self::Sources(_) => None,
            Self::Prebuilt(prebuilt) => Some(prebuilt),
        }
    }

    pub(crate) fn model_files(&self) -> &Files {
        match self {
            Self::Sources(sources) => &sources.model.parts.files,
            Self::Prebuilt(prebuilt) => &prebuilt.files,
        }
    }

    /// Returns the pin (the commit and the files' digests) of everything that comes from the Hub.
    pub fn pins(&self) -> Vec<HubPin> {
        match self {
            Self::Sources(sources) => sources.pins(),
            Self::Prebuilt(prebuilt) => prebuilt.hub_pin.iter().cloned().collect(),
        }
    }

    /// Fails if a local checkpoint has changed since its metadata was read.
    pub fn confirm_unchanged(&self) -> Result<()> {
        self.checkpoints().into_iter().try_for_each(CheckpointMetadata::confirm_unchanged)
    }
}
