//! The checkpoint, run in f32 by code that shares nothing with the runtime.
//!
//! All windows pass through one layer before the next is read, so memory holds the activations and
//! a few rows of weights, whatever the model's size.

mod attention;
mod feed_forward;
mod matrix;
mod product;

use enginery_model::{Part, Result, Role, Weights};

use self::matrix::Matrix;

pub struct Reference<'a> {
    weights: &'a dyn Weights,
    input_blocks: InputBlocks<'a>,
}

/// For a matrix whose input is rounded to eight bits: how many values share a scale.
pub type InputBlocks<'a> = &'a (dyn Fn(Role) -> Option<usize> + Sync);

impl<'a> Reference<'a> {
    pub fn new(weights: &'a dyn Weights) -> Self {
        Self::rounding_inputs(weights, &|_| None)
    }

    /// Simulates kernels that round a matrix's input before they multiply.
    pub fn rounding_inputs(weights: &'a dyn Weights, input_blocks: InputBlocks<'a>) -> Self {
        Self { weights, input_blocks }
    }

    /// What the head sees at each position of each window: `tokens × hidden` values per window.
    /// `progress` hears the number of finished layers.
    pub fn states(&self, windows: &[&[u32]], progress: &mut dyn FnMut(usize)) -> Result<Vec<Vec<f32>>> {
        let model = self.weights.description();
        let lengths: Vec<usize> = windows.iter().map(|window| window.len()).collect();
        let mut x = self.embed(&windows.concat())?;
        let residual = model.scales.residual.unwrap_or(1.0) as f32;
        let add = |x, change| x + residual * change;
        for layer in 0..model.layers {
            let input = self.norm(&x, Role::Weight { layer, part: Part::AttentionNorm })?;
            x = x.join(&attention::forward(self, layer, &input, &lengths)?, add);
            let input = self.norm(&x, Role::Weight { layer, part: Part::FeedForwardNorm })?;
            x = x.join(&feed_forward::forward(self, layer, &input)?, add);
            progress(layer + 1);
        }
        let mut values = self.norm(&x, Role::FinalNorm)?.values.into_iter();
        Ok(lengths.iter().map(|length| values.by_ref().take(length * model.hidden).collect()).collect())
    }

    /// `tokens × vocabulary` logits, from rows of [`Self::states`].
    pub fn logits(&self, states: &[f32]) -> Result<Vec<f32>> {
        let model = self.weights.description();
        let x = Matrix { values: states.to_vec(), columns: model.hidden };
        Ok(self.product(&x.scaled(1.0 / model.scales.logits.unwrap_or(1.0)), model.head())?.values)
    }

    fn embed(&self, ids: &[u32]) -> Result<Matrix> {
        let model = self.weights.description();
        let mut x = Matrix::zeros(ids.len(), model.hidden);
        for (row, id) in x.values.chunks_mut(model.hidden).zip(ids) {
            self.weights.read(Role::Embedding, *id as usize, row)?;
        }
        Ok(x.scaled(model.scales.embedding.unwrap_or(1.0)))
    }

    fn norm(&self, x: &Matrix, role: Role) -> Result<Matrix> {
        let (weights, epsilon) = (self.weights.read_all(role)?, self.weights.description().norm_epsilon);
        Ok(x.clone().change_rows(|_, row| {
            let mean = row.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>() / row.len() as f64;
            let scale = (mean + epsilon).sqrt().recip() as f32;
            row.iter_mut().zip(&weights).for_each(|(value, weight)| *value *= scale * weight);
        }))
    }

    fn product(&self, x: &Matrix, role: Role) -> Result<Matrix> {
        let rounded = (self.input_blocks)(role)
            .map(|block| x.clone().change_rows(|_, row| row.chunks_mut(block).for_each(round_to_eight_bits)));
        let outputs = self.weights.description().shape(role).0;
        product::product(rounded.as_ref().unwrap_or(x), outputs, |first, out| {
            self.weights.read(role, first, out)
        })
    }

    fn linear(&self, x: &Matrix, layer: usize, part: Part) -> Result<Matrix> {
        let y = self.product(x, Role::Weight { layer, part })?;
        let Some(bias) = self.weights.description().bias(layer, part) else { return Ok(y) };
        let bias = self.weights.read_all(bias)?;
        Ok(y.change_rows(|_, row| row.iter_mut().zip(&bias).for_each(|(value, bias)| *value += bias)))
    }
}

fn round_to_eight_bits(block: &mut [f32]) {
    let step = block.iter().fold(f32::MIN_POSITIVE, |peak, value| peak.max(value.abs())) / 127.0;
    block.iter_mut().for_each(|value| *value = (*value / step).round_ties_even() * step);
}
