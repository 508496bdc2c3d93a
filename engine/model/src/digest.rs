//! Computes SHA-256 digests, and git's blob ids, as lower-case hex.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use serde::Serialize;

use crate::{Error, Result};

const READ_BUFFER_BYTES: usize = 256 << 10;

/// Computes the SHA-256 digest of bytes that arrive in parts.
pub struct Hasher(Context);

impl Default for Hasher {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> String {
        hex::encode(self.0.finish())
    }
}

pub fn of_bytes(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&SHA256, bytes))
}

/// The digest of a value's JSON. The order of its fields therefore matters.
pub fn of_value(value: &impl Serialize) -> String {
    of_bytes(&serde_json::to_vec(value).expect("our own types have string keys"))
}

pub fn of_file(path: &Path) -> Result<String> {
    hash_file(Hasher::default(), path)
}

/// The id that git gives the file. The Hub names small files by it.
pub fn git_blob_id(path: &Path) -> Result<String> {
    let size = path.metadata().map_err(Error::io(path))?.len();
    let mut hasher = Hasher(Context::new(&SHA1_FOR_LEGACY_USE_ONLY));
    hasher.update(format!("blob {size}\0").as_bytes());
    hash_file(hasher, path)
}

/// Whether a text is lower-case hex of one of these lengths. Commits and digests become file names, so their form
/// is checked.
pub fn is_hex(text: &str, lengths: &[usize]) -> bool {
    lengths.contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn hash_file(mut hasher: Hasher, path: &Path) -> Result<String> {
    let mut file = File::open(path).map_err(Error::io(path))?;
    let mut buffer = vec![0; READ_BUFFER_BYTES];
    loop {
        match file.read(&mut buffer).map_err(Error::io(path))? {
            0 => return Ok(hasher.finish()),
            count => hasher.update(&buffer[..count]),
        }
    }
}
