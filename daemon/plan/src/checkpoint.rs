//! What is known of a checkpoint or an adapter before its weights are fetched.

use std::path::PathBuf;

use enginery_artifact::HubPin;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_model::WeightsMetadata;
use enginery_spec::Origin;
use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub struct CheckpointMetadata {
    /// The files that the build uses. Weights from the Hub are added once they are fetched.
    pub parts: WeightsMetadata,
    /// Set for a checkpoint on the Hub. It lists only the files that the build uses.
    pub pin: Option<HubPin>,
    /// Set for a local checkpoint.
    pub folder: Option<StampedFolder>,
    /// The size of the weights that are not in the cache yet.
    pub missing_bytes: u64,
}

impl CheckpointMetadata {
    /// Returns the size of everything that comes from the Hub.
    pub fn download_bytes(&self) -> u64 {
        self.pin.iter().flat_map(|pin| pin.files.values()).map(|entry| entry.size).sum()
    }

    pub fn confirm_unchanged(&self) -> Result<()> {
        match &self.folder {
            Some(folder) => folder.confirm_unchanged(),
            None => Ok(()),
        }
    }
}

/// The folder of a local checkpoint, with the stamp that its files had when the build began. The stamp changes when the
/// files do.
#[derive(Clone, Serialize, Deserialize)]
pub struct StampedFolder {
    pub path: PathBuf,
    /// The spec's `file`, which picks one model out of the folder.
    pub file: Option<String>,
    pub stamp: String,
}

impl StampedFolder {
    pub fn confirm_unchanged(&self) -> Result<()> {
        if Origin::stamp(&self.path, self.file.as_deref()) == self.stamp {
            return Ok(());
        }
        let message = format!("the files in {} changed during the build", self.path.display());
        Err(Error::new(ErrorClass::Retry, message, "build again once they are complete"))
    }
}
