//! A tensor with an adapter's change, computed row by row as it is read.

use crate::Result;
use crate::tensor::{Plane, Shared, Storage, Stored, Tensor};

/// `base + scale * left · right`
pub struct LowRank {
    pub base: Shared,
    pub left: Stored,
    pub right: Stored,
    pub scale: f32,
    /// DoRA then brings each row to its length.
    pub lengths: Option<Stored>,
}

/// Some rows are replaced.
pub struct Patched {
    pub base: Shared,
    pub ids: Vec<usize>,
    pub rows: Stored,
}

fn changed(base: &Shared) -> Storage {
    match base.storage() {
        Storage::Integers { bits, .. } => Storage::Scattered { bits },
        other => other,
    }
}

impl Tensor for LowRank {
    fn storage(&self) -> Storage {
        changed(&self.base)
    }

    fn low_rank(&self) -> Option<(&Stored, &Stored, f32)> {
        Some((&self.left, &self.right, self.scale))
    }

    fn read(&self, _: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let (rank, columns) = (self.right.shape[0], self.right.shape[1]);
        let rows = out.len() / columns;
        let (left, right) =
            (self.left.values(first_row, rows * rank)?, self.right.values(0, rank * columns)?);
        let lengths = self.lengths.as_ref().map(|lengths| lengths.values(first_row, rows)).transpose()?;
        self.base.read(Plane::Weights, first_row, out)?;
        for (index, (row, factors)) in out.chunks_mut(columns).zip(left.chunks(rank)).enumerate() {
            for (factor, direction) in
                factors.iter().map(|factor| factor * self.scale).zip(right.chunks(columns))
            {
                row.iter_mut().zip(direction).for_each(|(weight, value)| *weight += factor * value);
            }
            if let Some(lengths) = &lengths {
                let length = row.iter().map(|weight| f64::from(*weight).powi(2)).sum::<f64>().sqrt() as f32;
                row.iter_mut().for_each(|weight| *weight *= lengths[index] / length);
            }
        }
        Ok(())
    }
}

impl Tensor for Patched {
    fn storage(&self) -> Storage {
        changed(&self.base)
    }

    fn read(&self, _: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        self.base.read(Plane::Weights, first_row, out)?;
        let columns = self.rows.shape[1];
        self.ids.iter().enumerate().try_for_each(|(index, id)| {
            let row = id.checked_sub(first_row).and_then(|row| out.chunks_mut(columns).nth(row));
            row.map_or(Ok(()), |row| self.rows.read(Plane::Weights, index, row))
        })
    }
}
