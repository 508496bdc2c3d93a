//! Folds channel scales into a model: a matrix's columns are scaled up, and whatever produces its input is scaled down.
//! The model computes the same, but the columns whose errors cost most get the finer steps.

use std::collections::HashMap;

use enginery_model::{Description, Fold, Result, Role, Weights};

use super::inputs::multiply_columns;

/// A checkpoint's weights with scales folded in.
pub struct FoldedWeights<'a> {
    checkpoint: &'a dyn Weights,
    row_factors: HashMap<Role, Vec<f32>>,
    /// A norm or a bias counts as one row, so its factors are among these.
    column_factors: HashMap<Role, Vec<f32>>,
}

impl<'a> FoldedWeights<'a> {
    pub fn new(checkpoint: &'a dyn Weights) -> Self {
        Self { checkpoint, row_factors: HashMap::new(), column_factors: HashMap::new() }
    }

    /// Multiplies the columns of the fold's readers by `scales`, and divides its source to match.
    pub fn add(&mut self, fold: &Fold, scales: &[f32]) {
        let model = self.checkpoint.description();
        let mut inverses = vec![1.0; fold.source_feature(scales.len() - 1) + 1];
        for (column, scale) in scales.iter().enumerate() {
            inverses[fold.source_feature(column)] = 1.0 / scale;
        }
        for reader in &fold.readers {
            self.column_factors.insert(*reader, scales.to_vec());
        }
        if let Some(bias) = model.bias(fold.source) {
            self.column_factors.insert(bias, inverses.clone());
        }
        if fold.source.is_vector() {
            self.column_factors.insert(fold.source, inverses);
        } else {
            self.row_factors.insert(fold.source, inverses);
        }
    }

    pub fn changed_roles(&self) -> impl Iterator<Item = Role> {
        self.row_factors.keys().chain(self.column_factors.keys()).copied()
    }

    /// The largest magnitude of the role's output, given the `peaks` of its features before any fold.
    pub fn output_peak(&self, role: Role, peaks: &[f32]) -> f32 {
        let factor = |feature: usize| self.row_factors.get(&role).map_or(1.0, |factors| factors[feature]);
        peaks.iter().enumerate().map(|(feature, peak)| peak * factor(feature)).fold(0.0, f32::max)
    }
}

impl Weights for FoldedWeights<'_> {
    fn description(&self) -> &Description {
        self.checkpoint.description()
    }

    fn name(&self, role: Role) -> String {
        self.checkpoint.name(role)
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        self.checkpoint.read(role, first_row, out)?;
        if let Some(factors) = self.column_factors.get(&role) {
            multiply_columns(out, factors);
        }
        if let Some(factors) = self.row_factors.get(&role) {
            let columns = self.description().shape(role).columns;
            for (row, factor) in out.chunks_mut(columns).zip(&factors[first_row..]) {
                for value in row {
                    *value *= factor;
                }
            }
        }
        Ok(())
    }
}
