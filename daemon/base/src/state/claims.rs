//! Who is using an engine or a file of the Hub. The kernel ends a claim however its process ends.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use super::{State, open_lock};

/// While any clone lives, `gc` spares what was added.
#[derive(Clone, Default)]
pub struct Claims(Arc<Mutex<Vec<File>>>);

/// Nobody has a claim, and nobody gets one while this is held.
pub struct Unclaimed {
    /// Since the last claim or [`touch`].
    pub age: Duration,
    _lock: Option<File>,
}

fn path(state: &State, name: &str) -> PathBuf {
    state.path().join("claims").join(name)
}

impl Claims {
    /// `name` is an engine's id or a file's digest. A full disk must not stop a replica, so this cannot fail.
    pub async fn add(&self, state: &State, name: &str) {
        let path = path(state, name);
        let claim = tokio::task::spawn_blocking(move || {
            let file = open_lock(&path).ok()?;
            let _ = file.set_modified(SystemTime::now());
            file.lock_shared().ok().map(|()| file)
        });
        let claim = claim.await.ok().flatten();
        self.0.lock().unwrap().extend(claim);
    }
}

/// Notes a use, from which retention counts.
pub fn touch(state: &State, name: &str) {
    let _ = open_lock(&path(state, name)).map(|file| file.set_modified(SystemTime::now()));
}

pub fn unclaimed(state: &State, name: &str) -> Option<Unclaimed> {
    // If the file cannot be made, it was not there to be locked.
    let Ok(file) = open_lock(&path(state, name)) else {
        return Some(Unclaimed { age: Duration::ZERO, _lock: None });
    };
    file.try_lock().ok()?;
    let age = file.metadata().and_then(|file| file.modified()).ok().and_then(|at| at.elapsed().ok());
    Some(Unclaimed { age: age.unwrap_or_default(), _lock: Some(file) })
}
