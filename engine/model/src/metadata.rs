//! What is known of a checkpoint or an adapter before its weights are fetched.

use crate::tensor::StoredTensor;
use crate::{Files, Header};

/// The small files and the headers of a checkpoint or an adapter. A plan needs no more.
#[derive(Clone, Default)]
pub struct WeightsMetadata {
    /// This lists at least the files that are not weights.
    pub files: Files,
    /// There is one header for each weights file.
    pub headers: Vec<Header>,
}

impl WeightsMetadata {
    /// The tensors of all weights files, with their names.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = (&String, &StoredTensor)> {
        self.headers.iter().flat_map(|header| &header.tensors)
    }
}
