//! A revision on the Hub, pinned to the digests of its files.

use std::collections::BTreeMap;

use enginery_spec::Origin;
use serde::{Deserialize, Serialize};

/// A revision of a repository, pinned to the digests of the files that a build may read.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HubPin {
    pub repo: String,
    pub revision: String,
    pub commit: String,
    pub files: BTreeMap<String, PinnedFile>,
    /// The spec's `model.file`, for which the files were chosen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    /// The version of the rule by which the files were chosen. A pin of an older one may lack some.
    #[serde(default)]
    pub selection: u32,
}

impl HubPin {
    /// Returns the key under which a job keeps this pin.
    pub fn origin(&self) -> String {
        Origin::hub(&self.repo, Some(&self.revision), self.file.as_deref()).to_string()
    }

    /// Whether `other` has the same commit and all of these files.
    pub fn is_part_of(&self, other: &Self) -> bool {
        self.commit == other.commit
            && self.files.iter().all(|(name, file)| other.files.get(name) == Some(file))
    }

    /// Keeps only the files of the published engine in `folder`.
    pub fn restricted_to(mut self, folder: &str) -> Self {
        self.files.retain(|name, _| name.starts_with(folder));
        self
    }
}

/// One file of a pinned revision.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PinnedFile {
    pub size: u64,
    /// This is the SHA-256 of a large file, and git's blob id of a small one.
    pub digest: String,
}
