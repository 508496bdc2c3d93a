//! Pools the states of a text's tokens into one vector, and turns that into an embedding or a score.

use enginery_model::{Activation, PooledHead, PooledPart, Pooling, Result, Role};

use crate::activation::activate;
use crate::matrix::Matrix;
use crate::reference::Reference;

impl Reference<'_> {
    /// A text's vector, from one window of [`Self::states`]. For a reranker, it is what the head reads.
    pub fn embedding_vector(&self, states: &[f32]) -> Result<Vec<f32>> {
        let model = self.weights.description();
        let embedding = model.embedding.clone().unwrap_or_default();
        let mut vector = pool(&Matrix { values: states.to_vec(), columns: model.hidden }, embedding.pooling);
        if let Some(PooledHead::Projection { .. }) = embedding.head {
            vector =
                self.pooled_linear(&self.pooled_linear(&vector, PooledPart::Dense)?, PooledPart::Output)?;
        }
        if !embedding.normalize {
            return Ok(vector.values);
        }
        let length = vector.values.iter().map(|value| value * value).sum::<f32>().sqrt();
        Ok(vector.values.into_iter().map(|value| value / length.max(1e-12)).collect())
    }

    /// A reranker's score before any sigmoid, from one window of [`Self::states`]. It is NaN for any other model.
    pub fn score(&self, states: &[f32]) -> Result<f32> {
        let model = self.weights.description();
        let vector = Matrix { values: self.embedding_vector(states)?, columns: model.hidden };
        let dense = |activation: fn(f32) -> f32| -> Result<Matrix> {
            let values = self.pooled_linear(&vector, PooledPart::Dense)?.values;
            Ok(Matrix { values: values.into_iter().map(activation).collect(), columns: model.hidden })
        };
        let features = match model.pooled_head() {
            Some(PooledHead::Classifier) => dense(f32::tanh)?,
            Some(PooledHead::NormalizedClassifier { .. }) => {
                self.norm(dense(|x| activate(Activation::Gelu, x))?, Role::Pooled(PooledPart::Norm))?
            }
            Some(PooledHead::TokenLogits { .. }) => {
                let logits = self.pooled_linear(&vector, PooledPart::Output)?.values;
                return Ok(logits[0] - logits[1]);
            }
            Some(PooledHead::Projection { .. }) | None => return Ok(f32::NAN),
        };
        Ok(self.pooled_linear(&features, PooledPart::Output)?.values[0])
    }

    fn pooled_linear(&self, x: &Matrix, part: PooledPart) -> Result<Matrix> {
        self.linear(x, Role::Pooled(part), None)
    }
}

/// `states` has a row for each token, and the result has one row.
fn pool(states: &Matrix, pooling: Pooling) -> Matrix {
    let features = states.transposed();
    let tokens = states.rows() as f32;
    let pooled = features.values.chunks(features.columns).map(|feature| match pooling {
        Pooling::Mean => feature.iter().sum::<f32>() / tokens,
        Pooling::MeanSqrtLenTokens => feature.iter().sum::<f32>() / tokens.sqrt(),
        Pooling::Max => feature.iter().copied().max_by(f32::total_cmp).unwrap_or(0.0),
        Pooling::Cls => feature[0],
        Pooling::Last => feature[feature.len() - 1],
    });
    Matrix { values: pooled.collect(), columns: states.columns }
}
