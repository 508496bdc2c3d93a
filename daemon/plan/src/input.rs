//! The facts about a model that a plan starts from.

use enginery_artifact::Pin;
use enginery_base::error::Result;

use crate::checkpoint::Checkpoint;
use crate::prebuilt::Prebuilt;
use crate::sources::Sources;

/// What a build starts from.
pub enum Input {
    Sources(Box<Sources>),
    Prebuilt(Box<Prebuilt>),
}

impl Input {
    /// The model's own comes first.
    pub fn checkpoints(&self) -> Vec<&Checkpoint> {
        match self {
            Self::Sources(sources) => sources.all(),
            Self::Prebuilt(_) => Vec::new(),
        }
    }

    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoints().first().copied()
    }

    pub fn pins(&self) -> Vec<Pin> {
        match self {
            Self::Sources(sources) => sources.pins(),
            Self::Prebuilt(prebuilt) => prebuilt.on_hub.clone().into_iter().collect(),
        }
    }

    pub fn confirm_unchanged(&self) -> Result<()> {
        self.checkpoints().into_iter().try_for_each(Checkpoint::confirm_unchanged)
    }
}
