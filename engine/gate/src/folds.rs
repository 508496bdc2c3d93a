//! The checkpoint, with the scales that a calibration has moved between neighbouring tensors.
//!
//! They are read off the engine. Any scales leave the model as it is, provided that both neighbours have them.

use std::collections::HashMap;
use std::path::Path;

use enginery_model::files::GGUF;
use enginery_model::{Description, Factors, NormPlace, Part, Result, Role, Weights};
use enginery_reference::{Block, Matrix};

use crate::stored::ReadBack;

/// A larger factor is damage.
const FACTORS: std::ops::RangeInclusive<f32> = 1.0 / 400.0..=400.0;

/// The scales that a calibration has moved between an engine's tensors. An adapter must have them too.
pub struct Folds<'a>(Vec<Refolded<'a>>);

impl<'a> Folds<'a> {
    pub fn read(engine: &Path, checkpoint: &'a dyn Weights) -> Result<Self> {
        let model = checkpoint.description();
        let stored = ReadBack::open(&engine.join(GGUF), model)?;
        (0..model.layers)
            .map(|layer| Refolded::new(checkpoint, &stored, layer))
            .collect::<Result<_>>()
            .map(Self)
    }

    pub fn apply(&self, role: Role, factors: &mut Factors) {
        role.layer().into_iter().for_each(|layer| self.0[layer].scale(role, factors));
    }
}

pub struct Refolded<'a> {
    checkpoint: &'a dyn Weights,
    /// Factors for a role's rows and for its columns. A vector is one row.
    rows: HashMap<Role, Vec<f32>>,
    columns: HashMap<Role, Vec<f32>>,
}

impl<'a> Refolded<'a> {
    /// It is right for the roles of this layer.
    pub fn new(checkpoint: &'a dyn Weights, engine: &dyn Weights, layer: usize) -> Result<Self> {
        let model = checkpoint.description();
        let mut this = Self { checkpoint, rows: HashMap::new(), columns: HashMap::new() };
        let of = |parts: &'static [Part]| {
            model.layer_weights(layer).filter(|role| parts.iter().any(|part| role.part() == Some(*part)))
        };
        let readers: [&[Part]; 2] = [&Part::PROJECTIONS, &[Part::Router, Part::Gate, Part::Up]];
        for (block, readers) in
            Block::BOTH.into_iter().zip(readers).filter(|_| model.norm_place != NormPlace::After)
        {
            let norm = block.norms(layer)[0];
            let pairs = engine.read_all(norm)?.into_iter().zip(checkpoint.read_all(norm)?);
            let factors: Vec<f32> = pairs.map(|(ours, theirs)| plausible(ours / theirs)).collect();
            this.columns.extend(
                of(readers).map(|role| (role, factors.iter().map(|factor| factor.recip()).collect())),
            );
            this.columns
                .extend([norm].into_iter().chain(model.bias(norm)).map(|role| (role, factors.clone())));
        }
        let sources = of(if model.gated { &[Part::Value, Part::Up] } else { &[Part::Value] });
        for (source, reader) in sources.zip(of(&[Part::Output, Part::Down])) {
            let mut factors = this.row_factors(engine, source)?;
            // Several heads may share one head of values.
            let (size, columns) = (model.head_size, model.shape(reader).1);
            let sharers = columns / factors.len();
            let row = |column: usize| column / size / sharers * size + column % size;
            // A row that was rounded away tells nothing, but its column does.
            if !factors.iter().all(|factor| FACTORS.contains(factor)) {
                for (column, (ratio, _)) in column_ratios(engine, checkpoint, reader)?.into_iter().enumerate()
                {
                    if !FACTORS.contains(&factors[row(column)]) {
                        factors[row(column)] = plausible(ratio.clamp(1.0 / 256.0, 256.0).recip());
                    }
                }
            }
            this.columns.insert(reader, (0..columns).map(|column| factors[row(column)].recip()).collect());
            this.columns.extend(model.bias(source).map(|bias| (bias, factors.clone())));
            this.rows.insert(source, factors);
        }
        Ok(this)
    }

    pub fn scale(&self, role: Role, Factors { rank, left, right }: &mut Factors) {
        for (row, factor) in left.chunks_mut(*rank).zip(self.rows.get(&role).into_iter().flatten()) {
            row.iter_mut().for_each(|value| *value *= factor);
        }
        let columns = self.columns.get(&role).into_iter().flatten().cycle();
        right.iter_mut().zip(columns).for_each(|(value, factor)| *value *= factor);
    }

    fn row_factors(&self, engine: &dyn Weights, role: Role) -> Result<Vec<f32>> {
        let (count, mut factors) = (self.description().shape(role).0, Vec::new());
        for rows in (0..count).step_by(1024).map(|first| first..count.min(first + 1024)) {
            let (ours, theirs) = (Matrix::read(engine, role, rows.clone())?, Matrix::read(self, role, rows)?);
            let dot =
                |a: &Matrix, row| a.row(row).iter().zip(theirs.row(row)).map(|(a, b)| a * b).sum::<f32>();
            factors.extend((0..ours.rows()).map(|row| dot(&ours, row) / dot(&theirs, row)));
        }
        Ok(factors)
    }
}

/// For each column of the role: how many times as large the engine has it, and its size as a multiple of the usual.
/// Every row counts alike.
pub fn column_ratios(engine: &dyn Weights, checkpoint: &dyn Weights, role: Role) -> Result<Vec<(f32, f32)>> {
    let (count, columns) = checkpoint.description().shape(role);
    let mut sums = vec![(0.0, 0.0); columns];
    for rows in (0..count).step_by(1024).map(|first| first..count.min(first + 1024)) {
        let (ours, theirs) =
            (Matrix::read(engine, role, rows.clone())?, Matrix::read(checkpoint, role, rows)?);
        for (ours, theirs) in ours.values.chunks(columns).zip(theirs.values.chunks(columns)) {
            // A row that was rounded away would pull every ratio down.
            let is_there = ours.iter().any(|value| *value != 0.0);
            let share =
                if is_there { theirs.iter().map(|x| x * x).sum::<f32>().max(1e-12).recip() } else { 0.0 };
            for (sum, (a, b)) in sums.iter_mut().zip(ours.iter().zip(theirs)) {
                *sum = (sum.0 + share * a * b, sum.1 + share * b * b);
            }
        }
    }
    let usual = sums.iter().map(|(_, square)| square).sum::<f32>() / columns as f32;
    Ok(sums.into_iter().map(|(product, square)| (product / square, (square / usual).sqrt())).collect())
}

fn plausible(factor: f32) -> f32 {
    if FACTORS.contains(&factor) { factor } else { 1.0 }
}

impl Weights for Refolded<'_> {
    fn description(&self) -> &Description {
        self.checkpoint.description()
    }

    fn name(&self, role: Role) -> String {
        self.checkpoint.name(role)
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        self.checkpoint.read(role, first_row, out)?;
        let (rows, columns) = (self.rows.get(&role), self.columns.get(&role));
        for (row, values) in (first_row..).zip(out.chunks_mut(self.description().shape(role).1)) {
            columns.inspect(|factors| {
                values.iter_mut().zip(*factors).for_each(|(value, factor)| *value *= factor)
            });
            rows.inspect(|factors| values.iter_mut().for_each(|value| *value *= factors[row]));
        }
        Ok(())
    }
}
