//! Records the weights that Enginery put into the Hub's cache. The cache is shared, so `gc` removes no other files.

use std::fs;
use std::path::{Path, PathBuf};

use enginery_base::error::{Error, Result};
use enginery_base::host;
use enginery_base::state::{StateFolder, open_lock_file, write_atomically};
use enginery_model::digest;
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::cache::RepoFolder;

/// A folder in the state folder, with one JSON record for each downloaded file.
#[derive(Clone)]
pub struct DownloadLedger {
    folder: PathBuf,
}

/// The record of a file that Enginery has downloaded, in whole or in part.
#[derive(Serialize, Deserialize)]
pub struct DownloadRecord {
    pub blob: PathBuf,
    pub digest: String,
    /// The name for users, as `owner/name/file`.
    pub label: String,
    /// The file's [`host::file_stamp`] after the download. If it differs now, another program has replaced the file.
    stamp: String,
    /// An unfinished download has this in place of a stamp: the lock file that is held by whoever appends to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lock: Option<PathBuf>,
}

impl DownloadRecord {
    pub fn repo(&self) -> RepoFolder {
        RepoFolder::containing_blob(&self.blob)
    }

    /// Whether the file is still the one that Enginery downloaded, and no download is writing to it.
    fn is_removable(&self) -> bool {
        match &self.lock {
            None => host::file_stamp(&self.blob).is_ok_and(|stamp| stamp == self.stamp),
            Some(lock_path) => {
                self.blob.exists() && open_lock_file(lock_path).is_ok_and(|lock| lock.try_lock().is_ok())
            }
        }
    }
}

impl DownloadLedger {
    pub fn new(state: &StateFolder) -> Self {
        Self { folder: state.path().join("fetched") }
    }

    /// Records a download as it starts, because one that is cut off may never be resumed.
    pub(crate) fn record_partial(&self, partial_file: &Path, lock_path: PathBuf, digest: &str, label: &str) {
        // `enginery plan` downloads small files too, and must not create a state folder.
        let state_folder = self.folder.with_file_name("");
        if !state_folder.exists() {
            return;
        }
        self.write_record(&DownloadRecord {
            blob: partial_file.into(),
            digest: digest.into(),
            label: format!("{label} (a part)"),
            stamp: String::new(),
            lock: Some(lock_path),
        });
    }

    pub(crate) fn record_complete(&self, blob: &Path, digest: &str, label: String) {
        if let Ok(stamp) = host::file_stamp(blob) {
            self.write_record(&DownloadRecord {
                blob: blob.into(),
                digest: digest.into(),
                label,
                stamp,
                lock: None,
            });
        }
    }

    /// Drops a file's record, so that `gc` leaves the file to the user from now on.
    pub fn disown(&self, blob: &Path) {
        // The file may have no record.
        let _ = fs::remove_file(self.record_path(blob));
    }

    /// The recorded files that `gc` may remove once no job needs them.
    pub fn removable_files(&self) -> Vec<DownloadRecord> {
        let Ok(entries) = fs::read_dir(&self.folder) else { return Vec::new() };
        let records = entries.flatten().filter_map(|entry| read_record(&entry.path()));
        records.filter(DownloadRecord::is_removable).collect()
    }

    /// Removes a file from the cache. The links to it go too, since other clients take a dangling link for damage.
    pub fn remove(&self, record: &DownloadRecord) -> Result<()> {
        for entry in WalkDir::new(record.repo().snapshots()).into_iter().flatten() {
            let link = entry.path();
            if link.read_link().is_ok_and(|target| target.file_name() == record.blob.file_name()) {
                fs::remove_file(link).map_err(Error::io(link))?;
            }
        }
        fs::remove_file(&record.blob).map_err(Error::io(&record.blob))?;
        self.disown(&record.blob);
        Ok(())
    }

    /// A failure is ignored: without its record, a file is only kept for longer.
    fn write_record(&self, record: &DownloadRecord) {
        if let Ok(json) = serde_json::to_vec(record) {
            let _ = write_atomically(&self.record_path(&record.blob), &json);
        }
    }

    fn record_path(&self, blob: &Path) -> PathBuf {
        self.folder.join(digest::of_bytes(blob.as_os_str().as_encoded_bytes()))
    }
}

fn read_record(path: &Path) -> Option<DownloadRecord> {
    let json = fs::read(path).ok()?;
    serde_json::from_slice(&json).ok()
}
