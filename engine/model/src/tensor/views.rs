//! Tensors that are made of the rows and columns of others.

use super::{Plane, Shared, Storage, Tensor};
use crate::Result;

/// Parts of equal height, one below the other.
pub struct Stack {
    pub parts: Vec<Shared>,
    pub height: usize,
    pub columns: usize,
}

/// Parts of equal width, side by side.
pub struct Beside {
    pub parts: Vec<Shared>,
    pub width: usize,
}

/// Some rows of a tensor, in any order.
pub struct Rearranged {
    pub whole: Shared,
    pub columns: usize,
    /// Where a row lies, and how many lie in order from there.
    pub run: Box<dyn Fn(usize) -> (usize, usize) + Send + Sync>,
}

/// Only parts that are all stored alike keep their scales.
fn storage(parts: &[Shared]) -> Storage {
    let first = parts[0].storage();
    if parts.iter().all(|part| part.storage() == first) { first } else { Storage::Float32 }
}

/// `read` gets a first row and the rest of `out`, and tells how many rows it has filled.
fn in_runs(
    width: usize,
    first_row: usize,
    out: &mut [f32],
    read: impl Fn(usize, &mut [f32]) -> Result<usize>,
) -> Result<()> {
    let mut done = 0;
    while done * width < out.len() {
        done += read(first_row + done, &mut out[done * width..])?;
    }
    Ok(())
}

impl Tensor for Stack {
    fn storage(&self) -> Storage {
        storage(&self.parts)
    }

    fn read(&self, plane: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let width = plane.width(self.columns);
        in_runs(width, first_row, out, |row, out| {
            let rows = (self.height - row % self.height).min(out.len() / width);
            self.parts[row / self.height]
                .read(plane, row % self.height, &mut out[..rows * width])
                .map(|()| rows)
        })
    }
}

impl Tensor for Beside {
    fn storage(&self) -> Storage {
        storage(&self.parts)
    }

    fn read(&self, plane: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let (width, count) = (plane.width(self.width), self.parts.len());
        let mut share = vec![0.0; out.len() / count];
        for (index, part) in self.parts.iter().enumerate() {
            part.read(plane, first_row, &mut share)?;
            let places = out.chunks_mut(width).skip(index).step_by(count);
            places.zip(share.chunks(width)).for_each(|(place, row)| place.copy_from_slice(row));
        }
        Ok(())
    }
}

impl Tensor for Rearranged {
    fn storage(&self) -> Storage {
        self.whole.storage()
    }

    fn read(&self, plane: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let width = plane.width(self.columns);
        in_runs(width, first_row, out, |row, out| {
            let (there, rows) = (self.run)(row);
            let rows = rows.min(out.len() / width);
            self.whole.read(plane, there, &mut out[..rows * width]).map(|()| rows)
        })
    }
}
