//! The reference model, and the operations that its blocks are made of.

use enginery_model::{Norm, Part, Result, Role, Weights};

use crate::matmul::matmul_by_role;
use crate::matrix::Matrix;
use crate::probe::{Probe, Routed};
use crate::simulation::Kernels;

pub struct Reference<'a> {
    pub(crate) weights: &'a dyn Weights,
    pub(crate) probe: Option<&'a dyn Probe>,
    /// The positions of each window's tokens, if they do not simply count from zero.
    positions: Option<&'a [usize]>,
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
    pub fn with_positions(self, positions: &'a [usize]) -> Self {
        Self { positions: Some(positions), ..self }
    }

    /// The position of each row of a window with this many tokens. The soft prompt's rows come first.
    pub(crate) fn row_positions(&self, tokens: usize) -> Vec<usize> {
        let prompt_rows = self.weights.description().soft_prompt;
        match self.positions {
            Some(positions) => {
                let token_rows = positions[..tokens].iter().map(|position| prompt_rows + position);
                (0..prompt_rows).chain(token_rows).collect()
            }
            None => (0..prompt_rows + tokens).collect(),
        }
    }

    /// Applies the role's norm. A norm that is narrower than a row applies to each head.
    pub(crate) fn norm(&self, x: Matrix, role: Role) -> Result<Matrix> {
        self.add_bias(self.norm_by(x, &self.weights.read_all(role)?), role)
    }

    /// Applies a norm with these weights and no bias, to each run of as many values.
    pub(crate) fn norm_by(&self, x: Matrix, weights: &[f32]) -> Matrix {
        let model = self.weights.description();
        x.map_rows(|_, row| {
            for values in row.chunks_mut(weights.len()) {
                if model.norm == Norm::Layer {
                    let mean = mean_of_powers(values, 1) as f32;
                    for value in values.iter_mut() {
                        *value -= mean;
                    }
                }
                let scale = (mean_of_powers(values, 2) + model.norm_epsilon).sqrt().recip() as f32;
                for (value, weight) in values.iter_mut().zip(weights) {
                    *value *= scale * weight;
                }
            }
        })
    }

    /// Multiplies by the role's matrix, through the probe if there is one.
    pub(crate) fn matmul(&self, x: &Matrix, role: Role, routed: Routed) -> Result<Matrix> {
        match self.probe {
            Some(probe) => probe.product(role, x, routed),
            None => matmul_by_role(self.weights, role, x),
        }
    }

    pub(crate) fn linear(&self, x: &Matrix, role: Role, routed: Routed) -> Result<Matrix> {
        self.add_bias(self.matmul(x, role, routed)?, role)
    }

    /// What attention reads back of the keys or the values that go into the KV cache.
    pub(crate) fn through_cache(&self, layer: usize, part: Part, values: Matrix) -> Matrix {
        match self.probe {
            Some(probe) => probe.cached(layer, part, values),
            None => values,
        }
    }

    /// Adds the bias that belongs to `role`, if the model has one.
    pub(crate) fn add_bias(&self, y: Matrix, role: Role) -> Result<Matrix> {
        let Some(bias) = self.weights.description().bias(role) else { return Ok(y) };
        Ok(y.plus_row(&self.weights.read_all(bias)?))
    }
}

fn mean_of_powers(values: &[f32], power: i32) -> f64 {
    values.iter().map(|value| f64::from(*value).powi(power)).sum::<f64>() / values.len() as f64
}

/// Squashes values smoothly into the range from `-cap` to `cap`.
pub fn soft_cap(values: &mut [f32], cap: Option<f64>) {
    let Some(cap) = cap else { return };
    let cap = cap as f32;
    for value in values {
        *value = cap * (*value / cap).tanh();
    }
}
