//! The keys of an embedding model or a reranker.

use enginery_model::{Description, Embedding, PooledHead, Pooling};

use super::architecture::key;
use super::header::Metadata;

/// The pooling type with which llama.cpp applies a reranker's head.
const RANK_POOLING: u32 = 4;

pub fn describe(model: &Description, embedding: &Embedding, metadata: &mut Metadata) {
    let pooling: u32 = match embedding.pooling {
        Pooling::Max => 0,
        Pooling::Mean | Pooling::MeanSqrtLenTokens => 1,
        Pooling::Cls => 2,
        Pooling::Last => 3,
    };
    metadata.set(&key(model, "attention.causal"), embedding.is_causal);
    metadata
        .set(&key(model, "pooling_type"), if embedding.reranker.is_some() { RANK_POOLING } else { pooling });
    metadata.set("tokenizer.ggml.token_type_count", model.token_types as u32);
    metadata.set(Embedding::KEY, serde_json::json!(embedding).to_string());

    match embedding.head {
        Some(PooledHead::Projection { width }) => {
            metadata.set(&key(model, "dense_2_feat_in"), model.hidden as u32);
            metadata.set(&key(model, "dense_2_feat_out"), width as u32);
            metadata.set(&key(model, "dense_3_feat_in"), width as u32);
            metadata.set(&key(model, "dense_3_feat_out"), model.hidden as u32);
        }
        Some(PooledHead::NormalizedClassifier { .. }) => {
            metadata.set(&key(model, "classifier.pooling_type"), pooling);
        }
        // llama.cpp takes the number of the head's rows from its labels.
        Some(PooledHead::TokenLogits { .. }) => {
            metadata.set(&key(model, "classifier.output_labels"), vec!["yes", "no"]);
        }
        Some(PooledHead::Classifier) | None => {}
    }
}
