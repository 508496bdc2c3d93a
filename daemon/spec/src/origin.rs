//! Where a checkpoint comes from: the Hub, a local folder or a pinned engine.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use enginery_base::engine_files::{MANIFEST, REPORT};
use enginery_base::host;
use enginery_model::files::{FolderKind, GGUF, is_weights};
use enginery_model::{Files, digest};
use serde::{Deserialize, Serialize};

/// Where a job's model, an adapter or a reference comes from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Hub {
        repo: String,
        revision: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        file: Option<String>,
    },
    /// A local folder that holds a checkpoint, or an engine that was built elsewhere.
    Folder {
        path: PathBuf,
        /// A digest that changes whenever a file that a build would read changes.
        stamp: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        file: Option<String>,
    },
    Engine(EnginePin),
}

/// Names the exact bytes of an engine, as `ID@DIGEST`. The id alone is not enough, because one recipe may give other
/// bytes on another processor.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EnginePin {
    pub id: String,
    /// The SHA-256 of the manifest, which in turn lists the SHA-256 of every other file.
    pub digest: String,
}

impl Origin {
    pub fn hub(repo: &str, revision: Option<&str>, file: Option<&str>) -> Self {
        Self::Hub {
            repo: repo.into(),
            revision: revision.unwrap_or("main").into(),
            file: file.map(String::from),
        }
    }

    pub fn folder(path: PathBuf, file: Option<&str>) -> Self {
        Self::Folder { stamp: Self::stamp(&path, file), path, file: file.map(String::from) }
    }

    /// Returns the file within the checkpoint that the spec names, as with `model.file`.
    pub fn file(&self) -> Option<&str> {
        match self {
            Self::Hub { file, .. } | Self::Folder { file, .. } => file.as_deref(),
            Self::Engine(_) => None,
        }
    }

    /// Returns a digest of the metadata of the files that a build would read, so that it changes when they do.
    pub fn stamp(folder: &Path, file: Option<&str>) -> String {
        let mut stamps = Vec::new();
        for (name, path) in Self::used_files(folder, file).0 {
            stamps.push((name, host::file_stamp(&path).ok()));
        }
        digest::of_value(&stamps)
    }

    /// Returns the files in a local folder that a build would read.
    pub fn used_files(folder: &Path, file: Option<&str>) -> Files {
        let folder_files = Files::in_folder_and_beside(folder, file).unwrap_or_default();
        let mut used_names = FolderKind::model(file).candidates(&folder_files.names());
        if may_be_engine(&folder_files) {
            used_names.extend([GGUF, MANIFEST, REPORT]);
        }
        let mut used_files = folder_files.0.clone();
        used_files.retain(|name, _| used_names.contains(&name.as_str()));
        Files(used_files)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hub { repo, revision, .. } if revision == "main" => f.write_str(repo)?,
            Self::Hub { repo, revision, .. } => write!(f, "{repo}@{revision}")?,
            Self::Folder { path, .. } => write!(f, "{}", path.display())?,
            Self::Engine(pin) => write!(f, "{pin}")?,
        }
        if let Some(file) = self.file() {
            write!(f, "/{file}")?;
        }
        Ok(())
    }
}

impl FromStr for EnginePin {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let text = text.to_ascii_lowercase();
        let (id, digest) = text.split_once('@').ok_or(())?;
        let digest = digest.strip_prefix("sha256:").unwrap_or(digest);
        if !digest::is_hex(id, &[16]) || !digest::is_hex(digest, &[64]) {
            return Err(());
        }
        Ok(Self { id: id.into(), digest: digest.into() })
    }
}

impl fmt::Display for EnginePin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.id, self.digest)
    }
}

/// The prefix that marks a repository id as a dataset's, as in the Hub's URLs. No model's id can start with it.
pub const DATASET_PREFIX: &str = "datasets/";

/// Whether the folder's manifest and report can matter to a build. A checkpoint may have a manifest of another tool.
fn may_be_engine(files: &Files) -> bool {
    let has_other_weights = files.0.keys().any(|name| is_weights(name) && name != GGUF);
    let has_recipe = || files.object(MANIFEST).is_ok_and(|manifest| manifest.contains_key("recipe"));
    files.has(MANIFEST) && (!has_other_weights || has_recipe())
}
