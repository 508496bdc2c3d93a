//! Turns the pooled vector of a query and a document into a reranker's score.
//!
//! llama.cpp can apply these tensors too. It is done here because llama.cpp would give only a probability for a
//! decoder, and could not read a long text in parts.

use std::f32::consts::FRAC_1_SQRT_2;

use enginery_model::{PooledHead, PooledPart, Problem, Shape};

use crate::ggml::Gguf;

/// The weights of a [`PooledHead`]. Those that it lacks are empty.
pub(super) struct ScoreHead {
    form: PooledHead,
    dense: Vec<f32>,
    dense_bias: Vec<f32>,
    norm: Vec<f32>,
    output: Vec<f32>,
    output_bias: Vec<f32>,
}

impl ScoreHead {
    /// `hidden` is the length of the pooled vector.
    pub fn load(file: &Gguf, form: PooledHead, hidden: usize) -> Result<Self, Problem> {
        let read = |part: PooledPart, name: &str| {
            if !form.parts().contains(&part) {
                return Ok(Vec::new());
            }
            let Shape { rows, columns } = form.shape(part, hidden);
            file.read_values(name, 0, rows.saturating_mul(columns))
        };
        Ok(Self {
            form,
            dense: read(PooledPart::Dense, "cls.weight")?,
            dense_bias: read(PooledPart::DenseBias, "cls.bias")?,
            norm: read(PooledPart::Norm, "cls.norm.weight")?,
            output: read(PooledPart::Output, "cls.output.weight")?,
            output_bias: read(PooledPart::OutputBias, "cls.output.bias")?,
        })
    }

    pub fn score(&self, vector: &[f32]) -> f32 {
        let dense = self.dense.chunks(vector.len()).map(|row| dot(row, vector));
        let features: Vec<f32> = match self.form {
            PooledHead::Classifier => {
                dense.zip(&self.dense_bias).map(|(x, bias)| (x + bias).tanh()).collect()
            }
            PooledHead::NormalizedClassifier { epsilon } => {
                layer_norm(&dense.map(gelu).collect::<Vec<_>>(), &self.norm, epsilon as f32)
            }
            PooledHead::TokenLogits { .. } => {
                let (true_row, false_row) = self.output.split_at(vector.len());
                return dot(true_row, vector) - dot(false_row, vector);
            }
            // This head gives no score, and only a damaged header can name it for a reranker.
            PooledHead::Projection { .. } => return f32::NAN,
        };
        dot(&self.output, &features) + self.output_bias[0]
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn gelu(x: f32) -> f32 {
    0.5 * x * (1.0 + libm::erff(x * FRAC_1_SQRT_2))
}

fn layer_norm(values: &[f32], weights: &[f32], epsilon: f32) -> Vec<f32> {
    let count = values.len() as f32;
    let mean = values.iter().sum::<f32>() / count;
    let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / count;
    let scale = (variance + epsilon).sqrt().recip();
    values.iter().zip(weights).map(|(value, weight)| (value - mean) * scale * weight).collect()
}
