//! Reads the text files that users write, in any encoding and with any line ends that editors save.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use enginery_model::Problem;
use enginery_model::files::{decode_text, read_limited};

pub const MAX_SPEC_BYTES: u64 = 1 << 20;

/// The most bytes that one character takes, in UTF-8 and in UTF-16.
const MAX_CHARACTER_BYTES: usize = 4;

/// The start of a file that may be longer.
pub struct TextPrefix {
    pub text: String,
    pub is_truncated: bool,
}

/// Reads a UTF-8 or UTF-16 file of at most `limit` bytes, and turns its line ends into `\n`.
pub fn read_text_file(path: &Path, limit: u64) -> Result<String, Problem> {
    let bytes = read_limited(path, "cannot be read", limit).map_err(|error| match error {
        enginery_model::Error::Problem(problem) => problem,
        enginery_model::Error::Io { source, .. } => unreadable(source),
    })?;
    decode_and_normalize(&bytes)
}

/// Reads the first `limit` bytes of a text file of any length.
pub fn read_text_prefix(path: &Path, limit: u64) -> Result<TextPrefix, Problem> {
    let is_truncated = path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() > limit);
    if !is_truncated {
        return Ok(TextPrefix { text: read_text_file(path, limit)?, is_truncated });
    }
    let file = File::open(path).map_err(unreadable)?;
    let mut bytes = Vec::new();
    file.take(limit).read_to_end(&mut bytes).map_err(unreadable)?;

    // The limit may fall inside a character, whose first bytes must then be dropped.
    let mut decoded = decode_and_normalize(&bytes);
    for _ in 1..MAX_CHARACTER_BYTES {
        if decoded.is_ok() {
            break;
        }
        bytes.pop();
        decoded = decode_and_normalize(&bytes);
    }
    Ok(TextPrefix { text: decoded?, is_truncated })
}

fn unreadable(cause: io::Error) -> Problem {
    Problem::new(format!("cannot be read: {cause}"), "check the path and its permissions")
}

fn decode_and_normalize(bytes: &[u8]) -> Result<String, Problem> {
    let text = decode_text(bytes)?;
    // The YAML parser would take a NUL for the end of the file.
    if text.contains('\0') {
        return Err(Problem::new("the file is not UTF-8 text", "save it as UTF-8"));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
