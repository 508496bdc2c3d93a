//! What a build wants from a folder or a repository.
//!
//! The sibling modules add the steps that select the files: `companions` picks the small ones, `refusals` checks
//! them, `choice` picks the weights, and `redundant` drops the small files that change nothing.

use super::names::is_gguf;

/// What a folder or a repository is expected to hold, which decides which of its files are read.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FolderKind<'a> {
    Checkpoint,
    /// A checkpoint that the spec also names as an adapter, as it holds both.
    Base,
    /// A ready GGUF or NVIDIA's `.npz`, by its name.
    File(&'a str),
    Adapter,
}

impl<'a> FolderKind<'a> {
    /// The selection for a model, given the spec's `model.file`.
    pub fn model(file: Option<&'a str>) -> Self {
        file.map_or(Self::Checkpoint, Self::File)
    }

    pub fn is_gguf(self) -> bool {
        matches!(self, Self::File(name) if is_gguf(name))
    }
}
