//! The checkpoint, run in f32 by code that shares nothing with the runtime.
//!
//! All windows pass through one layer before the next is read, so memory holds one block of
//! weights and the activations, whatever the model's size.

mod attention;
mod feed_forward;

use candle_core::{Device, Tensor};
use enginery_model::{Part, Problem, Role, Weights};
use rayon::prelude::*;

/// Rows of the head that are held at once.
const HEAD_ROWS: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Model(#[from] enginery_model::Error),
    #[error("the reference failed: {0}")]
    Tensor(#[from] candle_core::Error),
}

impl From<Error> for enginery_model::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Model(error) => error,
            Error::Tensor(_) => {
                Problem::new(error.to_string(), "this is a fault in Enginery; report it").into()
            }
        }
    }
}

type Result<T> = std::result::Result<T, Error>;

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
        let residual = model.scales.residual.unwrap_or(1.0);
        for layer in 0..model.layers {
            let input = self.norm(&x, Role::Weight { layer, part: Part::AttentionNorm })?;
            x = (x + (attention::forward(self, layer, &input, &lengths)? * residual)?)?;
            let input = self.norm(&x, Role::Weight { layer, part: Part::FeedForwardNorm })?;
            x = (x + (feed_forward::forward(self, layer, &input)? * residual)?)?;
            progress(layer + 1);
        }
        let mut values = self.norm(&x, Role::FinalNorm)?.flatten_all()?.to_vec1::<f32>()?.into_iter();
        Ok(lengths.iter().map(|length| values.by_ref().take(length * model.hidden).collect()).collect())
    }

    /// `tokens × vocabulary` logits, from rows of [`Self::states`].
    pub fn logits(&self, states: &[f32]) -> Result<Vec<f32>> {
        let model = self.weights.description();
        let tokens = states.len() / model.hidden;
        let x = Tensor::from_slice(states, (tokens, model.hidden), &Device::Cpu)?;
        let x = (self.input(&x, model.head())? / model.scales.logits.unwrap_or(1.0))?;
        let mut logits = vec![0.0; tokens * model.vocabulary];
        for first in (0..model.vocabulary).step_by(HEAD_ROWS) {
            let rows = HEAD_ROWS.min(model.vocabulary - first);
            let block = x.matmul(&self.rows(model.head(), first, rows)?.t()?)?.flatten_all()?.to_vec1()?;
            for (all, part) in logits.chunks_mut(model.vocabulary).zip(block.chunks(rows)) {
                all[first..first + rows].copy_from_slice(part);
            }
        }
        Ok(logits)
    }

    fn embed(&self, ids: &[u32]) -> Result<Tensor> {
        let model = self.weights.description();
        let mut values = vec![0.0; ids.len() * model.hidden];
        for (row, id) in values.chunks_mut(model.hidden).zip(ids) {
            self.weights.read(Role::Embedding, *id as usize, row)?;
        }
        let x = Tensor::from_vec(values, (ids.len(), model.hidden), &Device::Cpu)?;
        Ok((x * model.scales.embedding.unwrap_or(1.0))?)
    }

    fn rows(&self, role: Role, first: usize, count: usize) -> Result<Tensor> {
        const TASK_ROWS: usize = 128;
        let columns = self.weights.description().shape(role).1;
        let mut values = vec![0.0; count * columns];
        values
            .par_chunks_mut(TASK_ROWS * columns)
            .enumerate()
            .try_for_each(|(task, out)| self.weights.read(role, first + task * TASK_ROWS, out))?;
        Ok(Tensor::from_vec(values, (count, columns), &Device::Cpu)?)
    }

    fn whole(&self, role: Role) -> Result<Tensor> {
        self.rows(role, 0, self.weights.description().shape(role).0)
    }

    fn norm(&self, x: &Tensor, role: Role) -> Result<Tensor> {
        let epsilon = self.weights.description().norm_epsilon as f32;
        Ok(candle_nn::ops::rms_norm(x, &self.whole(role)?.flatten_all()?, epsilon)?)
    }

    fn input(&self, x: &Tensor, role: Role) -> Result<Tensor> {
        let Some(block) = (self.input_blocks)(role) else { return Ok(x.clone()) };
        let mut values = x.flatten_all()?.to_vec1::<f32>()?;
        for block in values.chunks_mut(block) {
            let step = block.iter().fold(f32::MIN_POSITIVE, |peak, value| peak.max(value.abs())) / 127.0;
            block.iter_mut().for_each(|value| *value = (*value / step).round_ties_even() * step);
        }
        Ok(Tensor::from_vec(values, x.shape(), &Device::Cpu)?)
    }

    fn product(&self, x: &Tensor, role: Role) -> Result<Tensor> {
        Ok(self.input(x, role)?.matmul(&self.whole(role)?.t()?)?)
    }

    fn linear(&self, x: &Tensor, layer: usize, part: Part) -> Result<Tensor> {
        let y = self.product(x, Role::Weight { layer, part })?;
        match self.weights.description().bias(layer, part) {
            Some(bias) => Ok(y.broadcast_add(&self.whole(bias)?)?),
            None => Ok(y),
        }
    }
}
