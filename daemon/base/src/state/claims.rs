//! Claims keep garbage collection from deleting an engine or a downloaded file that is in use.
//!
//! A claim is a shared lock on a file, so the kernel releases it no matter how its process ends. That file's
//! modification time records the last use.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use super::files::open_lock_file;
use super::folder::StateFolder;

/// A set of claims, which are held until the last clone is dropped.
#[derive(Clone, Default)]
pub struct Claims(Arc<Mutex<Vec<File>>>);

/// Proof that an engine or a downloaded file has no claim. No process can claim it while this value lives.
pub struct Unclaimed {
    /// The time since the last claim or [`touch`].
    pub age: Duration,
    _lock: Option<File>,
}

impl Claims {
    /// Claims an engine by its id, or a file by its digest. A failure is ignored, because a full disk must not stop a
    /// replica.
    pub async fn add(&self, state: &StateFolder, name: &str) {
        let path = claim_path(state, name);
        if let Ok(Some(claim)) = tokio::task::spawn_blocking(move || take_claim(&path)).await {
            self.0.lock().unwrap().push(claim);
        }
    }
}

fn take_claim(path: &Path) -> Option<File> {
    let file = open_lock_file(path).ok()?;
    // If the time cannot be set, the item only seems to have been unused for longer.
    let _ = file.set_modified(SystemTime::now());
    file.lock_shared().ok()?;
    Some(file)
}

/// Records a use of the item. Retention counts from the last use.
pub fn touch(state: &StateFolder, name: &str) {
    if let Ok(file) = open_lock_file(&claim_path(state, name)) {
        // If the time cannot be set, the item only seems to have been unused for longer.
        let _ = file.set_modified(SystemTime::now());
    }
}

/// Locks an item against new claims, so that it can be deleted. Returns `None` if it has a claim.
pub fn lock_if_unclaimed(state: &StateFolder, name: &str) -> Option<Unclaimed> {
    // If the lock file cannot be created, it did not exist, so no process holds it.
    let Ok(file) = open_lock_file(&claim_path(state, name)) else {
        return Some(Unclaimed { age: Duration::ZERO, _lock: None });
    };
    file.try_lock().ok()?;
    let age = match file.metadata().and_then(|metadata| metadata.modified()) {
        Ok(last_use) => last_use.elapsed().unwrap_or_default(),
        Err(_) => Duration::ZERO,
    };
    Some(Unclaimed { age, _lock: Some(file) })
}

fn claim_path(state: &StateFolder, name: &str) -> PathBuf {
    state.path().join("claims").join(name)
}
