use std::ops::Range;

use enginery_model::{Result, Role, Weights};
use rayon::prelude::*;

/// Values row by row. In activations, a row belongs to a token.
#[derive(Clone)]
pub struct Matrix {
    pub values: Vec<f32>,
    pub columns: usize,
}

impl Matrix {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        Self { values: vec![0.0; rows * columns], columns }
    }

    pub fn of_rows<'a>(columns: usize, rows: impl Iterator<Item = &'a [f32]>) -> Self {
        Self { values: rows.collect::<Vec<_>>().concat(), columns }
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.columns
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.columns..][..self.columns]
    }

    /// The largest magnitude.
    pub fn peak(&self) -> f32 {
        self.values.iter().fold(0.0, |peak: f32, value| peak.max(value.abs()))
    }

    pub fn is_finite(&self) -> bool {
        self.values
            .par_chunks(1 << 16)
            .all(|part| part.iter().fold(true, |all, value| all & value.is_finite()))
    }

    pub fn transposed(&self) -> Self {
        // A cache line of each row at a time.
        const BAND: usize = 16;
        let rows = self.rows();
        let mut result = Self::zeros(self.columns, rows);
        result.values.par_chunks_mut(BAND * rows.max(1)).enumerate().with_min_len(8).for_each(
            |(index, band)| {
                for row in 0..rows {
                    band[row..]
                        .iter_mut()
                        .step_by(rows)
                        .zip(&self.row(row)[BAND * index..])
                        .for_each(|(to, x)| *to = *x);
                }
            },
        );
        result
    }

    /// Rows of one of a model's matrices.
    pub fn read(weights: &dyn Weights, role: Role, rows: Range<usize>) -> Result<Self> {
        let mut matrix = Self::zeros(rows.len(), weights.description().shape(role).1);
        let tasks = matrix.values.par_chunks_mut(64 * matrix.columns).enumerate();
        tasks.try_for_each(|(index, out)| weights.read(role, rows.start + 64 * index, out))?;
        Ok(matrix)
    }

    /// `change` gets each row with its index, on all threads.
    pub fn change_rows(mut self, change: impl Fn(usize, &mut [f32]) + Sync) -> Self {
        let rows = self.values.par_chunks_mut(self.columns).enumerate();
        rows.with_min_len(16).for_each(|(index, row)| change(index, row));
        self
    }

    /// Joins each value with the one at the same place in `other`.
    pub fn join(self, other: &Self, join: impl Fn(f32, f32) -> f32 + Sync) -> Self {
        self.change_rows(|index, row| {
            row.iter_mut().zip(other.row(index)).for_each(|(value, other)| *value = join(*value, *other));
        })
    }

    pub fn plus(self, other: &Self) -> Self {
        self.join(other, |a, b| a + b)
    }

    pub fn scaled(self, factor: f64) -> Self {
        if factor == 1.0 {
            return self;
        }
        self.change_rows(|_, row| row.iter_mut().for_each(|value| *value *= factor as f32))
    }
}
