//! The paths in the state folder, and the lock that keeps a second daemon out of it.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::files::open_lock_file;
use crate::error::{Error, Result};
use crate::{engine_files, host};

/// The size of the ballast, a file that reserves disk space for the database. It is twice what SQLite's write-ahead log
/// grows to.
const BALLAST_BYTES: u64 = 8 << 20;

/// The absolute path of a state folder.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StateFolder(PathBuf);

impl StateFolder {
    /// Uses the given path, or else `enginery` in the user's data folder. It creates nothing yet.
    pub fn new(path: Option<&Path>) -> Result<Self> {
        let path = match (path, dirs::data_dir()) {
            (Some(path), _) => path.to_owned(),
            (None, Some(data_folder)) => data_folder.join("enginery"),
            (None, None) => return Err(Error::usage("this user has no data folder", "pass --state DIR")),
        };
        if path.to_str().is_none() {
            return Err(Error::usage(format!("{path:?} is not UTF-8"), "choose another state folder"));
        }
        Ok(Self(std::path::absolute(&path).map_err(Error::io(&path))?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn database(&self) -> PathBuf {
        self.0.join("enginery.db")
    }

    pub fn engines(&self) -> PathBuf {
        self.0.join("engines")
    }

    pub fn engine(&self, id: &str) -> PathBuf {
        self.engines().join(id)
    }

    /// Lists the folders of the engines that are on disk.
    pub fn engine_names(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        let Ok(entries) = fs::read_dir(self.engines()) else { return names };
        for entry in entries.flatten() {
            if entry.path().is_dir()
                && let Ok(name) = entry.file_name().into_string()
                && engine_files::is_engine_folder_name(&name)
            {
                names.insert(name);
            }
        }
        names
    }

    /// Returns the folder for one kind of result that can be computed again.
    pub fn cache(&self, kind: &str) -> PathBuf {
        self.0.join("cache").join(kind)
    }

    /// Returns the folder of the daemon's clone of a git source.
    pub fn git(&self) -> PathBuf {
        self.0.join("git")
    }

    /// Returns the folder of the lock files by which processes lease devices.
    pub fn device_leases(&self) -> PathBuf {
        self.0.join("seats")
    }

    /// Returns the file with the key that replicas in pods require from the gateway.
    pub fn replicas_key(&self) -> PathBuf {
        self.0.join("replicas.key")
    }

    pub fn sockets(&self) -> PathBuf {
        self.0.join("sockets")
    }

    /// Takes the lock that a daemon holds while it runs. The kernel releases it no matter how the daemon ends.
    pub fn lock(&self) -> Result<File> {
        let path = self.0.join("daemon.lock");
        let mut file = open_lock_file(&path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(cause)) => return Err(Error::io(&path)(cause)),
            Err(TryLockError::WouldBlock) => {
                let holder = fs::read_to_string(&path).unwrap_or_default();
                return Err(Error::stall(
                    format!("another daemon (process {holder}) already uses {}", self.0.display()),
                    "stop it first, or give this one a state folder of its own with --state",
                ));
            }
        }
        self.update_ballast();
        // The process id only serves the message above, so a full disk is no error here.
        let _ = file.set_len(0).and_then(|()| write!(file, "{}", std::process::id()));
        Ok(file)
    }

    /// Reserves some disk space in a file while there is plenty. When the disk is full, deletes that file so that the
    /// database can still be written.
    pub fn update_ballast(&self) {
        let Some(disk) = host::disk(&self.0) else { return };
        let path = self.0.join("ballast");
        // The gap between the two limits keeps the file from being deleted and written in turn. A failure is ignored,
        // because the ballast is only a precaution.
        if disk.free < BALLAST_BYTES / 4 {
            let _ = fs::remove_file(path);
        } else if disk.free > 4 * BALLAST_BYTES && !path.exists() {
            let _ = fs::write(path, vec![1; BALLAST_BYTES as usize]);
        }
    }
}
