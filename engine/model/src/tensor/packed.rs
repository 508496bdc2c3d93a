//! Unpacks small integers that share a word. A word's fields are counted from its low bits up.

use super::{Plane, Storage, StoredTensor, Tensor, rows_and_columns};
use crate::Result;

/// Each word holds neighbouring values of one row.
pub struct PackedAlongRows {
    pub words: StoredTensor,
    pub bits: u32,
    /// The length of an unpacked row.
    pub columns: usize,
}

/// Each word holds neighbouring values of one column. A word has 32 bits, or is a byte with two signed values.
pub struct PackedAcrossRows {
    pub words: StoredTensor,
    pub bits: u32,
    /// For each of the rows that share a word, the field that holds its value.
    pub field_order: &'static [u32],
    /// This is added to each whole word before it is unpacked.
    pub word_offset: u32,
}

impl Tensor for PackedAlongRows {
    fn storage(&self) -> Storage {
        Storage::Scattered { bits: self.bits }
    }

    fn read(&self, _: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let words_per_row = self.words.shape[1];
        let fields_per_word = 32 / self.bits as usize;
        let mask = (1 << self.bits) - 1;
        let words = self.words.read_words(first_row, out.len() / self.columns * words_per_row)?;
        for (row, row_words) in out.chunks_mut(self.columns).zip(words.chunks(words_per_row)) {
            for (levels, word) in row.chunks_mut(fields_per_word).zip(row_words) {
                for (level, field) in levels.iter_mut().zip(0..) {
                    *level = (word >> (field * self.bits) & mask) as f32;
                }
            }
        }
        Ok(())
    }
}

impl PackedAcrossRows {
    /// Reads `count` words, and widens them to 32 bits if they are bytes.
    fn read_words(&self, first_word_row: usize, count: usize) -> Result<Vec<u32>> {
        if self.words.dtype.bitsize() == 32 {
            return self.words.read_words(first_word_row, count);
        }
        let bytes = self.words.read_values(first_word_row, count)?;
        Ok(bytes.iter().map(|byte| *byte as i32 as u32).collect())
    }
}

impl Tensor for PackedAcrossRows {
    fn storage(&self) -> Storage {
        Storage::Scattered { bits: self.bits }
    }

    fn read(&self, _: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let columns = rows_and_columns(&self.words.shape).columns;
        let rows_per_word = self.field_order.len();
        let first_word_row = first_row / rows_per_word;
        let end_word_row = (first_row + out.len() / columns).div_ceil(rows_per_word);
        let words = self.read_words(first_word_row, (end_word_row - first_word_row) * columns)?;

        // A byte holds two signed values. Flipping their sign bits makes them unsigned, with 8 as the zero point.
        let sign_bits = if rows_per_word == 2 { 0x88 } else { 0 };
        let mask = (1 << self.bits) - 1;
        for (levels, row) in out.chunks_mut(columns).zip(first_row..) {
            let shift = self.field_order[row % rows_per_word] * self.bits;
            let row_words = &words[(row / rows_per_word - first_word_row) * columns..];
            for (level, word) in levels.iter_mut().zip(row_words) {
                *level = ((word ^ sign_bits).wrapping_add(self.word_offset) >> shift & mask) as f32;
            }
        }
        Ok(())
    }
}
