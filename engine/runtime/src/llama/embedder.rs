//! Runs an embedding model, and pools each text's hidden states into one vector.

use std::ops::Range;
use std::sync::Arc;

use enginery_model::{Embedding, Pooling, Problem};
use llama_cpp_sys_2 as sys;

use super::context::LlamaContext;
use super::model::LlamaModel;
use crate::{Backend, BatchEntry, Load};

/// Texts share a step up to this many tokens. Attention costs the square of a step's length.
const MAX_SHARED_STEP_TOKENS: usize = 128;

/// An embedding model, ready to turn texts into vectors.
pub struct Embedder {
    context: LlamaContext,
    embedding: Embedding,
    load: Load,
}

impl Embedder {
    pub fn new(
        model: &Arc<LlamaModel>,
        embedding: Embedding,
        load: Load,
        threads: usize,
    ) -> Result<Self, Problem> {
        let context = LlamaContext::unpooled(model, load, threads, |parameters| {
            // Every token attends to its whole text, so one step must hold the longest text.
            parameters.n_batch = load.sequence_length.max(MAX_SHARED_STEP_TOKENS) as u32;
            parameters.embeddings = true;
            parameters.pooling_type = sys::LLAMA_POOLING_TYPE_NONE;
        })?;
        Ok(Self { context, embedding, load })
    }

    /// Embeds as many of the first texts as fit into one step. Each text must have 1 to `sequence_length` tokens.
    pub fn step(&mut self, texts: &[Vec<u32>]) -> Result<Vec<Vec<f32>>, Problem> {
        self.step_from(0, texts)
    }

    /// Like [`Self::step`], for texts that start at the position `start`. That tests the model's last positions without
    /// a text that fills all of them.
    pub fn step_from(&mut self, start: usize, texts: &[Vec<u32>]) -> Result<Vec<Vec<f32>>, Problem> {
        let mut entries = Vec::new();
        // With a KV cache, llama.cpp cuts a step's texts into parts at the length of the shortest, and a part cannot
        // attend to later parts. So such a model gets one text in each step.
        let max_texts = if self.context.has_cache() { 1 } else { self.load.batch_size };
        for (slot, ids) in texts.iter().enumerate().take(max_texts) {
            if slot > 0 && entries.len() + ids.len() > MAX_SHARED_STEP_TOKENS {
                break;
            }
            self.context.clear_slot(slot);
            entries.extend(ids.iter().zip(start..).map(|(token, position)| BatchEntry {
                token: *token,
                position,
                slot,
                wants_logits: true,
            }));
        }
        self.context.decode(&entries)?;
        let mut vectors = Vec::new();
        let mut first_entry = 0;
        for text in entries.chunk_by(|a, b| a.slot == b.slot) {
            vectors.push(self.pool(first_entry..first_entry + text.len())?);
            first_entry += text.len();
        }
        Ok(vectors)
    }

    /// Embeds all texts, in as many steps as that takes.
    pub fn embed(&mut self, texts: &[Vec<u32>]) -> Result<Vec<Vec<f32>>, Problem> {
        let mut vectors = Vec::new();
        while vectors.len() < texts.len() {
            vectors.extend(self.step(&texts[vectors.len()..])?);
        }
        Ok(vectors)
    }

    /// Combines the hidden states of one text's entries into the text's vector.
    fn pool(&mut self, entries: Range<usize>) -> Result<Vec<f32>, Problem> {
        let pooling = self.embedding.pooling;
        let token_count = entries.len() as f32;
        let first_entry = if pooling == Pooling::Last { entries.end - 1 } else { entries.start };
        let mut vector = self.context.hidden_state(first_entry)?.to_vec();
        if !matches!(pooling, Pooling::Cls | Pooling::Last) {
            for entry in entries.skip(1) {
                for (pooled, value) in vector.iter_mut().zip(self.context.hidden_state(entry)?) {
                    if pooling != Pooling::Max {
                        *pooled += value;
                    } else if *value > *pooled || value.is_nan() {
                        // Unlike `f32::max`, this keeps a NaN.
                        *pooled = *value;
                    }
                }
            }
        }
        let divisor = match pooling {
            _ if self.embedding.normalize => {
                vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12)
            }
            Pooling::Mean => token_count,
            Pooling::MeanSqrtLenTokens => token_count.sqrt(),
            _ => 1.0,
        };
        Ok(vector.into_iter().map(|value| value / divisor).collect())
    }
}
