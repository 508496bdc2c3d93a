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

    pub fn is_finite(&self) -> bool {
        self.values.iter().all(|value| value.is_finite())
    }

    pub fn transposed(&self) -> Self {
        let column = |column| self.values[column..].iter().step_by(self.columns).copied();
        Self { values: (0..self.columns).flat_map(column).collect(), columns: self.rows() }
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

    pub fn scaled(self, factor: f64) -> Self {
        self.change_rows(|_, row| row.iter_mut().for_each(|value| *value *= factor as f32))
    }
}
