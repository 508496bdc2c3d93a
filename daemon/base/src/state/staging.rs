//! The folders in which engines are assembled, and the cleanup of what killed processes left behind.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use walkdir::WalkDir;

use super::files::TEMPORARY_PREFIX;
use super::folder::StateFolder;
use crate::error::{Error, Result};

/// A folder in which an engine is assembled. It is locked while in use, so that a cleanup spares it.
pub struct Staging {
    pub folder: TempDir,
    _lock: File,
}

impl StateFolder {
    /// Creates and locks a new staging folder.
    pub fn create_staging(&self) -> Result<Staging> {
        // Without this lock, another process could remove the new folder before it is locked.
        let _staging_lock = self.clean_staging()?;
        let parent = self.staging_parent();
        let folder = tempfile::tempdir_in(&parent).map_err(Error::io(&parent))?;
        let lock = lock_folder(folder.path())?;
        Ok(Staging { folder, _lock: lock })
    }

    /// Removes the staging folders of killed builds. Returns a lock that keeps other processes from creating or
    /// removing staging folders.
    pub fn clean_staging(&self) -> Result<File> {
        let parent = self.staging_parent();
        fs::create_dir_all(&parent).map_err(Error::io(&parent))?;
        let staging_lock = lock_folder(&parent)?;
        for entry in fs::read_dir(&parent).map_err(Error::io(&parent))?.flatten() {
            if is_unlocked(&entry.path()) {
                // If this fails, the next cleanup tries again.
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        Ok(staging_lock)
    }

    /// Removes the temporary files of killed processes from the state folder and from `other_folders`.
    pub fn clean_temporary_files(&self, other_folders: impl IntoIterator<Item = PathBuf>) {
        let state_entries = WalkDir::new(self.path())
            .max_depth(3)
            .into_iter()
            .filter_entry(|entry| entry.path() != self.git());
        let other_entries = other_folders.into_iter().flat_map(WalkDir::new);
        for entry in state_entries.chain(other_entries).flatten() {
            if entry.file_name().to_string_lossy().starts_with(TEMPORARY_PREFIX) && is_unlocked(entry.path())
            {
                // If this fails, the next cleanup tries again.
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    fn staging_parent(&self) -> PathBuf {
        self.path().join("staging")
    }
}

/// Waits for an exclusive lock on the folder, which lasts as long as the returned handle.
fn lock_folder(path: &Path) -> Result<File> {
    let handle = File::open(path).map_err(Error::io(path))?;
    handle.lock().map_err(Error::io(path))?;
    Ok(handle)
}

fn is_unlocked(path: &Path) -> bool {
    File::open(path).is_ok_and(|handle| handle.try_lock().is_ok())
}
