//! Scales a matrix's columns up and whatever makes its input down. The model stays the same, but the columns whose
//! errors cost most get the finer steps.

use std::collections::HashMap;

use enginery_model::{Description, NormPlace, Part, Result, Role, Weights};
use enginery_reference::{Block, Matrix, product_with};

use super::inputs::{Input, dot, median};
use super::{Calibration, Method};
use crate::quantize::{Effort, Form, Metric, round};

/// No column is scaled further than this, up or down, but by `smoothquant`.
const MAX_SCALE: f32 = 8.0;
const MAX_SMOOTHING: f32 = 256.0;
/// 0.25 would be right without feedback, which does a part of the same work.
const GPTQ_EXPONENT: f32 = 0.15;
/// The rows on which `awq` tries its scales, and the exponents that it tries.
const TRIED_ROWS: usize = 96;
const EXPONENTS: [f32; 9] = [0.0, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.8, 1.0];

#[derive(Clone)]
pub struct Fold {
    /// A norm, or a matrix whose rows give the input.
    source: Role,
    pub readers: Vec<Role>,
}

/// The weights of half a layer.
pub fn roles(model: &Description, layer: usize, block: Block) -> impl Iterator<Item = Role> {
    use Part::*;
    let is_attention = |role: &Role| {
        matches!(
            role.part(),
            Some(AttentionNorm | Query | Key | Value | QueryNorm | KeyNorm | Output | PostAttentionNorm)
        )
    };
    model.layer_weights(layer).filter(move |role| is_attention(role) == (block == Block::Attention))
}

impl Fold {
    pub fn all(model: &Description, layer: usize, block: Block) -> Vec<Self> {
        let of = |parts: &'static [Part]| {
            roles(model, layer, block).filter(|role| role.part().is_some_and(|part| parts.contains(&part)))
        };
        // A gate leaves the feed-forward block linear in its up projection.
        let sources = of(if model.gated { &[Part::Value, Part::Up] } else { &[Part::Value] });
        let inner = sources
            .zip(of(&[Part::Output, Part::Down]))
            .map(|(source, reader)| Self { source, readers: vec![reader] });
        let readers =
            of(&[Part::Query, Part::Key, Part::Value, Part::Router, Part::Gate, Part::Up]).collect();
        // A norm after the block also feeds the residual stream.
        let outer =
            (model.norm_place != NormPlace::After).then_some(Self { source: block.norms(layer)[0], readers });
        outer.into_iter().chain(inner).collect()
    }

    /// The source's feature that each column reads. Several heads may share one head of values.
    fn feature(&self, model: &Description) -> impl Fn(usize) -> usize + use<> {
        let sharers = if self.source.part() == Some(Part::Value) { model.heads / model.kv_heads } else { 1 };
        let size = model.head_size;
        move |column| column / size / sharers * size + column % size
    }
}

/// Of the matrices that read one input, column by column.
struct Columns {
    /// With each row brought to one size, as rounding does.
    squares: Vec<f32>,
    peaks: Vec<f32>,
}

impl Calibration<'_> {
    /// What each column of the fold's readers is multiplied with, if this method changes them.
    pub(super) fn scales(
        &self,
        fold: &Fold,
        input: &Input,
        forms: &HashMap<Role, Form>,
    ) -> Result<Option<Vec<f32>>> {
        let mut scales = self.balanced(fold, input, forms)?;
        if let Some(scales) = scales.as_mut().filter(|_| fold.source.is_vector()) {
            // The gate reads the scales off the norm, where a zero would hide one.
            let norm = self.weights.read_all(fold.source)?;
            scales
                .iter_mut()
                .zip(norm)
                .filter(|(_, weight)| weight.abs() < 1e-20)
                .for_each(|(scale, _)| *scale = 1.0);
        }
        Ok(scales)
    }

    fn balanced(&self, fold: &Fold, input: &Input, forms: &HashMap<Role, Form>) -> Result<Option<Vec<f32>>> {
        let is_rounded = |role: &Role| forms.get(role).is_some_and(|form| form.rounds());
        let readers: Vec<Role> = fold.readers.iter().copied().filter(is_rounded).collect();
        if self.method == Method::Rtn || readers.is_empty() {
            return Ok(None);
        }
        let (columns, feature) = (self.columns(&readers)?, fold.feature(self.weights.description()));
        let pooled = |values: &[f32], join: fn(f32, f32) -> f32| {
            let mut features = vec![0.0; values.len()];
            values.iter().enumerate().for_each(|(column, value)| {
                features[feature(column)] = join(features[feature(column)], *value)
            });
            (0..values.len()).map(|column| features[feature(column)]).collect::<Vec<f32>>()
        };
        if self.method == Method::Smoothquant {
            let (inputs, weights) = (pooled(&input.peaks, f32::max), pooled(&columns.peaks, f32::max));
            return Ok(Some(balance(&inputs, self.alpha, &weights, 1.0 - self.alpha, MAX_SMOOTHING)));
        }
        let (inputs, weights) =
            (pooled(&input.costs(), |a, b| a + b), pooled(&columns.squares, |a, b| a + b));
        if self.method == Method::Gptq {
            return Ok(Some(balance(&inputs, GPTQ_EXPONENT, &weights, GPTQ_EXPONENT, MAX_SCALE)));
        }
        let tried = EXPONENTS
            .map(|exponent| balance(&inputs, exponent / 2.0, &weights, exponent.min(0.5) / 2.0, MAX_SCALE));
        self.best_of(tried, &readers, input, forms).map(Some)
    }

    fn columns(&self, readers: &[Role]) -> Result<Columns> {
        let model = self.weights.description();
        let width = model.shape(readers[0]).1;
        let mut columns = Columns { squares: vec![0.0; width], peaks: vec![0.0; width] };
        for role in readers {
            let matrix = Matrix::read(self.weights, *role, 0..model.shape(*role).0)?;
            let shares: Vec<f32> =
                matrix.values.chunks(width).map(|row| 1.0 / dot(row, row).max(1e-30)).collect();
            let Input { squares, peaks, .. } = Input::of(&matrix, &shares, false);
            columns.squares.iter_mut().zip(squares).for_each(|(sum, square)| *sum += square);
            columns.peaks.iter_mut().zip(peaks).for_each(|(all, peak)| *all = all.max(peak));
        }
        Ok(columns)
    }

    /// AWQ's search: the scales under which some rows, rounded, give the outputs nearest their own.
    fn best_of(
        &self,
        tried: [Vec<f32>; 9],
        readers: &[Role],
        input: &Input,
        forms: &HashMap<Role, Form>,
    ) -> Result<Vec<f32>> {
        let (model, mut losses) = (self.weights.description(), [0.0; 9]);
        let readers: Vec<_> = readers.iter().step_by((readers.len() / 5) | 1).collect();
        for role in &readers {
            let (count, width) = model.shape(**role);
            let mut rows = Matrix::zeros((TRIED_ROWS / readers.len()).min(count), width);
            let step = count / rows.rows();
            rows.values
                .chunks_mut(width)
                .enumerate()
                .try_for_each(|(index, row)| self.weights.read(**role, index * step, row))?;
            for (scales, loss) in tried.iter().zip(&mut losses) {
                let mut rounded = rows.clone();
                multiply(&mut rounded.values, scales);
                let costs =
                    input.costs().iter().zip(scales).map(|(cost, scale)| cost / (scale * scale)).collect();
                *loss += match round(forms[role], &Metric::diagonal(costs), Effort::Search, &mut rounded) {
                    Err(_) => f32::INFINITY,
                    Ok(_) => {
                        super::inputs::divide(&mut rounded, scales);
                        let errors = product_with(&rounded.join(&rows, |a, b| a - b), &input.sample).values;
                        dot(&errors, &errors)
                    }
                };
            }
        }
        let best = tried.into_iter().zip(losses).min_by(|a, b| a.1.total_cmp(&b.1));
        Ok(best.expect("there are exponents").0)
    }
}

/// `inputs^up / weights^down`, around one and within `limit` of it.
fn balance(inputs: &[f32], up: f32, weights: &[f32], down: f32, limit: f32) -> Vec<f32> {
    let scales = inputs.iter().zip(weights).map(|(input, weight)| input.powf(up) / weight.powf(down));
    let scales: Vec<f32> = scales.collect();
    let middle = median(&scales.iter().copied().filter(|scale| scale.is_normal()).collect::<Vec<_>>());
    let within =
        |scale: f32| if scale.is_normal() { (scale / middle).clamp(1.0 / limit, limit) } else { 1.0 };
    scales.into_iter().map(within).collect()
}

pub fn multiply(rows: &mut [f32], scales: &[f32]) {
    rows.chunks_mut(scales.len())
        .for_each(|row| row.iter_mut().zip(scales).for_each(|(value, scale)| *value *= scale));
}

/// A checkpoint with folds.
pub struct Folded<'a> {
    checkpoint: &'a dyn Weights,
    /// Factors for a role's rows and for its columns. A vector is one row.
    rows: HashMap<Role, Vec<f32>>,
    columns: HashMap<Role, Vec<f32>>,
}

impl<'a> Folded<'a> {
    pub fn new(checkpoint: &'a dyn Weights) -> Self {
        Self { checkpoint, rows: HashMap::new(), columns: HashMap::new() }
    }

    pub fn add(&mut self, fold: &Fold, scales: &[f32]) {
        let model = self.checkpoint.description();
        let feature = fold.feature(model);
        let mut inverses = vec![1.0; feature(scales.len() - 1) + 1];
        scales.iter().enumerate().for_each(|(column, scale)| inverses[feature(column)] = 1.0 / scale);
        self.columns.extend(fold.readers.iter().map(|role| (*role, scales.to_vec())));
        self.columns.extend(model.bias(fold.source).map(|bias| (bias, inverses.clone())));
        if fold.source.is_vector() { &mut self.columns } else { &mut self.rows }
            .insert(fold.source, inverses);
    }

    pub fn changed(&self) -> impl Iterator<Item = Role> {
        self.rows.keys().chain(self.columns.keys()).copied()
    }

    /// The largest magnitude that the role gives, from the `peaks` of its features before any fold.
    pub fn peak_of_outputs(&self, role: Role, peaks: &[f32]) -> f32 {
        let factor = |feature: usize| self.rows.get(&role).map_or(1.0, |factors| factors[feature]);
        peaks.iter().enumerate().map(|(feature, peak)| peak * factor(feature)).fold(0.0, f32::max)
    }
}

impl Weights for Folded<'_> {
    fn description(&self) -> &Description {
        self.checkpoint.description()
    }

    fn name(&self, role: Role) -> String {
        self.checkpoint.name(role)
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        self.checkpoint.read(role, first_row, out)?;
        self.columns.get(&role).inspect(|scales| multiply(out, scales));
        if let Some(factors) = self.rows.get(&role) {
            let rows = out.chunks_mut(self.description().shape(role).1).zip(&factors[first_row..]);
            rows.for_each(|(row, factor)| row.iter_mut().for_each(|value| *value *= factor));
        }
        Ok(())
    }
}
