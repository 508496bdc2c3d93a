//! What is known of a checkpoint or an adapter before its weights are fetched.

use crate::tensor::Stored;
use crate::{Files, Header};

/// The small files and the headers of a checkpoint or an adapter. A plan needs no more.
#[derive(Clone, Default)]
// RENAME: WeightsMetadata
pub struct Parts {
    /// It has at least the files that are not weights.
    pub files: Files,
    /// There is one for each weights file.
    pub headers: Vec<Header>,
}

impl Parts {
    /// The tensors of all weights files, with their names.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = (&String, &Stored)> {
        self.headers.iter().flat_map(|header| &header.tensors)
    }
}
