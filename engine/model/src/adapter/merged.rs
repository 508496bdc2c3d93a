//! Tensors with an adapter's change, which is computed row by row as they are read.

use crate::Result;
use crate::tensor::{LoraUpdate, Plane, SharedTensor, Storage, StoredTensor, Tensor};

/// A matrix with a LoRA merged into it.
pub struct LoraMerged {
    pub base: SharedTensor,
    pub update: LoraUpdate,
    /// With DoRA, each merged row is scaled to the length that this vector gives for it.
    pub magnitudes: Option<StoredTensor>,
}

/// An embedding or a head in which the rows of some tokens were trained.
pub struct ReplacedRows {
    pub base: SharedTensor,
    pub token_ids: Vec<usize>,
    /// The trained rows, one for each of the ids.
    pub rows: StoredTensor,
}

/// After a change, the weights of a block are no longer multiples of one scale.
pub fn storage_after_change(base: &SharedTensor) -> Storage {
    match base.storage() {
        Storage::Integers { bits, .. } => Storage::Scattered { bits },
        Storage::Mxfp4 => Storage::Scattered { bits: 4 },
        storage => storage,
    }
}

impl Tensor for LoraMerged {
    fn storage(&self) -> Storage {
        storage_after_change(&self.base)
    }

    fn lora_update(&self) -> Option<&LoraUpdate> {
        Some(&self.update)
    }

    fn read(&self, _: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let rank = self.update.right.shape[0];
        let columns = self.update.right.shape[1];
        let rows = out.len() / columns;
        let left = self.update.left.read_values(first_row, rows * rank)?;
        let right = self.update.right.read_values(0, rank * columns)?;
        let magnitudes =
            self.magnitudes.as_ref().map(|stored| stored.read_values(first_row, rows)).transpose()?;

        self.base.read(Plane::Weights, first_row, out)?;
        add_product(out, &left, &right, rank, self.update.scale);
        for (row, magnitude) in out.chunks_mut(columns).zip(magnitudes.into_iter().flatten()) {
            scale_to_length(row, magnitude);
        }
        Ok(())
    }
}

/// Adds `scale * left · right` to the rows of `out`. `left` has `rank` columns, and `right` has as many rows.
pub fn add_product(out: &mut [f32], left: &[f32], right: &[f32], rank: usize, scale: f32) {
    let columns = right.len() / rank;
    for (row, left_row) in out.chunks_mut(columns).zip(left.chunks(rank)) {
        for (left_value, right_row) in left_row.iter().zip(right.chunks(columns)) {
            let factor = left_value * scale;
            for (weight, right_value) in row.iter_mut().zip(right_row) {
                *weight += factor * right_value;
            }
        }
    }
}

fn scale_to_length(row: &mut [f32], target_length: f32) {
    let length = row.iter().map(|weight| f64::from(*weight).powi(2)).sum::<f64>().sqrt() as f32;
    for weight in row {
        *weight *= target_length / length;
    }
}

impl Tensor for ReplacedRows {
    fn storage(&self) -> Storage {
        storage_after_change(&self.base)
    }

    fn read(&self, _: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        self.base.read(Plane::Weights, first_row, out)?;
        let columns = self.rows.shape[1];
        for (index, id) in self.token_ids.iter().enumerate() {
            if let Some(row_in_out) = id.checked_sub(first_row)
                && let Some(row) = out.chunks_mut(columns).nth(row_in_out)
            {
                self.rows.read(Plane::Weights, index, row)?;
            }
        }
        Ok(())
    }
}
