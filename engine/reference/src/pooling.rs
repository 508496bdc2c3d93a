//! Pools the states of a text's tokens into its embedding vector.

use enginery_model::{Embedding, Pooling};

use crate::matrix::Matrix;

/// `states` has a row for each token.
pub fn pool(states: &Matrix, embedding: &Embedding) -> Vec<f32> {
    let features = states.transposed();
    let tokens = states.rows() as f32;
    let pooled = features.values.chunks(features.columns).map(|feature| match embedding.pooling {
        Pooling::Mean => feature.iter().sum::<f32>() / tokens,
        Pooling::MeanSqrtLenTokens => feature.iter().sum::<f32>() / tokens.sqrt(),
        Pooling::Max => feature.iter().copied().max_by(f32::total_cmp).unwrap_or(0.0),
        Pooling::Cls => feature[0],
        Pooling::Last => feature[feature.len() - 1],
    });
    let pooled: Vec<f32> = pooled.collect();
    let length =
        if embedding.normalize { pooled.iter().map(|value| value * value).sum::<f32>().sqrt() } else { 1.0 };
    pooled.into_iter().map(|value| value / length.max(1e-12)).collect()
}
