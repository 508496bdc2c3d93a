//! The trait through which every tensor is read, and its implementation for a tensor that lies in a file as it is.

use std::sync::Arc;

use safetensors::Dtype;

use super::storage::{BLOCK, Storage};
use super::stored::{StoredTensor, rows_and_columns};
use super::transposed;
use crate::Result;

/// Which values of a tensor a read asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Plane {
    Weights,
    /// One scale for each [`BLOCK`] of weights. Only [`Storage::Integers`] and [`Storage::Mxfp4`] have them.
    Scales,
}

impl Plane {
    /// How many values a row of this plane has, in a matrix with this many columns.
    pub fn row_length(self, columns: usize) -> usize {
        match self {
            Self::Weights => columns,
            Self::Scales => columns / BLOCK,
        }
    }
}

/// A tensor whose rows run along its last axis. A vector counts as one value in each row.
pub trait Tensor: Send + Sync {
    fn storage(&self) -> Storage;

    /// Fills `out` with whole rows, starting at `first_row`.
    fn read(&self, plane: Plane, first_row: usize, out: &mut [f32]) -> Result<()>;

    /// How many columns share a scale, if the tensor is stored as [`Storage::Integers`].
    fn group_size(&self) -> Option<usize> {
        None
    }

    /// The LoRA update that was last merged into this tensor, if there is one.
    fn lora_update(&self) -> Option<&LoraUpdate> {
        None
    }

    /// Reads `count` weights, starting at `first_row`.
    fn read_values(&self, first_row: usize, count: usize) -> Result<Vec<f32>> {
        let mut values = vec![0.0; count];
        self.read(Plane::Weights, first_row, &mut values)?;
        Ok(values)
    }
}

pub type SharedTensor = Arc<dyn Tensor>;

/// What a LoRA adds to a matrix: `scale * left · right`.
pub struct LoraUpdate {
    /// Its shape is the matrix's rows by the rank.
    pub left: StoredTensor,
    /// Its shape is the rank by the matrix's columns.
    pub right: StoredTensor,
    pub scale: f32,
}

impl Tensor for StoredTensor {
    fn storage(&self) -> Storage {
        match self.dtype {
            Dtype::F16 => Storage::Float16,
            Dtype::BF16 => Storage::Bfloat16,
            _ => Storage::Float32,
        }
    }

    fn read(&self, _: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let columns = rows_and_columns(&self.shape).columns;
        let first_value = first_row * columns;
        if self.transposed { transposed::read(self, first_value, out) } else { self.decode(first_value, out) }
    }
}

impl StoredTensor {
    /// Reads `count` values, starting at `first_row`.
    pub fn read_rows(&self, first_row: usize, count: usize) -> Result<Vec<f32>> {
        self.read_values(first_row, count)
    }

    /// Reads `count` values of a tensor of 32-bit integers, starting at `first_row`.
    pub fn read_words(&self, first_row: usize, count: usize) -> Result<Vec<u32>> {
        Ok(self.read_values(first_row, count)?.into_iter().map(f32::to_bits).collect())
    }
}
