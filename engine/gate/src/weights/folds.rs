//! The channel scales that a calibration has folded into an engine, and the checkpoint with those scales applied.
//!
//! A calibration multiplies one tensor's output channels by some scales, and divides the next tensor's input channels
//! by the same. Any scales leave the model as it is, provided that both tensors have them. So they are read off the
//! first tensor of the engine, and expected in the second.

use std::collections::HashMap;
use std::ops::{Range, RangeInclusive};
use std::path::Path;

use enginery_model::files::GGUF;
use enginery_model::{Description, Fold, LoraFactors, Result, Role, Shape, Weights};
use enginery_reference::Matrix;

use super::gguf::GgufWeights;

/// A scale outside this range is damage, not calibration.
const PLAUSIBLE_SCALES: RangeInclusive<f32> = 1.0 / 400.0..=400.0;
/// A scale that is estimated from a column is clamped to between this and its reciprocal.
const MAX_SCALE_FROM_COLUMN: f32 = 256.0;
const ROWS_PER_READ: usize = 1024;

/// The scales that are folded into each layer of an engine. An adapter for that engine must have them too.
pub struct FoldedScales<'a> {
    layers: Vec<FoldedLayer<'a>>,
}

impl<'a> FoldedScales<'a> {
    pub fn read(engine: &Path, checkpoint: &'a dyn Weights) -> Result<Self> {
        let model = checkpoint.description();
        let engine_weights = GgufWeights::open(&engine.join(GGUF), model)?;
        let layers =
            (0..model.layers.len()).map(|layer| FoldedLayer::new(checkpoint, &engine_weights, layer));
        Ok(Self { layers: layers.collect::<Result<_>>()? })
    }

    /// Folds the role's scales into a LoRA's factors for that role.
    pub fn apply(&self, role: Role, factors: &mut LoraFactors) {
        // A prediction layer is not calibrated, and so is not among the layers.
        if let Some(layer) = role.layer().and_then(|layer| self.layers.get(layer)) {
            layer.scale_lora(role, factors);
        }
    }
}

/// The checkpoint with the engine's scales folded into one layer. Roles of other layers read unchanged.
pub struct FoldedLayer<'a> {
    checkpoint: &'a dyn Weights,
    pub layer: usize,
    row_scales: HashMap<Role, Vec<f32>>,
    /// A norm or a bias is one row, so its scales are here.
    column_scales: HashMap<Role, Vec<f32>>,
}

impl<'a> FoldedLayer<'a> {
    pub fn new(checkpoint: &'a dyn Weights, engine: &dyn Weights, layer: usize) -> Result<Self> {
        let model = checkpoint.description();
        let mut folded =
            Self { checkpoint, layer, row_scales: HashMap::new(), column_scales: HashMap::new() };
        for fold in model.blocks_of_layer(layer).flat_map(|block| model.folds(block)) {
            if fold.source.is_vector() {
                folded.read_norm_scales(engine, &fold)?;
            } else {
                folded.read_matrix_scales(engine, &fold)?;
            }
        }
        Ok(folded)
    }

    /// Reads the scales off a norm, and gives their reciprocals to the matrices that consume it.
    fn read_norm_scales(&mut self, engine: &dyn Weights, fold: &Fold) -> Result<()> {
        let norm = fold.source;
        let engine_norm = engine.read_all(norm)?;
        let checkpoint_norm = self.checkpoint.read_all(norm)?;
        let ratios = engine_norm.iter().zip(&checkpoint_norm).map(|(engine, checkpoint)| engine / checkpoint);
        let scales: Vec<f32> = ratios.map(plausible_or_one).collect();

        self.scale_readers(fold, &scales);
        if let Some(bias) = self.description().bias(norm) {
            self.column_scales.insert(bias, scales.clone());
        }
        self.column_scales.insert(norm, scales);
        Ok(())
    }

    /// Gives the reciprocals of the source's `scales` to the columns of the fold's readers.
    fn scale_readers(&mut self, fold: &Fold, scales: &[f32]) {
        let columns = self.description().shape(fold.readers[0]).columns;
        let reciprocals: Vec<f32> =
            (0..columns).map(|column| scales[fold.source_feature(column)].recip()).collect();
        for reader in &fold.readers {
            self.column_scales.insert(*reader, reciprocals.clone());
        }
    }

    /// Reads the scales off the rows of a matrix, and gives their reciprocals to the matrices that consume it.
    fn read_matrix_scales(&mut self, engine: &dyn Weights, fold: &Fold) -> Result<()> {
        let model = self.checkpoint.description();
        let producer = fold.source;
        let consumer = fold.readers[0];
        let mut scales = self.estimate_row_scales(engine, producer)?;

        // A row that was rounded to zero says nothing of its scale, but the column that consumes it does.
        if !scales.iter().all(|scale| PLAUSIBLE_SCALES.contains(scale)) {
            for (column, fit) in fit_columns(engine, self.checkpoint, consumer)?.into_iter().enumerate() {
                let scale = &mut scales[fold.source_feature(column)];
                if !PLAUSIBLE_SCALES.contains(scale) {
                    let ratio = fit.ratio.clamp(1.0 / MAX_SCALE_FROM_COLUMN, MAX_SCALE_FROM_COLUMN);
                    *scale = plausible_or_one(ratio.recip());
                }
            }
        }

        self.scale_readers(fold, &scales);
        if let Some(bias) = model.bias(producer) {
            self.column_scales.insert(bias, scales.clone());
        }
        self.row_scales.insert(producer, scales);
        Ok(())
    }

    /// Estimates by least squares how many times as large each row is in the engine. The column scales that are
    /// known so far are taken into account.
    fn estimate_row_scales(&self, engine: &dyn Weights, role: Role) -> Result<Vec<f32>> {
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let row_count = self.description().shape(role).rows;
        let mut scales = Vec::new();
        for rows in row_ranges(row_count) {
            let actual = Matrix::read(engine, role, rows.clone())?;
            let expected = Matrix::read(self, role, rows)?;
            for row in 0..actual.rows() {
                let expected_row = expected.row(row);
                scales.push(dot(actual.row(row), expected_row) / dot(expected_row, expected_row));
            }
        }
        Ok(scales)
    }

    fn scale_lora(&self, role: Role, factors: &mut LoraFactors) {
        if let Some(scales) = self.row_scales.get(&role) {
            for (row, &scale) in factors.left.chunks_mut(factors.rank).zip(scales) {
                multiply(row, scale);
            }
        }
        if let Some(scales) = self.column_scales.get(&role) {
            for (value, scale) in factors.right.iter_mut().zip(scales.iter().cycle()) {
                *value *= scale;
            }
        }
    }
}

impl Weights for FoldedLayer<'_> {
    fn description(&self) -> &Description {
        self.checkpoint.description()
    }

    fn name(&self, role: Role) -> String {
        self.checkpoint.name(role)
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        self.checkpoint.read(role, first_row, out)?;
        let columns = self.description().shape(role).columns;
        let row_scales = self.row_scales.get(&role);
        let column_scales = self.column_scales.get(&role);
        for (row, values) in (first_row..).zip(out.chunks_mut(columns)) {
            if let Some(scales) = column_scales {
                for (value, scale) in values.iter_mut().zip(scales) {
                    *value *= scale;
                }
            }
            if let Some(scales) = row_scales {
                multiply(values, scales[row]);
            }
        }
        Ok(())
    }
}

/// How one column of the engine relates to the column that was expected.
pub struct ColumnFit {
    /// How many times as large the engine's column is, by least squares.
    pub ratio: f32,
    /// The expected column's norm, as a multiple of the root mean square of all columns' norms.
    pub relative_size: f32,
}

/// Fits each column of the role. Rows are weighted so that each counts alike, whatever its norm.
pub fn fit_columns(engine: &dyn Weights, expected: &dyn Weights, role: Role) -> Result<Vec<ColumnFit>> {
    let Shape { rows: row_count, columns } = expected.description().shape(role);
    let mut products = vec![0.0f32; columns];
    let mut squares = vec![0.0f32; columns];
    for rows in row_ranges(row_count) {
        let actual_rows = Matrix::read(engine, role, rows.clone())?;
        let expected_rows = Matrix::read(expected, role, rows)?;
        for (actual_row, expected_row) in
            actual_rows.values.chunks(columns).zip(expected_rows.values.chunks(columns))
        {
            // A row that was rounded to zero would pull every ratio down.
            let row_weight = if actual_row.iter().any(|value| *value != 0.0) {
                expected_row.iter().map(|value| value * value).sum::<f32>().max(1e-12).recip()
            } else {
                0.0
            };
            let sums = products.iter_mut().zip(&mut squares);
            for ((product, square), (actual, expected)) in sums.zip(actual_row.iter().zip(expected_row)) {
                *product += row_weight * actual * expected;
                *square += row_weight * expected * expected;
            }
        }
    }
    let mean_square = squares.iter().sum::<f32>() / columns as f32;
    let fits = products.iter().zip(&squares).map(|(product, square)| ColumnFit {
        ratio: product / square,
        relative_size: (square / mean_square).sqrt(),
    });
    Ok(fits.collect())
}

fn row_ranges(row_count: usize) -> impl Iterator<Item = Range<usize>> {
    (0..row_count).step_by(ROWS_PER_READ).map(move |first| first..row_count.min(first + ROWS_PER_READ))
}

fn plausible_or_one(scale: f32) -> f32 {
    if PLAUSIBLE_SCALES.contains(&scale) { scale } else { 1.0 }
}

fn multiply(values: &mut [f32], scale: f32) {
    for value in values {
        *value *= scale;
    }
}
