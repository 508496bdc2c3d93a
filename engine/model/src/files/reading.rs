//! Reads whole files, up to a limit on their size.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::decoding::decode_text;
use crate::{Error, Problem, Result};

/// Reads a text file of at most `limit` bytes. `label` names the file in errors.
pub fn read_text(path: &Path, label: &str, limit: u64) -> Result<String> {
    let bytes = read_limited(path, label, limit)?;
    decode_text(&bytes).map_err(|problem| Problem::new(format!("{label}: {problem}"), problem.hint).into())
}

/// Reads a regular file of at most `limit` bytes. `label` names the file in errors.
pub fn read_limited(path: &Path, label: &str, limit: u64) -> Result<Vec<u8>> {
    // Opening a named pipe would block for ever.
    if !path.metadata().map_err(Error::io(path))?.is_file() {
        return Err(Problem::new(format!("{label}: this is not a plain file"), "check the path").into());
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(Error::io(path))?;
    if bytes.len() as u64 > limit {
        let message = format!("{label}: the file is larger than the limit of {} KiB", limit >> 10);
        return Err(Problem::new(message, "check that this is the right file").into());
    }
    Ok(bytes)
}
