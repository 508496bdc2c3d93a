//! Reorders the rows of a tensor on their way into the file. Quantized rows move whole, so nothing is rounded again.

use enginery_model::{Description, Part, Role};

/// A permutation that repeats every [`Self::period`] rows. A vector's values count as its rows.
pub struct RowOrder {
    /// For each row of a period in the file, the row of that period in the checkpoint.
    pub source_rows: Vec<usize>,
}

impl RowOrder {
    /// Where llama.cpp rotates neighbouring features, and the checkpoint a feature with its counterpart in the other
    /// half, the two halves of each head's queries and keys are interleaved.
    pub fn for_rope(model: &Description, role: Role) -> Option<Self> {
        let is_rotated =
            matches!(role.part(), Some(Part::Query | Part::Key | Part::QueryNorm | Part::KeyNorm));
        if !is_rotated || !model.pairs_differ() {
            return None;
        }
        let head_size = model.layer(role.layer()?).attention()?.head_size;
        Some(Self { source_rows: (0..head_size).map(|row| row / 2 + row % 2 * head_size / 2).collect() })
    }

    pub fn period(&self) -> usize {
        self.source_rows.len()
    }

    /// Reorders whole periods of rows, which have `row_bytes` each.
    pub fn apply(&self, bytes: &mut [u8], row_bytes: usize) {
        for period in bytes.chunks_mut(self.period() * row_bytes) {
            let original = period.to_vec();
            for (row, source) in period.chunks_mut(row_bytes).zip(&self.source_rows) {
                row.copy_from_slice(&original[source * row_bytes..][..row_bytes]);
            }
        }
    }
}
