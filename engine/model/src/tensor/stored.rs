use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use half::f16;
use half::slice::HalfFloatSliceExt;
use safetensors::Dtype;

use super::{Plane, Storage, Tensor, flat, transposed};
use crate::{Error, Problem, Result};

/// Small enough to stay in the processor's cache between the read and the widening.
const CHUNK: usize = 1 << 15;

/// An open file. It is read, not mapped: one that shrinks is then an error, not a crash.
pub struct Shard {
    pub(super) path: PathBuf,
    file: File,
    /// No other shard of this process has it.
    pub(super) number: u64,
}

impl Shard {
    pub fn new(path: PathBuf, file: File) -> Self {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        Self { path, file, number: OPENED.fetch_add(1, Ordering::Relaxed) }
    }
}

/// A tensor as it lies in a file. Integers read as their values, but those of 32 bits as they are: see [`Self::words`].
#[derive(Clone)]
pub struct Stored {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// From the start of the file.
    pub offset: u64,
    /// The file has it column by column.
    pub transposed: bool,
    /// `None` in a plan, which reads no tensor.
    pub shard: Option<Arc<Shard>>,
}

impl Stored {
    pub fn new(dtype: Dtype, shape: Vec<usize>, offset: u64) -> Self {
        Self { dtype, shape, offset, transposed: false, shard: None }
    }

    /// `None` if that overflows.
    pub fn bytes(&self) -> Option<u64> {
        self.shape
            .iter()
            .try_fold(self.dtype.bitsize() as u64 / 8, |bytes, size| bytes.checked_mul(*size as u64))
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_float(&self) -> bool {
        matches!(self.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16)
    }

    /// A matrix with its axes swapped.
    pub fn flipped(mut self) -> Self {
        if let [rows, columns] = self.shape[..] {
            (self.shape, self.transposed) = (vec![columns, rows], !self.transposed);
        }
        self
    }

    /// The same values in this many rows, if they can be.
    pub fn in_rows(mut self, rows: usize) -> Option<Self> {
        let fits = self.count() > 0
            && self.count().is_multiple_of(rows)
            && (!self.transposed || self.shape[0] == rows);
        self.shape = vec![rows, self.count() / rows];
        fits.then_some(self)
    }

    /// So many values, from the start of a row.
    pub fn rows(&self, first_row: usize, count: usize) -> Result<Vec<f32>> {
        self.values(first_row, count)
    }

    /// Whole rows of a tensor of 32-bit integers.
    pub fn words(&self, first_row: usize, count: usize) -> Result<Vec<u32>> {
        Ok(self.values(first_row, count)?.into_iter().map(f32::to_bits).collect())
    }

    pub(super) fn shard(&self) -> Result<&Shard, Problem> {
        self.shard.as_deref().ok_or_else(|| Problem::new("the weights have not been fetched", "build again"))
    }

    /// Fills `out` from the value with this index, in the order of the file.
    pub(super) fn decode(&self, first: usize, out: &mut [f32]) -> Result<()> {
        let (Shard { path, file, .. }, size) = (self.shard()?, self.dtype.bitsize() / 8);
        let mut offset = self.offset + (first * size) as u64;
        if size == 4 {
            return file.read_exact_at(bytemuck::cast_slice_mut(out), offset).map_err(Error::io(path));
        }
        let mut buffer = vec![0u64; (out.len().min(CHUNK) * size).div_ceil(8)];
        for out in out.chunks_mut(CHUNK) {
            let bytes = &mut bytemuck::cast_slice_mut::<u64, u8>(&mut buffer)[..out.len() * size];
            file.read_exact_at(bytes, offset).map_err(Error::io(path))?;
            offset += bytes.len() as u64;
            match self.dtype {
                Dtype::F16 => bytemuck::cast_slice::<u8, f16>(bytes).convert_to_f32_slice(out),
                Dtype::BF16 => widen(bytes, out, |half: u16| f32::from_bits(u32::from(half) << 16)),
                Dtype::F8_E4M3 => widen(bytes, out, e4m3),
                Dtype::I8 => widen(bytes, out, |level: i8| level.into()),
                Dtype::I64 => {
                    widen(bytes, out, |index: u64| f32::from_bits(index.min(u32::MAX.into()) as u32))
                }
                _ => widen(bytes, out, |level: u8| level.into()),
            }
        }
        Ok(())
    }
}

fn widen<T: bytemuck::Pod>(bytes: &[u8], out: &mut [f32], convert: impl Fn(T) -> f32) {
    out.iter_mut().zip(bytemuck::cast_slice::<u8, T>(bytes)).for_each(|(out, value)| *out = convert(*value));
}

/// Its bits sit in an f16 whose exponent is eight too low. It has no infinity, and one NaN.
fn e4m3(byte: u8) -> f32 {
    let half = f16::from_bits(u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << 7);
    if byte & 0x7f == 0x7f { f32::NAN } else { 256.0 * half.to_f32() }
}

impl Tensor for Stored {
    fn storage(&self) -> Storage {
        match self.dtype {
            Dtype::F16 => Storage::Float16,
            Dtype::BF16 => Storage::Bfloat16,
            _ => Storage::Float32,
        }
    }

    fn read(&self, _: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let first = first_row * flat(&self.shape).1;
        if self.transposed { transposed::read(self, first, out) } else { self.decode(first, out) }
    }
}
