//! A dense f32 matrix.

use std::convert::Infallible;
use std::ops::Range;

use enginery_model::{Result, Role, Weights};
use rayon::prelude::*;

/// The values are stored row by row. In activations, a row belongs to a token.
#[derive(Clone)]
pub struct Matrix {
    pub values: Vec<f32>,
    pub columns: usize,
}

impl Matrix {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        Self { values: vec![0.0; rows * columns], columns }
    }

    pub(crate) fn zeros_like(&self) -> Self {
        Self::zeros(self.rows(), self.columns)
    }

    pub fn from_rows<'a>(columns: usize, rows: impl Iterator<Item = &'a [f32]>) -> Self {
        Self { values: rows.collect::<Vec<_>>().concat(), columns }
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.columns
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.columns..][..self.columns]
    }

    pub(crate) fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.columns..][..self.columns]
    }

    /// One head's part of these rows, which have `heads` heads side by side.
    pub(crate) fn head(&self, heads: usize, rows: Range<usize>, head: usize) -> Self {
        let size = self.columns / heads;
        Self::from_rows(size, rows.map(|row| &self.row(row)[head * size..][..size]))
    }

    /// Adds the rows of `addend` to one head of the rows from `first_row` on.
    pub(crate) fn add_head(&mut self, first_row: usize, head: usize, addend: &Self) {
        for (row, values) in (first_row..).zip(addend.values.chunks(addend.columns)) {
            add_into(&mut self.row_mut(row)[head * addend.columns..], values);
        }
    }

    /// The largest magnitude.
    pub fn peak(&self) -> f32 {
        self.values.iter().fold(0.0, |peak: f32, value| peak.max(value.abs()))
    }

    pub fn is_finite(&self) -> bool {
        self.values
            .par_chunks(1 << 16)
            .all(|part| part.iter().fold(true, |is_finite, value| is_finite & value.is_finite()))
    }

    pub(crate) fn column_range(&self, columns: Range<usize>) -> Self {
        Self::from_rows(columns.len(), self.values.chunks(self.columns).map(|row| &row[columns.clone()]))
    }

    /// Joins matrices that have the same number of rows.
    pub(crate) fn side_by_side(parts: &[Self]) -> Self {
        let pieces = (0..parts[0].rows()).flat_map(|row| parts.iter().map(move |part| part.row(row)));
        Self::from_rows(parts.iter().map(|part| part.columns).sum(), pieces)
    }

    pub fn transposed(&self) -> Self {
        // Each task reads one cache line of every row.
        const BAND: usize = 16;
        let rows = self.rows();
        let mut result = Self::zeros(self.columns, rows);
        let bands = result.values.par_chunks_mut(BAND * rows.max(1)).enumerate().with_min_len(8);
        bands.for_each(|(index, band)| {
            for row in 0..rows {
                for (out, value) in band[row..].iter_mut().step_by(rows).zip(&self.row(row)[BAND * index..]) {
                    *out = *value;
                }
            }
        });
        result
    }

    pub fn read_all(weights: &dyn Weights, role: Role) -> Result<Self> {
        let rows = weights.description().shape(role).rows;
        Self::read(weights, role, 0..rows)
    }

    /// Reads rows of one of a model's matrices, on all threads.
    pub fn read(weights: &dyn Weights, role: Role, rows: Range<usize>) -> Result<Self> {
        let mut matrix = Self::zeros(rows.len(), weights.description().shape(role).columns);
        let tasks = matrix.values.par_chunks_mut(64 * matrix.columns).enumerate();
        tasks.try_for_each(|(index, out)| weights.read(role, rows.start + 64 * index, out))?;
        Ok(matrix)
    }

    /// `change` gets each row with its index, on all threads.
    pub fn map_rows(mut self, change: impl Fn(usize, &mut [f32]) + Sync) -> Self {
        let rows = self.values.par_chunks_mut(self.columns).enumerate();
        rows.with_min_len(16).for_each(|(index, row)| change(index, row));
        self
    }

    pub(crate) fn map_values(self, change: impl Fn(f32) -> f32 + Sync) -> Self {
        self.map_rows(|_, row| {
            for value in row {
                *value = change(*value);
            }
        })
    }

    /// Combines each value with the one at the same place in `rhs`.
    pub(crate) fn zip_with(self, rhs: &Self, combine: impl Fn(f32, f32) -> f32 + Sync) -> Self {
        self.map_rows(|index, row| {
            for (value, rhs) in row.iter_mut().zip(rhs.row(index)) {
                *value = combine(*value, *rhs);
            }
        })
    }

    pub fn plus(self, rhs: &Self) -> Self {
        self.zip_with(rhs, |a, b| a + b)
    }

    pub fn minus(self, rhs: &Self) -> Self {
        self.zip_with(rhs, |a, b| a - b)
    }

    /// Adds `addend` to every row.
    pub(crate) fn plus_row(self, addend: &[f32]) -> Self {
        self.map_rows(|_, row| add_into(row, addend))
    }

    pub fn scaled(self, factor: f64) -> Self {
        if factor == 1.0 { self } else { self.scale_rows(|_| factor as f32) }
    }

    /// Multiplies each row by the factor for its index.
    pub fn scale_rows(self, factor: impl Fn(usize) -> f32 + Sync) -> Self {
        self.map_rows(|index, row| {
            let factor = factor(index);
            for value in row {
                *value *= factor;
            }
        })
    }

    /// Serves this matrix's rows to a streamed product.
    pub(crate) fn row_reader(&self) -> impl Fn(usize, &mut [f32]) -> Result<(), Infallible> + Sync {
        |first_row, out| {
            out.copy_from_slice(&self.values[first_row * self.columns..][..out.len()]);
            Ok(())
        }
    }
}

#[inline]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    // Separate sums let the loop vectorize.
    let mut sums = [0.0; 16];
    let (a_chunks, a_rest) = a.as_chunks::<16>();
    let (b_chunks, b_rest) = b.as_chunks::<16>();
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..16 {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

pub fn add_into(sums: &mut [f32], addends: &[f32]) {
    for (sum, addend) in sums.iter_mut().zip(addends) {
        *sum += addend;
    }
}
