//! The checkpoint, run in f32 by code that shares nothing with the runtime.
//!
//! All windows pass through one layer before the next is read, so memory holds the activations and
//! a few rows of weights, whatever the model's size.

mod attention;
mod feed_forward;
mod matrix;
mod pooling;
mod product;
mod rope;

use enginery_model::{Norm, NormPlace, Part, Result, Role, Weights};

use self::matrix::Matrix;

pub struct Reference<'a> {
    weights: &'a dyn Weights,
    input_blocks: InputBlocks<'a>,
}

/// For a matrix whose input is rounded to eight bits: how many values share a scale.
pub type InputBlocks<'a> = &'a (dyn Fn(Role) -> Option<usize> + Sync);

#[derive(Clone, Copy)]
enum Block {
    Attention,
    FeedForward,
}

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
        let mut x = self.embed(windows)?;
        for layer in 0..model.layers {
            x = self.block(layer, Block::Attention, x, windows)?;
            x = self.block(layer, Block::FeedForward, x, windows)?;
            progress(layer + 1);
        }
        if model.norm_place != NormPlace::After {
            x = self.norm(x, Role::FinalNorm)?;
        }
        let mut values = x.values.into_iter();
        let window = |ids: &&[u32]| {
            values.by_ref().skip(model.soft_prompt * model.hidden).take(ids.len() * model.hidden).collect()
        };
        Ok(windows.iter().map(window).collect())
    }

    /// The first part of the model that gives NaN or infinity for these tokens.
    pub fn first_overflow(&self, ids: &[u32]) -> Result<String> {
        let mut x = self.embed(&[ids])?;
        let mut place = "the embedding".to_owned();
        for layer in 0..self.weights.description().layers {
            for (block, name) in [(Block::Attention, "attention"), (Block::FeedForward, "feed-forward block")]
            {
                if !x.is_finite() {
                    return Ok(place);
                }
                (x, place) = (self.block(layer, block, x, &[ids])?, format!("the {name} of layer {layer}"));
            }
        }
        Ok(if x.is_finite() { "the head".into() } else { place })
    }

    /// `tokens × vocabulary` logits, from rows of [`Self::states`].
    pub fn logits(&self, states: &[f32]) -> Result<Vec<f32>> {
        let model = self.weights.description();
        let x = Matrix { values: states.to_vec(), columns: model.hidden };
        let logits = self.product(&x.scaled(1.0 / model.scales.logits.unwrap_or(1.0)), model.head())?;
        Ok(logits.change_rows(|_, row| cap(row, model.caps.logits)).values)
    }

    /// An embedding model's vector, from one window of [`Self::states`].
    pub fn vector(&self, states: &[f32]) -> Vec<f32> {
        let model = self.weights.description();
        pooling::pool(
            &Matrix { values: states.to_vec(), columns: model.hidden },
            &model.embedding.clone().unwrap_or_default(),
        )
    }

    fn embed(&self, windows: &[&[u32]]) -> Result<Matrix> {
        let model = self.weights.description();
        let rows = |role, count: usize| -> Result<Vec<f32>> {
            let mut values = vec![0.0; count * model.hidden];
            if count > 0 {
                self.weights.read(role, 0, &mut values)?;
            }
            Ok(values)
        };
        let mut x = Matrix::zeros(0, model.hidden);
        for ids in windows {
            let mut tokens = Matrix::zeros(ids.len(), model.hidden);
            for (row, id) in tokens.values.chunks_mut(model.hidden).zip(*ids) {
                self.weights.read(Role::Embedding, *id as usize, row)?;
            }
            let mut window = rows(Role::SoftPrompt, model.soft_prompt)?;
            window.extend(tokens.scaled(model.scales.lookup.unwrap_or(1.0)).values);
            let segment = rows(Role::TokenTypes, model.token_types.min(1))?;
            let positions = rows(
                Role::Positions,
                if model.learned_positions { model.soft_prompt + ids.len() } else { 0 },
            )?;
            window.iter_mut().zip(segment.iter().cycle()).for_each(|(value, more)| *value += more);
            window.iter_mut().zip(positions).for_each(|(value, more)| *value += more);
            x.values.extend(window);
        }
        let x = x.scaled(model.scales.embedding.unwrap_or(1.0));
        if model.embedding_norm { self.norm(x, Role::EmbeddingNorm) } else { Ok(x) }
    }

    /// One block of a layer, with its norms and its residual.
    fn block(&self, layer: usize, block: Block, x: Matrix, windows: &[&[u32]]) -> Result<Matrix> {
        let model = self.weights.description();
        let [before, after] = match block {
            Block::Attention => [Part::AttentionNorm, Part::PostAttentionNorm],
            Block::FeedForward => [Part::FeedForwardNorm, Part::PostFeedForwardNorm],
        }
        .map(|part| Role::Weight { layer, part });
        let lengths: Vec<usize> = windows.iter().map(|ids| model.soft_prompt + ids.len()).collect();
        let forward = |input: &Matrix| match block {
            Block::Attention => attention::forward(self, layer, input, &lengths),
            Block::FeedForward => feed_forward::forward(self, layer, input),
        };
        let residual = model.scales.residual.unwrap_or(1.0) as f32;
        let change = match model.norm_place {
            NormPlace::Before => forward(&self.norm(x.clone(), before)?)?,
            NormPlace::Around => self.norm(forward(&self.norm(x.clone(), before)?)?, after)?,
            NormPlace::After => forward(&x)?,
        };
        let sum = x.join(&change, |x, change| x + residual * change);
        if model.norm_place == NormPlace::After { self.norm(sum, after) } else { Ok(sum) }
    }

    /// A norm that is narrower than a row is that of each head.
    fn norm(&self, x: Matrix, role: Role) -> Result<Matrix> {
        let (model, weights) = (self.weights.description(), self.weights.read_all(role)?);
        let mean = |row: &[f32], power| {
            row.iter().map(|value| f64::from(*value).powi(power)).sum::<f64>() / row.len() as f64
        };
        let x = x.change_rows(|_, row| {
            for row in row.chunks_mut(weights.len()) {
                if model.norm == Norm::Layer {
                    let centre = mean(row, 1) as f32;
                    row.iter_mut().for_each(|value| *value -= centre);
                }
                let scale = (mean(row, 2) + model.norm_epsilon).sqrt().recip() as f32;
                row.iter_mut().zip(&weights).for_each(|(value, weight)| *value *= scale * weight);
            }
        });
        self.with_bias(x, role)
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
        self.with_bias(self.product(x, Role::Weight { layer, part })?, Role::Weight { layer, part })
    }

    fn with_bias(&self, y: Matrix, role: Role) -> Result<Matrix> {
        let Some(bias) = self.weights.description().bias(role) else { return Ok(y) };
        let bias = self.weights.read_all(bias)?;
        Ok(y.change_rows(|_, row| row.iter_mut().zip(&bias).for_each(|(value, bias)| *value += bias)))
    }
}

fn cap(values: &mut [f32], cap: Option<f64>) {
    if let Some(cap) = cap.map(|cap| cap as f32) {
        values.iter_mut().for_each(|value| *value = cap * (*value / cap).tanh());
    }
}

fn round_to_eight_bits(block: &mut [f32]) {
    let step = block.iter().fold(f32::MIN_POSITIVE, |peak, value| peak.max(value.abs())) / 127.0;
    block.iter_mut().for_each(|value| *value = (*value / step).round_ties_even() * step);
}
