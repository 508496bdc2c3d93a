//! What can be wrong with one tensor of a checkpoint or an adapter.

use safetensors::Dtype;

use crate::tensor::{StoredTensor, TensorTable};

/// Each text names the tensor. Errors of one kind are later listed together in one message.
pub enum TensorError {
    Missing(String),
    WrongShape(String),
    Unreadable(String),
}

impl TensorError {
    pub fn missing(name: &str) -> Self {
        Self::Missing(format!("`{name}`"))
    }

    pub fn wrong_shape(name: &str, actual: &[usize], expected: &[usize]) -> Self {
        Self::WrongShape(format!("`{name}` is {actual:?}, not {expected:?}"))
    }

    pub fn wrong_dtype(name: &str, stored: &StoredTensor) -> Self {
        Self::Unreadable(format!("`{name}` is {:?}", stored.dtype))
    }
}

/// Removes a tensor of this shape and of one of these types from the table.
pub fn take_typed(
    table: &mut TensorTable,
    name: &str,
    shape: &[usize],
    dtypes: &[Dtype],
) -> Result<StoredTensor, TensorError> {
    let stored = table.remove(name).ok_or_else(|| TensorError::missing(name))?;
    if stored.shape != shape {
        return Err(TensorError::wrong_shape(name, &stored.shape, shape));
    }
    if !dtypes.contains(&stored.dtype) {
        return Err(TensorError::wrong_dtype(name, &stored));
    }
    Ok(stored)
}

/// Removes a tensor of floats from the table. Without `expected_shape`, any shape is accepted.
pub fn take_float(
    table: &mut TensorTable,
    name: &str,
    expected_shape: Option<&[usize]>,
) -> Result<StoredTensor, TensorError> {
    let stored = table.remove(name).ok_or_else(|| TensorError::missing(name))?;
    if let Some(expected) = expected_shape
        && stored.shape != expected
    {
        return Err(TensorError::wrong_shape(name, &stored.shape, expected));
    }
    if !stored.is_float() {
        return Err(TensorError::wrong_dtype(name, &stored));
    }
    Ok(stored)
}
