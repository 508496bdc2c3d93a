//! The checkpoint, run in f32 by code that shares nothing with the runtime.
//!
//! All windows pass through one layer before the next is read, so memory holds the activations and
//! a few rows of weights, whatever the model's size.

mod attention;
pub mod device;
mod feed_forward;
mod gradient;
mod matrix;
mod moments;
mod pooling;
mod probe;
mod product;
mod quantizing;
mod rope;
mod simulation;

use enginery_model::{Norm, NormPlace, Part, Result, Role, Weights};

pub use self::gradient::Hear;
pub use self::matrix::Matrix;
pub use self::moments::moments;
pub use self::probe::{Probe, Routed, product_of};
pub use self::product::{product, product_with};
pub use self::quantizing::{Effect, Quantizing};
pub use self::rope::frequency;
pub use self::simulation::{Kernels, Numbers, Rounding, Scale};

pub struct Reference<'a> {
    weights: &'a dyn Weights,
    probe: Option<&'a dyn Probe>,
    /// Of each window's tokens, if they do not simply count from zero.
    positions: Option<&'a [usize]>,
}

/// Half of a layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Block {
    Attention,
    FeedForward,
}

impl Block {
    pub const BOTH: [Self; 2] = [Self::Attention, Self::FeedForward];

    /// The norms before and after it, of which a model has one or both.
    pub fn norms(self, layer: usize) -> [Role; 2] {
        match self {
            Self::Attention => [Part::AttentionNorm, Part::PostAttentionNorm],
            Self::FeedForward => [Part::FeedForwardNorm, Part::PostFeedForwardNorm],
        }
        .map(|part| Role::Weight { layer, part })
    }
}

impl<'a> Reference<'a> {
    pub fn new(weights: &'a dyn Weights) -> Self {
        Self { weights, probe: None, positions: None }
    }

    pub fn probed(weights: &'a dyn Weights, probe: &'a dyn Probe) -> Self {
        Self { weights, probe: Some(probe), positions: None }
    }

    /// Rounds activations and the KV cache as these kernels do.
    pub fn simulating(kernels: &'a impl Kernels) -> Self {
        Self::probed(kernels, kernels)
    }

    /// Puts a window's tokens at these rising positions, which do not count a soft prompt. A token that follows a gap
    /// is a bridge, which a runtime needs to skip positions: it sees only itself, and only the next token sees it.
    pub fn at(self, positions: &'a [usize]) -> Self {
        Self { positions: Some(positions), ..self }
    }

    /// The position of each row of a window of so many tokens. The soft prompt's rows come first.
    fn row_positions(&self, tokens: usize) -> Vec<usize> {
        let reserved = self.weights.description().soft_prompt;
        match self.positions {
            Some(own) => (0..reserved).chain(own[..tokens].iter().map(|at| reserved + at)).collect(),
            None => (0..reserved + tokens).collect(),
        }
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
        let mut values = self.last(x)?.values.into_iter();
        let window = |ids: &&[u32]| {
            values.by_ref().skip(model.soft_prompt * model.hidden).take(ids.len() * model.hidden).collect()
        };
        Ok(windows.iter().map(window).collect())
    }

    /// What the head sees, from what the last layer gives.
    pub fn last(&self, x: Matrix) -> Result<Matrix> {
        match self.weights.description().norm_place {
            NormPlace::After => Ok(x),
            _ => self.norm(x, Role::FinalNorm),
        }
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
        let logits = self.product(&x.scaled(1.0 / model.scales.logits.unwrap_or(1.0)), model.head(), None)?;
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

    /// What enters the first layer: a row for each position of each window.
    pub fn embed(&self, windows: &[&[u32]]) -> Result<Matrix> {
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
            // `transformers` gives this token a row of the positions that no engine has.
            if model.family == "xlm-roberta" && ids.contains(&enginery_model::text::ROBERTA_PADDING) {
                let problem = enginery_model::Problem::new("a text holds the padding token", "leave it out");
                return Err(problem.into());
            }
            let mut tokens = Matrix::zeros(ids.len(), model.hidden);
            for (row, id) in tokens.values.chunks_mut(model.hidden).zip(*ids) {
                self.weights.read(Role::Embedding, *id as usize, row)?;
            }
            let mut window = rows(Role::SoftPrompt, model.soft_prompt)?;
            window.extend(tokens.scaled(model.scales.lookup.unwrap_or(1.0)).values);
            let segment = rows(Role::TokenTypes, model.token_types.min(1))?;
            window.iter_mut().zip(segment.iter().cycle()).for_each(|(value, more)| *value += more);
            if model.learned_positions {
                let mut learned = vec![0.0; model.hidden];
                for (row, position) in window.chunks_mut(model.hidden).zip(self.row_positions(ids.len())) {
                    self.weights.read(Role::Positions, position, &mut learned)?;
                    row.iter_mut().zip(&learned).for_each(|(value, more)| *value += more);
                }
            }
            x.values.extend(window);
        }
        let x = x.scaled(model.scales.embedding.unwrap_or(1.0));
        if model.embedding_norm { self.norm(x, Role::EmbeddingNorm) } else { Ok(x) }
    }

    /// One block of a layer, with its norms and its residual.
    pub fn block(&self, layer: usize, block: Block, x: Matrix, windows: &[&[u32]]) -> Result<Matrix> {
        let (model, [before, after]) = (self.weights.description(), block.norms(layer));
        let forward = |input: &Matrix| self.change(layer, block, input, windows);
        let residual = model.scales.residual.unwrap_or(1.0) as f32;
        let change = match model.norm_place {
            NormPlace::Before => forward(&self.norm(x.clone(), before)?)?,
            NormPlace::Around => self.norm(forward(&self.norm(x.clone(), before)?)?, after)?,
            NormPlace::After => forward(&x)?,
        };
        let sum = x.join(&change, |x, change| x + residual * change);
        if model.norm_place == NormPlace::After { self.norm(sum, after) } else { Ok(sum) }
    }

    fn change(&self, layer: usize, block: Block, input: &Matrix, windows: &[&[u32]]) -> Result<Matrix> {
        match block {
            Block::Attention => attention::forward(self, layer, input, windows),
            Block::FeedForward => feed_forward::forward(self, layer, input),
        }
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

    fn product(&self, x: &Matrix, role: Role, routed: Routed) -> Result<Matrix> {
        match self.probe {
            Some(probe) => probe.product(role, x, routed),
            None => product_of(self.weights, role, x),
        }
    }

    fn linear(&self, x: &Matrix, layer: usize, part: Part) -> Result<Matrix> {
        self.with_bias(self.product(x, Role::Weight { layer, part }, None)?, Role::Weight { layer, part })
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
