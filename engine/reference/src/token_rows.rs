//! Which window and which position each row of the activations belongs to.

use std::ops::Range;

use enginery_model::Rope;
use rayon::prelude::*;

use crate::matrix::Matrix;
use crate::reference::Reference;
use crate::rope::Rotations;

pub struct TokenRows {
    /// The rows of each window. No op lets a token see another window.
    pub windows: Vec<Range<usize>>,
    /// The position of each row within its window.
    pub positions: Vec<usize>,
}

impl TokenRows {
    pub fn new(reference: &Reference, windows: &[&[u32]]) -> Self {
        let mut rows = Self { windows: Vec::new(), positions: Vec::new() };
        for ids in windows {
            let first_row = rows.positions.len();
            rows.positions.extend(reference.row_positions(ids.len()));
            rows.windows.push(first_row..rows.positions.len());
        }
        rows
    }

    /// Each window has its rotations, because LongRoPE's depend on the window's length.
    pub fn rotations(&self, rope: Option<&Rope>) -> Vec<Rotations> {
        let rotations = |tokens: &Range<usize>| Rotations::new(rope, &self.positions[tokens.clone()]);
        self.windows.par_iter().map(rotations).collect()
    }

    /// Rotates the first features of each head.
    pub fn rotate(&self, x: Matrix, head_size: usize, rotations: &[Rotations]) -> Matrix {
        x.map_rows(|index, row| {
            let window = self.windows.partition_point(|tokens| tokens.end <= index);
            let token = index - self.windows[window].start;
            for head in row.chunks_mut(head_size) {
                rotations[window].rotate(token, head);
            }
        })
    }
}
