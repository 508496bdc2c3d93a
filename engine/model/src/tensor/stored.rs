//! A tensor as it lies in a weights file, and the conversion of its bytes to f32.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use half::f16;
use half::slice::HalfFloatSliceExt;
use safetensors::Dtype;

use crate::{Error, Problem, Result, Shape};

/// Stored tensors by name.
pub type TensorTable = BTreeMap<String, StoredTensor>;

/// This many values stay in the processor's cache between being read and being converted.
const CHUNK_VALUES: usize = 1 << 15;

/// An open weights file. The file is read, not mapped, so a file that shrinks causes an error and not a crash.
pub struct Shard {
    pub(super) path: PathBuf,
    file: File,
    /// No other shard of this process has the same id.
    pub(super) id: u64,
}

impl Shard {
    pub fn new(path: PathBuf, file: File) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { path, file, id: NEXT_ID.fetch_add(1, Ordering::Relaxed) }
    }
}

/// A tensor as it lies in a file. Integers of 8 bits are read as their values. Wider ones are passed on as bit
/// patterns, for [`Self::read_words`].
#[derive(Clone)]
pub struct StoredTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// The offset of its first byte in the file.
    pub offset: u64,
    /// Whether the file has it column by column.
    pub transposed: bool,
    /// The open file. It is `None` during planning, which reads no tensor.
    pub shard: Option<Arc<Shard>>,
}

impl StoredTensor {
    pub fn new(dtype: Dtype, shape: Vec<usize>, offset: u64) -> Self {
        Self { dtype, shape, offset, transposed: false, shard: None }
    }

    /// The size in the file, or `None` if that overflows.
    pub fn byte_size(&self) -> Option<u64> {
        let value_bytes = self.dtype.bitsize() as u64 / 8;
        self.shape.iter().try_fold(value_bytes, |bytes, size| bytes.checked_mul(*size as u64))
    }

    /// The number of values.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_float(&self) -> bool {
        matches!(self.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16)
    }

    /// Swaps the axes of a matrix. Any other tensor stays as it is.
    pub fn transpose(mut self) -> Self {
        if let [rows, columns] = self.shape[..] {
            self.shape = vec![columns, rows];
            self.transposed = !self.transposed;
        }
        self
    }

    /// Reshapes the tensor to a matrix with this many rows, if its values can be read that way.
    pub fn reshape_to_rows(mut self, rows: usize) -> Option<Self> {
        let count = self.count();
        if count == 0 || !count.is_multiple_of(rows) || (self.transposed && self.shape[0] != rows) {
            return None;
        }
        self.shape = vec![rows, count / rows];
        Some(self)
    }

    pub(super) fn shard(&self) -> Result<&Shard, Problem> {
        self.shard.as_deref().ok_or_else(|| Problem::new("the weights have not been fetched", "build again"))
    }

    /// Fills `out` in the order of the file, starting at the value with the index `first`.
    pub(super) fn decode(&self, first: usize, out: &mut [f32]) -> Result<()> {
        let Shard { path, file, .. } = self.shard()?;
        let size = self.dtype.bitsize() / 8;
        let mut offset = self.offset + (first * size) as u64;
        if size == 4 {
            return file.read_exact_at(bytemuck::cast_slice_mut(out), offset).map_err(Error::io(path));
        }
        // A buffer of u64 is aligned for every type that is read into it.
        let mut buffer = vec![0u64; (out.len().min(CHUNK_VALUES) * size).div_ceil(8)];
        for out in out.chunks_mut(CHUNK_VALUES) {
            let bytes = &mut bytemuck::cast_slice_mut::<u64, u8>(&mut buffer)[..out.len() * size];
            file.read_exact_at(bytes, offset).map_err(Error::io(path))?;
            offset += bytes.len() as u64;
            match self.dtype {
                Dtype::F16 => bytemuck::cast_slice::<u8, f16>(bytes).convert_to_f32_slice(out),
                Dtype::BF16 => widen(bytes, out, |half: u16| f32::from_bits(u32::from(half) << 16)),
                Dtype::F8_E4M3 => widen(bytes, out, e4m3_to_f32),
                Dtype::F8_E8M0 => widen(bytes, out, e8m0_to_f32),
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
    for (out, value) in out.iter_mut().zip(bytemuck::cast_slice::<u8, T>(bytes)) {
        *out = convert(*value);
    }
}

/// Converts FP8 by moving its bits into an f16. The exponent's bias is eight higher there, so the result is multiplied
/// by 256. E4M3 has no infinity, and only the highest magnitude stands for NaN.
fn e4m3_to_f32(byte: u8) -> f32 {
    let half = f16::from_bits(u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << 7);
    if byte & 0x7f == 0x7f { f32::NAN } else { 256.0 * half.to_f32() }
}

/// E8M0 is the exponent of an f32, and its highest value stands for NaN.
fn e8m0_to_f32(byte: u8) -> f32 {
    if byte == u8::MAX { f32::NAN } else { (f32::from(byte) - 127.0).exp2() }
}

/// The size of a tensor as a matrix: all axes but the last are rows. A vector has one column.
pub fn rows_and_columns(shape: &[usize]) -> Shape {
    match shape {
        [] | [_] => Shape { rows: shape.iter().product(), columns: 1 },
        [outer @ .., columns] => Shape { rows: outer.iter().product(), columns: *columns },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected values are those of the OCP specification of FP8.
    #[test]
    fn e4m3_has_its_specified_extremes() {
        assert_eq!(e4m3_to_f32(0x7e), 448.0);
        assert_eq!(e4m3_to_f32(0x01), 1.0 / 512.0);
        assert_eq!(e4m3_to_f32(0xb8), -1.0);
        assert!(e4m3_to_f32(0x7f).is_nan());
    }
}
