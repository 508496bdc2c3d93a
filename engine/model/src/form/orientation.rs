//! Gives a stored tensor the shape of its location. Matrices may be stored as inputs by outputs, singly or as a stack
//! of experts.

use std::sync::Arc;

use crate::family::TensorLocation;
use crate::tensor::{RowConcat, SharedTensor, StoredTensor};

/// The shape that a tensor of floats at this location has in its file.
pub fn stored_shape(location: &TensorLocation) -> Vec<usize> {
    let mut shape = location.file_shape.as_ref().unwrap_or(&location.shape).clone();
    if location.transposed
        && let [.., rows, columns] = &mut shape[..]
    {
        std::mem::swap(rows, columns);
    }
    shape
}

/// Gives a tensor of the [`stored_shape`] the shape of its location.
pub fn with_outputs_first(stored: StoredTensor, location: &TensorLocation) -> SharedTensor {
    if location.file_shape.is_some() {
        return Arc::new(StoredTensor { shape: location.shape.clone(), ..stored });
    }
    if !location.transposed {
        return Arc::new(stored);
    }
    let [experts, inputs, outputs] = stored.shape[..] else { return Arc::new(stored.transpose()) };
    // Each expert is transposed by itself, so that reading one never holds the whole stack in memory.
    let mut parts: Vec<SharedTensor> = Vec::new();
    for expert in 0..experts {
        parts.push(Arc::new(matrix_of_expert(&stored, expert).transpose()));
    }
    Arc::new(RowConcat { parts, rows_per_part: outputs, columns: inputs })
}

pub fn matrix_of_expert(stack: &StoredTensor, expert: usize) -> StoredTensor {
    let mut matrix = StoredTensor { shape: stack.shape[1..].to_vec(), ..stack.clone() };
    matrix.offset += (expert * matrix.count() * matrix.dtype.bitsize() / 8) as u64;
    matrix
}
