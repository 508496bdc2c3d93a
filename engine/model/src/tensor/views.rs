//! Tensors that are made of the rows and columns of other tensors.

use super::{Plane, SharedTensor, Storage, Tensor};
use crate::Result;

/// Tensors of equal height, one below the other.
pub struct RowConcat {
    pub parts: Vec<SharedTensor>,
    pub rows_per_part: usize,
    pub columns: usize,
}

/// Tensors of equal width, side by side.
pub struct ColumnConcat {
    pub parts: Vec<SharedTensor>,
    pub columns_per_part: usize,
}

/// Some rows of a tensor, in any order.
pub struct RowSelection {
    pub source: SharedTensor,
    pub columns: usize,
    /// Gives the rows of `source` that a row of this tensor, and those after it, come from.
    pub source_rows: Box<dyn Fn(usize) -> RowRun + Send + Sync>,
}

/// Consecutive rows of a tensor.
pub struct RowRun {
    pub first: usize,
    pub count: usize,
}

impl RowRun {
    /// All rows from `first` on.
    pub fn starting_at(first: usize) -> Self {
        Self { first, count: usize::MAX }
    }
}

/// Concatenated tensors keep their quantization scales only if they are all stored alike.
fn common_storage(parts: &[SharedTensor]) -> Storage {
    let first = parts[0].storage();
    if parts.iter().all(|part| part.storage() == first) { first } else { Storage::Float32 }
}

/// Fills `out` run by run. `read_run` gets a row and the unfilled rest of `out`, and returns how many rows it filled.
fn read_in_runs(
    row_length: usize,
    first_row: usize,
    out: &mut [f32],
    read_run: impl Fn(usize, &mut [f32]) -> Result<usize>,
) -> Result<()> {
    let mut filled_rows = 0;
    while filled_rows * row_length < out.len() {
        filled_rows += read_run(first_row + filled_rows, &mut out[filled_rows * row_length..])?;
    }
    Ok(())
}

impl Tensor for RowConcat {
    fn storage(&self) -> Storage {
        common_storage(&self.parts)
    }

    fn read(&self, plane: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let row_length = plane.row_length(self.columns);
        read_in_runs(row_length, first_row, out, |row, out| {
            let part = &self.parts[row / self.rows_per_part];
            let row_in_part = row % self.rows_per_part;
            let rows = (self.rows_per_part - row_in_part).min(out.len() / row_length);
            part.read(plane, row_in_part, &mut out[..rows * row_length])?;
            Ok(rows)
        })
    }
}

impl Tensor for ColumnConcat {
    fn storage(&self) -> Storage {
        common_storage(&self.parts)
    }

    fn read(&self, plane: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let part_length = plane.row_length(self.columns_per_part);
        let mut part_rows = vec![0.0; out.len() / self.parts.len()];
        for (index, part) in self.parts.iter().enumerate() {
            part.read(plane, first_row, &mut part_rows)?;
            let destinations = out.chunks_mut(part_length).skip(index).step_by(self.parts.len());
            for (destination, row) in destinations.zip(part_rows.chunks(part_length)) {
                destination.copy_from_slice(row);
            }
        }
        Ok(())
    }
}

impl Tensor for RowSelection {
    fn storage(&self) -> Storage {
        self.source.storage()
    }

    fn read(&self, plane: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let row_length = plane.row_length(self.columns);
        read_in_runs(row_length, first_row, out, |row, out| {
            let run = (self.source_rows)(row);
            let rows = run.count.min(out.len() / row_length);
            self.source.read(plane, run.first, &mut out[..rows * row_length])?;
            Ok(rows)
        })
    }
}
