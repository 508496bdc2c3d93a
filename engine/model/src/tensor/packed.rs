//! Small whole numbers that share a word, from its low bits up.

use super::{Plane, Storage, Stored, Tensor};
use crate::Result;

/// A word holds neighbours in a row.
pub struct AlongRows {
    pub words: Stored,
    pub bits: u32,
    pub columns: usize,
}

/// A word holds neighbours in a column.
pub struct AcrossRows {
    pub words: Stored,
    pub bits: u32,
    /// For each row of a word, its field.
    pub fields: &'static [u32],
    /// Added to each whole word first.
    pub carry: u32,
}

impl Tensor for AlongRows {
    fn storage(&self) -> Storage {
        Storage::Scattered { bits: self.bits }
    }

    fn read(&self, _: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let (width, mask) = (self.words.shape[1], (1 << self.bits) - 1);
        let words = self.words.words(first_row, out.len() / self.columns * width)?;
        for (row, words) in out.chunks_mut(self.columns).zip(words.chunks(width)) {
            for (levels, word) in row.chunks_mut(32 / self.bits as usize).zip(words) {
                levels
                    .iter_mut()
                    .zip(0..)
                    .for_each(|(level, field)| *level = (word >> (field * self.bits) & mask) as f32);
            }
        }
        Ok(())
    }
}

impl Tensor for AcrossRows {
    fn storage(&self) -> Storage {
        Storage::Scattered { bits: self.bits }
    }

    fn read(&self, _: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let (columns, height) = (super::flat(&self.words.shape).1, self.fields.len());
        let (first, end) = (first_row / height, (first_row + out.len() / columns).div_ceil(height));
        let words = match self.words.dtype.bitsize() {
            32 => self.words.words(first, (end - first) * columns)?,
            _ => self
                .words
                .values(first, (end - first) * columns)?
                .iter()
                .map(|byte| *byte as i32 as u32)
                .collect(),
        };
        // A byte holds two signed numbers, which flipping their top bits makes unsigned.
        let (flip, mask) = (if height == 2 { 0x88 } else { 0 }, (1 << self.bits) - 1);
        for (levels, row) in out.chunks_mut(columns).zip(first_row..) {
            let shift = self.fields[row % height] * self.bits;
            for (level, word) in levels.iter_mut().zip(&words[(row / height - first) * columns..]) {
                *level = ((word ^ flip).wrapping_add(self.carry) >> shift & mask) as f32;
            }
        }
        Ok(())
    }
}
