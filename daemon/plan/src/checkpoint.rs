//! What is known of a checkpoint or an adapter before its weights are fetched.

use std::path::{Path, PathBuf};

use enginery_artifact::Pin;
use enginery_base::error::{Class, Error, Result};
use enginery_model::Parts;
use enginery_spec::Origin;
use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub struct Checkpoint {
    /// The files that are used. Weights from the Hub join them when they are fetched.
    pub parts: Parts,
    /// With only the files that are used.
    pub pin: Option<Pin>,
    pub folder: Option<Folder>,
    /// The size of the weights that the cache lacks.
    pub missing_bytes: u64,
}

/// A local checkpoint, as it was when the build began.
#[derive(Clone, Serialize, Deserialize)]
pub struct Folder {
    pub path: PathBuf,
    pub file: Option<String>,
    pub stamp: String,
}

impl Folder {
    pub fn confirm_unchanged(&self) -> Result<()> {
        if Origin::stamp(&self.path, self.file.as_deref()) == self.stamp {
            Ok(())
        } else {
            Err(changed_meanwhile(&self.path))
        }
    }
}

fn changed_meanwhile(folder: &Path) -> Error {
    let message = format!("the files in {} changed during the build", folder.display());
    Error::new(Class::Retry, message, "build again once they are complete")
}

impl Checkpoint {
    /// The size of all that comes from the Hub.
    pub fn download_bytes(&self) -> u64 {
        self.pin.iter().flat_map(|pin| pin.files.values()).map(|entry| entry.size).sum()
    }

    pub fn confirm_unchanged(&self) -> Result<()> {
        self.folder.as_ref().map_or(Ok(()), Folder::confirm_unchanged)
    }
}
