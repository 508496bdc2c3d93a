//! The state folder's layout, and its locks.

pub mod claims;
pub mod private;

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use walkdir::WalkDir;

use crate::error::{Error, Result};

/// Twice what SQLite's log grows to.
const BALLAST_BYTES: u64 = 8 << 20;
/// Starts the name of a file that is being written. It is locked meanwhile, so a sweep spares it.
const ASIDE: &str = ".aside-";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct State(PathBuf);

/// A folder in which an engine is put together. It is locked while in use, so a sweep spares it.
pub struct Staging {
    pub folder: TempDir,
    _lock: File,
}

impl State {
    /// Without a path: in the user's data folder. Nothing is created yet.
    pub fn new(path: Option<&Path>) -> Result<Self> {
        let path = path.map(Path::to_owned).or_else(|| Some(dirs::data_dir()?.join("enginery")));
        let path = path.ok_or_else(|| Error::usage("this user has no data folder", "pass --state DIR"))?;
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

    pub fn engine_names(&self) -> BTreeSet<String> {
        let folders = fs::read_dir(self.engines())
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.path().is_dir());
        let names = folders.filter_map(|entry| entry.file_name().into_string().ok());
        names.filter(|name| crate::engine_files::is_name(name)).collect()
    }

    /// For results that can be computed again.
    pub fn cache(&self, kind: &str) -> PathBuf {
        self.0.join("cache").join(kind)
    }

    /// The daemon's own clone of a git source.
    pub fn git(&self) -> PathBuf {
        self.0.join("git")
    }

    /// The locks by which processes share the devices out.
    pub fn seats(&self) -> PathBuf {
        self.0.join("seats")
    }

    /// What pods ask of the gateway.
    pub fn replicas_key(&self) -> PathBuf {
        self.0.join("replicas.key")
    }

    pub fn sockets(&self) -> PathBuf {
        self.0.join("sockets")
    }

    /// Held for a daemon's life. The kernel releases it however the daemon ends.
    pub fn lock(&self) -> Result<File> {
        let path = self.0.join("daemon.lock");
        let mut file = open_lock(&path)?;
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
        self.trim_ballast();
        // It is only for the message above, and the disk may be full.
        let _ = file.set_len(0).and_then(|()| write!(file, "{}", std::process::id()));
        Ok(file)
    }

    /// Keeps some space aside while there is plenty, and gives it to the database when the disk is full.
    pub fn trim_ballast(&self) {
        let (path, free) = (self.0.join("ballast"), crate::host::disk(&self.0).map(|disk| disk.free));
        if free.is_some_and(|free| free < BALLAST_BYTES / 4) {
            let _ = fs::remove_file(path);
        } else if !path.exists() && free.is_some_and(|free| free > 4 * BALLAST_BYTES) {
            let _ = fs::write(path, vec![1; BALLAST_BYTES as usize]);
        }
    }

    pub fn stage(&self) -> Result<Staging> {
        let _turn = self.sweep()?;
        let parent = self.0.join("staging");
        let folder = tempfile::tempdir_in(&parent).map_err(Error::io(&parent))?;
        let lock = File::open(folder.path()).map_err(Error::io(folder.path()))?;
        lock.lock().map_err(Error::io(folder.path()))?;
        Ok(Staging { folder, _lock: lock })
    }

    /// Removes what killed builds left. Nobody else stages or sweeps while the result is held.
    pub fn sweep(&self) -> Result<File> {
        let parent = self.0.join("staging");
        fs::create_dir_all(&parent).map_err(Error::io(&parent))?;
        let turn = File::open(&parent).map_err(Error::io(&parent))?;
        turn.lock().map_err(Error::io(&parent))?;
        for entry in fs::read_dir(&parent).map_err(Error::io(&parent))?.flatten() {
            if File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok()) {
                // What cannot go now goes at the next sweep.
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        Ok(turn)
    }

    /// Removes the small files that were being written when a process was killed.
    pub fn sweep_asides(&self, elsewhere: impl IntoIterator<Item = PathBuf>) {
        let own = WalkDir::new(&self.0).max_depth(3).into_iter();
        let own = own.filter_entry(|entry| entry.path() != self.git());
        for file in own.chain(elsewhere.into_iter().flat_map(WalkDir::new)).flatten() {
            if file.file_name().to_string_lossy().starts_with(ASIDE)
                && File::open(file.path()).is_ok_and(|file| file.try_lock().is_ok())
            {
                let _ = fs::remove_file(file.path());
            }
        }
    }
}

pub fn open_lock(path: &Path) -> Result<File> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map_err(Error::io(parent))?;
    File::options().create(true).write(true).truncate(false).open(path).map_err(Error::io(path))
}

/// Readers see the old contents or the new, never a part.
pub fn write_whole(path: &Path, contents: &[u8]) -> Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map_err(Error::io(parent))?;
    let mode = fs::Permissions::from_mode(0o666);
    let aside = tempfile::Builder::new().prefix(ASIDE).permissions(mode).tempfile_in(parent);
    let mut aside = aside.map_err(Error::io(parent))?;
    // Not every file system has locks.
    let _ = aside.as_file().try_lock();
    aside.write_all(contents).and_then(|()| aside.as_file().sync_all()).map_err(Error::io(path))?;
    aside.persist(path).map(drop).map_err(|failure| Error::io(path)(failure.error))
}

/// Of a file, or of the names in a folder.
pub fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).map_err(Error::io(path))
}
