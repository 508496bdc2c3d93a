//! The weights that Enginery put into the Hub's cache. `gc` removes no others.

use std::fs;
use std::path::{Path, PathBuf};

use enginery_base::error::{Error, Result};
use enginery_base::host;
use enginery_base::state::{State, open_lock, write_whole};
use enginery_model::digest;
use serde::{Deserialize, Serialize};

use crate::cache::Repo;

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
    /// Of a download that has not ended, in place of a stamp. Whoever adds to the file holds it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lock: Option<PathBuf>,
}

impl Fetched {
    pub fn repo(&self) -> Repo {
        Repo::of_blob(&self.blob)
    }

    fn is_ours(&self) -> bool {
        match &self.lock {
            None => host::stamp(&self.blob).is_ok_and(|stamp| stamp == self.stamp),
            Some(lock) => self.blob.exists() && open_lock(lock).is_ok_and(|lock| lock.try_lock().is_ok()),
        }
    }
}

impl Ledger {
    pub fn new(state: &State) -> Self {
        Self(state.path().join("fetched"))
    }

    pub(super) fn add(&self, blob: &Path, digest: &str, label: String) {
        if let Ok(stamp) = host::stamp(blob) {
            // Without the note, the file is only kept for longer.
            let _ =
                self.write(Fetched { blob: blob.into(), digest: digest.into(), label, stamp, lock: None });
        }
    }

    /// A download that is cut off may never be wanted again.
    pub(super) fn begin(&self, partial: &Path, lock: PathBuf, digest: &str, label: &str) {
        // A plan makes no state folder.
        if !self.0.with_file_name("").exists() {
            return;
        }
        let (label, stamp) = (format!("{label} (a part)"), String::new());
        let _ = self.write(Fetched {
            blob: partial.into(),
            digest: digest.into(),
            label,
            stamp,
            lock: Some(lock),
        });
    }

    fn write(&self, file: Fetched) -> Option<()> {
        write_whole(&self.note(&file.blob), &serde_json::to_vec(&file).ok()?).ok()
    }

    /// The file is the user's from now on.
    pub fn disown(&self, blob: &Path) {
        let _ = fs::remove_file(self.note(blob));
    }

    pub fn files(&self) -> Vec<Fetched> {
        let notes = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let all =
            notes.filter_map(|note| serde_json::from_slice::<Fetched>(&fs::read(note.path()).ok()?).ok());
        all.filter(Fetched::is_ours).collect()
    }

    /// With its links, which other clients would take for a damaged cache.
    pub fn remove(&self, file: &Fetched) -> Result<()> {
        let snapshots = file.repo().snapshots();
        for link in walkdir::WalkDir::new(snapshots).into_iter().flatten().map(walkdir::DirEntry::into_path) {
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
