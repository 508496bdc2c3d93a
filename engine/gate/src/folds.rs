//! The checkpoint, with the scales that a calibration has moved between neighbouring tensors.
//!
//! They are read off the engine. Any scales leave the model as it is, provided that both neighbours have them.

use std::collections::HashMap;

use enginery_model::{Description, NormPlace, Part, Result, Role, Weights};
use enginery_reference::{Block, Matrix};

/// A larger factor is damage.
const FACTORS: std::ops::RangeInclusive<f32> = 1.0 / 400.0..=400.0;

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
            let factors = this.row_factors(engine, source)?;
            // Several heads may share one head of values.
            let (size, columns) = (model.head_size, model.shape(reader).1);
            let row = |column: usize| column / size / (columns / factors.len()) * size + column % size;
            this.columns.insert(reader, (0..columns).map(|column| factors[row(column)].recip()).collect());
            this.columns.extend(model.bias(source).map(|bias| (bias, factors.clone())));
            this.rows.insert(source, factors);
        }
        Ok(this)
    }

    fn row_factors(&self, engine: &dyn Weights, role: Role) -> Result<Vec<f32>> {
        let (count, mut factors) = (self.description().shape(role).0, Vec::new());
        for rows in (0..count).step_by(1024).map(|first| first..count.min(first + 1024)) {
            let (ours, theirs) = (Matrix::read(engine, role, rows.clone())?, Matrix::read(self, role, rows)?);
            let dot =
                |a: &Matrix, row| a.row(row).iter().zip(theirs.row(row)).map(|(a, b)| a * b).sum::<f32>();
            factors.extend((0..ours.rows()).map(|row| plausible(dot(&ours, row) / dot(&theirs, row))));
        }
        Ok(factors)
    }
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
