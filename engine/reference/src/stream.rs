//! What passes from one block to the next.

use crate::matrix::Matrix;

/// In the backward pass, a stream holds the gradients of these matrices. Its `shared` is empty until a layer adds to it.
#[derive(Clone)]
pub struct Stream {
    /// The residual stream, with a row for each position of each window.
    pub hidden: Matrix,
    /// The keys and the values of each layer so far whose attention a later layer shares, in the order of the layers.
    pub shared: Vec<Matrix>,
}

impl Stream {
    pub fn new(hidden: Matrix) -> Self {
        Self { hidden, shared: Vec::new() }
    }

    /// All that must be saved to restore the stream with [`Self::from_matrices`].
    pub fn matrices(&self) -> Vec<&Matrix> {
        std::iter::once(&self.hidden).chain(&self.shared).collect()
    }

    pub fn from_matrices(matrices: Vec<Matrix>) -> Option<Self> {
        let mut matrices = matrices.into_iter();
        Some(Self { hidden: matrices.next()?, shared: matrices.collect() })
    }
}
