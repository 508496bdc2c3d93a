use std::sync::Arc;

use enginery_model::{Embedding, Pooling, Problem};
use llama_cpp_sys_2 as sys;

use super::{Context, Model};
use crate::{Backend, Entry, Load};

/// Texts share a step up to this many tokens. Attention costs the square of a step's length.
const SHARED_TOKENS: usize = 128;

/// An embedding model, ready to turn texts into vectors.
pub struct Embedder {
    context: Context,
    embedding: Embedding,
    load: Load,
}

impl Embedder {
    pub fn new(
        model: &Arc<Model>,
        embedding: Embedding,
        load: Load,
        threads: usize,
    ) -> Result<Self, Problem> {
        let context = Context::with(model, load, threads, |parameters| {
            // A text is seen whole, so one step must hold the longest.
            parameters.n_batch = load.sequence_length.max(SHARED_TOKENS) as u32;
            (parameters.embeddings, parameters.pooling_type) = (true, sys::LLAMA_POOLING_TYPE_NONE);
        })?;
        Ok(Self { context, embedding, load })
    }

    /// A vector for each of the first texts, as many as go into one step. Each has 1 to `sequence_length` tokens.
    pub fn step(&mut self, texts: &[Vec<u32>]) -> Result<Vec<Vec<f32>>, Problem> {
        self.step_from(0, texts)
    }

    /// The same for texts that start at this position, which tries the last positions without a text that fills all.
    pub fn step_from(&mut self, start: usize, texts: &[Vec<u32>]) -> Result<Vec<Vec<f32>>, Problem> {
        let mut entries = Vec::new();
        // With a KV cache, llama.cpp cuts a step's texts at the shortest, and no part sees the parts after it.
        let most = if self.context.has_cache() { 1 } else { self.load.batch_size };
        for (slot, ids) in texts.iter().enumerate().take(most) {
            if slot > 0 && entries.len() + ids.len() > SHARED_TOKENS {
                break;
            }
            self.context.forget(slot);
            entries.extend(ids.iter().zip(start..).map(|(token, position)| Entry {
                token: *token,
                position,
                slot,
                wants_logits: true,
            }));
        }
        self.context.decode(&entries)?;
        let mut first = 0;
        let vectors = entries.chunk_by(|a, b| a.slot == b.slot).map(|text| {
            first += text.len();
            self.pool(first - text.len()..first)
        });
        vectors.collect()
    }

    pub fn embed(&mut self, texts: &[Vec<u32>]) -> Result<Vec<Vec<f32>>, Problem> {
        let mut vectors = Vec::new();
        while vectors.len() < texts.len() {
            vectors.extend(self.step(&texts[vectors.len()..])?);
        }
        Ok(vectors)
    }

    fn pool(&mut self, tokens: std::ops::Range<usize>) -> Result<Vec<f32>, Problem> {
        let (pooling, count) = (self.embedding.pooling, tokens.len() as f32);
        let mut vector = self
            .context
            .state(if pooling == Pooling::Last { tokens.end - 1 } else { tokens.start })?
            .to_vec();
        for index in tokens.skip(1).filter(|_| !matches!(pooling, Pooling::Cls | Pooling::Last)) {
            for (pooled, value) in vector.iter_mut().zip(self.context.state(index)?) {
                // Unlike `max`, this keeps a NaN.
                *pooled = if pooling != Pooling::Max {
                    *pooled + value
                } else if *value > *pooled || value.is_nan() {
                    *value
                } else {
                    *pooled
                };
            }
        }
        let divisor = match pooling {
            _ if self.embedding.normalize => {
                vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12)
            }
            Pooling::Mean => count,
            Pooling::MeanSqrtLenTokens => count.sqrt(),
            _ => 1.0,
        };
        Ok(vector.into_iter().map(|value| value / divisor).collect())
    }
}
