//! Matrices that are read a few rows at a time, whatever they are made of.

mod packed;
mod scaled;
mod stored;
mod transposed;
mod views;

use std::sync::Arc;

pub use packed::{AcrossRows, AlongRows};
pub use scaled::{Groups, Scaled};
use serde::Serialize;
pub use stored::{Shard, Stored};
pub use views::{Beside, Rearranged, Stack};

use crate::Result;

/// The weights that share a scale in ggml's simple types.
pub const BLOCK: usize = 32;

/// How a checkpoint holds a tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Storage {
    /// Each [`BLOCK`] of a row is whole numbers times one scale. If `symmetric`, they are signed numbers of `bits`.
    Integers {
        bits: u32,
        symmetric: bool,
    },
    /// It was rounded to integers, but neighbours do not share a scale.
    Scattered {
        bits: u32,
    },
    Fp8,
    Float16,
    Bfloat16,
    Float32,
}

impl Storage {
    pub fn is_quantized(self) -> bool {
        self < Self::Float16
    }

    /// Those whose default limits suit its rounding.
    pub fn bits(self) -> u32 {
        match self {
            Self::Integers { bits, .. } | Self::Scattered { bits } => bits,
            Self::Fp8 => 6,
            Self::Float16 | Self::Bfloat16 => 16,
            Self::Float32 => 32,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Plane {
    Weights,
    /// One value for each [`BLOCK`]. Only [`Storage::Integers`] has them.
    Scales,
}

impl Plane {
    pub fn width(self, columns: usize) -> usize {
        if self == Self::Weights { columns } else { columns / BLOCK }
    }
}

/// Its rows run along its last axis. A vector has one value in each.
pub trait Tensor: Send + Sync {
    fn storage(&self) -> Storage;

    /// Fills `out` with whole rows.
    fn read(&self, plane: Plane, first_row: usize, out: &mut [f32]) -> Result<()>;

    /// The columns that share a scale, if it is stored as [`Storage::Integers`].
    fn group(&self) -> Option<usize> {
        None
    }

    /// What an adapter adds to it: a matrix with its rows, one with its columns, and a scale.
    fn low_rank(&self) -> Option<(&Stored, &Stored, f32)> {
        None
    }

    fn values(&self, first_row: usize, count: usize) -> Result<Vec<f32>> {
        let mut out = vec![0.0; count];
        self.read(Plane::Weights, first_row, &mut out).map(|()| out)
    }
}

pub type Shared = Arc<dyn Tensor>;

/// Rows and columns.
pub fn flat(shape: &[usize]) -> (usize, usize) {
    match shape {
        [] | [_] => (shape.iter().product(), 1),
        [outer @ .., columns] => (outer.iter().product(), *columns),
    }
}
