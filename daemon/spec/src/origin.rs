use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use enginery_base::engine_files::{MANIFEST, REPORT};
use enginery_base::error::Result;
use enginery_base::host;
use enginery_model::files::{GGUF, Wanted, is_weights};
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
    /// Of a checkpoint, or of an engine that was built elsewhere.
    Folder {
        path: PathBuf,
        stamp: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        file: Option<String>,
    },
    Engine(EnginePin),
}

/// `ID@DIGEST`. One recipe may give other bytes on another processor, so the id alone would not do.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EnginePin {
    pub id: String,
    /// The SHA-256 of the manifest, which holds that of every other file.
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

    /// The spec's `model.file`.
    pub fn file(&self) -> Option<&str> {
        match self {
            Self::Hub { file, .. } | Self::Folder { file, .. } => file.as_deref(),
            Self::Engine(_) => None,
        }
    }

    /// Changes when a file that a build would read does.
    pub fn stamp(folder: &Path, file: Option<&str>) -> String {
        let found = Self::used_files(folder, file).0.into_iter();
        digest::of_value(&found.map(|(name, path)| (name, host::stamp(&path).ok())).collect::<Vec<_>>())
    }

    pub fn used_files(folder: &Path, file: Option<&str>) -> Files {
        let all = Files::around(folder, file).unwrap_or_default();
        let mut used = Wanted::model(file).candidates(&all.names());
        if may_be_engine(&all) {
            used.extend([GGUF, MANIFEST, REPORT]);
        }
        Files(all.0.clone().into_iter().filter(|(name, _)| used.contains(&name.as_str())).collect())
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hub { repo, revision, .. } if revision == "main" => f.write_str(repo),
            Self::Hub { repo, revision, .. } => write!(f, "{repo}@{revision}"),
            Self::Folder { path, .. } => write!(f, "{}", path.display()),
            Self::Engine(pin) => write!(f, "{pin}"),
        }?;
        self.file().iter().try_for_each(|file| write!(f, "/{file}"))
    }
}

impl FromStr for EnginePin {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let text = text.to_ascii_lowercase();
        let (id, digest) = text.split_once('@').ok_or(())?;
        let digest = digest.strip_prefix("sha256:").unwrap_or(digest);
        let valid = digest::is_hex(id, &[16]) && digest::is_hex(digest, &[64]);
        valid.then(|| Self { id: id.into(), digest: digest.into() }).ok_or(())
    }
}

impl fmt::Display for EnginePin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.id, self.digest)
    }
}

/// Before the id of a dataset, as in its address. No model's id can start so.
pub const DATASETS: &str = "datasets/";

/// Whether the folder's manifest and report can matter to a build. A checkpoint may have a manifest of another tool.
fn may_be_engine(files: &Files) -> bool {
    let has_other_weights = files.0.keys().any(|name| is_weights(name) && name != GGUF);
    let has_recipe = || files.object(MANIFEST).is_ok_and(|manifest| manifest.contains_key("recipe"));
    files.has(MANIFEST) && (!has_other_weights || has_recipe())
}
