//! Computes digests of source files, and caches those of large files until the file changes.

use std::fs;
use std::path::{Path, PathBuf};

use enginery_model::digest;

use crate::error::{Error, Result};
use crate::host;
use crate::state::write_atomically;

/// A smaller file is quick to hash again, so its digest is not cached.
const MIN_CACHED_BYTES: u64 = 32 << 20;
const SHA256_HEX_LENGTH: usize = 64;

/// A cache of digests on disk. Each entry is a file that holds a SHA-256 and the hashed file's [`host::file_stamp`].
#[derive(Clone)]
pub struct DigestCache {
    folder: PathBuf,
}

impl DigestCache {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    pub async fn sha256(&self, path: &Path) -> Result<String> {
        let stamp = host::file_stamp(path).map_err(Error::io(path))?;
        let entry = fs::read_to_string(self.entry_path(path)).unwrap_or_default();
        if let Some((cached_digest, cached_stamp)) = entry.split_once(' ')
            && cached_stamp == stamp
        {
            return Ok(cached_digest.into());
        }
        let digest = hash_on_blocking_thread(digest::of_file, path).await?;
        // The file may have changed while it was being read.
        if host::file_stamp(path).is_ok_and(|new_stamp| new_stamp == stamp) {
            self.remember(path, &digest);
        }
        Ok(digest)
    }

    /// Whether the file has the digest `expected`, which is a SHA-256 or git's blob id.
    pub async fn matches(&self, path: &Path, expected: &str) -> Result<bool> {
        let actual = if expected.len() == SHA256_HEX_LENGTH {
            self.sha256(path).await?
        } else {
            hash_on_blocking_thread(digest::git_blob_id, path).await?
        };
        Ok(actual == expected)
    }

    /// Caches the digest if it is a SHA-256 and the file is large.
    pub fn remember(&self, path: &Path, digest: &str) {
        let is_large = path.metadata().is_ok_and(|metadata| metadata.len() >= MIN_CACHED_BYTES);
        if is_large
            && digest.len() == SHA256_HEX_LENGTH
            && let Ok(stamp) = host::file_stamp(path)
        {
            // If the entry cannot be written, the file is just hashed again.
            let _ = write_atomically(&self.entry_path(path), format!("{digest} {stamp}").as_bytes());
        }
    }

    fn entry_path(&self, path: &Path) -> PathBuf {
        self.folder.join(digest::of_bytes(path.as_os_str().as_encoded_bytes()))
    }
}

async fn hash_on_blocking_thread(
    hash: fn(&Path) -> enginery_model::Result<String>,
    path: &Path,
) -> Result<String> {
    let path = path.to_owned();
    Ok(tokio::task::spawn_blocking(move || hash(&path)).await??)
}
