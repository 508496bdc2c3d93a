//! The limits on what a template may compute, and their errors.

use minijinja::{Error, ErrorKind};

/// The limit for the instructions of one rendering. A long chat takes some ten thousand.
pub const FUEL: u64 = 5_000_000;
/// The limit for the nesting of a value. It is above that of the JSON in a request.
pub const MAX_DEPTH: usize = 160;
/// The limit for a text, which is twice that of a request's body. Our filters check it as they go, because minijinja
/// charges fuel for a text only once it exists.
pub const MAX_TEXT_BYTES: usize = 8 << 20;

pub fn invalid(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.into())
}

pub fn too_long() -> Error {
    invalid(format!("a text is longer than the limit of {} MiB", MAX_TEXT_BYTES >> 20))
}

pub fn too_deep() -> Error {
    invalid(format!("a value is nested deeper than the limit of {MAX_DEPTH}"))
}
