//! Digests of source files. Those of large files are remembered for as long as the file is untouched.

use std::fs;
use std::path::{Path, PathBuf};

use enginery_model::digest;

use crate::error::{Error, Result};
use crate::host;
use crate::state::write_whole;

/// Smaller files are quick to read again.
const REMEMBERED_BYTES: u64 = 32 << 20;

#[derive(Clone)]
pub struct Digests(PathBuf);

impl Digests {
    pub fn new(folder: PathBuf) -> Self {
        Self(folder)
    }

    pub async fn sha256(&self, path: &Path) -> Result<String> {
        let stamp = host::stamp(path).map_err(Error::io(path))?;
        let note = fs::read_to_string(self.note(path)).unwrap_or_default();
        if let Some((digest, _)) = note.split_once(' ').filter(|(_, then)| *then == stamp) {
            return Ok(digest.into());
        }
        let digest = compute(digest::of_file, path).await?;
        if host::stamp(path).is_ok_and(|now| now == stamp) {
            self.remember(path, &digest);
        }
        Ok(digest)
    }

    /// `expected` is a SHA-256, or git's blob id.
    pub async fn matches(&self, path: &Path, expected: &str) -> Result<bool> {
        let found = if expected.len() == 64 {
            self.sha256(path).await
        } else {
            compute(digest::git_blob_id, path).await
        };
        Ok(found? == expected)
    }

    pub fn remember(&self, path: &Path, digest: &str) {
        let large = path.metadata().is_ok_and(|file| file.len() >= REMEMBERED_BYTES);
        if let (true, 64, Ok(stamp)) = (large, digest.len(), host::stamp(path)) {
            // Without the note, the file is read again.
            let _ = write_whole(&self.note(path), format!("{digest} {stamp}").as_bytes());
        }
    }

    fn note(&self, path: &Path) -> PathBuf {
        self.0.join(digest::of_bytes(path.as_os_str().as_encoded_bytes()))
    }
}

async fn compute(digest: fn(&Path) -> enginery_model::Result<String>, path: &Path) -> Result<String> {
    let path = path.to_owned();
    Ok(tokio::task::spawn_blocking(move || digest(&path)).await??)
}
