//! The weights that Enginery put into the Hub's cache. `gc` removes no others.

use std::fs;
use std::path::{Path, PathBuf};

use enginery_model::digest;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::host;
use crate::state::{State, write_whole};

#[derive(Clone)]
pub struct Ledger(PathBuf);

#[derive(Serialize, Deserialize)]
pub struct Fetched {
    pub blob: PathBuf,
    pub digest: String,
    /// As `owner/name/file`.
    pub label: String,
    /// If the file's is another, some other program has replaced it.
    stamp: String,
}

impl Ledger {
    pub fn new(state: &State) -> Self {
        Self(state.path().join("fetched"))
    }

    /// Without the note, the file is only kept for longer.
    pub(super) fn add(&self, blob: &Path, digest: &str, label: String) {
        if let Ok(stamp) = host::stamp(blob) {
            let note =
                serde_json::to_vec(&Fetched { blob: blob.into(), digest: digest.into(), label, stamp });
            let _ = note.map(|note| write_whole(&self.note(blob), &note));
        }
    }

    /// The file is the user's from now on.
    pub fn disown(&self, blob: &Path) {
        let _ = fs::remove_file(self.note(blob));
    }

    pub fn files(&self) -> Vec<Fetched> {
        let notes = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let all =
            notes.filter_map(|note| serde_json::from_slice::<Fetched>(&fs::read(note.path()).ok()?).ok());
        all.filter(|file| host::stamp(&file.blob).is_ok_and(|stamp| stamp == file.stamp)).collect()
    }

    /// With its links, which other clients would take for a damaged cache.
    pub fn remove(&self, file: &Fetched) -> Result<()> {
        let snapshots = file.blob.ancestors().nth(2).unwrap_or(&file.blob).join("snapshots");
        for link in walkdir::WalkDir::new(snapshots)
            .max_depth(2)
            .into_iter()
            .flatten()
            .map(walkdir::DirEntry::into_path)
        {
            if link.read_link().is_ok_and(|target| target.file_name() == file.blob.file_name()) {
                fs::remove_file(&link).map_err(Error::io(&link))?;
            }
        }
        fs::remove_file(&file.blob).map_err(Error::io(&file.blob))?;
        self.disown(&file.blob);
        Ok(())
    }

    fn note(&self, blob: &Path) -> PathBuf {
        self.0.join(digest::of_bytes(blob.as_os_str().as_encoded_bytes()))
    }
}
