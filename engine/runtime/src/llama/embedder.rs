//! Runs an embedding model or a reranker, and pools each text's hidden states into one vector.

use std::ops::Range;
use std::sync::Arc;

use enginery_model::{Embedding, Pooling, Problem};
use llama_cpp_sys_2 as sys;

use super::context::{Inputs, LlamaContext};
use super::model::LlamaModel;
use super::score_head::ScoreHead;
use super::segments::Segments;
use crate::{Backend, BatchEntry, Load};

/// Texts share a step up to this many tokens. Attention costs the square of a step's length.
const MAX_SHARED_STEP_TOKENS: usize = 128;

/// An embedding model or a reranker, ready to turn texts into vectors or scores.
pub struct Embedder {
    context: LlamaContext,
    model: Arc<LlamaModel>,
    embedding: Embedding,
    segments: Option<Segments>,
    score_head: Option<ScoreHead>,
    load: Load,
}

impl Embedder {
    pub fn new(
        model: &Arc<LlamaModel>,
        embedding: Embedding,
        mut load: Load,
        threads: usize,
    ) -> Result<Self, Problem> {
        if embedding.is_causal {
            load.batch_size = 1;
        }
        let context = LlamaContext::unpooled(model, load, threads, |parameters| {
            // If every token attends to its whole text, one step must hold the longest text.
            if !embedding.is_causal {
                parameters.n_batch = load.sequence_length.max(MAX_SHARED_STEP_TOKENS) as u32;
            }
            parameters.embeddings = true;
            parameters.pooling_type = sys::LLAMA_POOLING_TYPE_NONE;
        })?;
        let segments = match embedding.segment_separator() {
            Some(separator) => Some(Segments::load(&model.file, separator, model.input_width())?),
            None => None,
        };
        let score_head = match (&embedding.reranker, embedding.head) {
            (None, _) => None,
            (Some(_), Some(form)) => Some(ScoreHead::load(&model.file, form, model.output_width())?),
            (Some(_), None) => {
                return Err(Problem::new("the reranker has no head", "build the engine again"));
            }
        };
        Ok(Self { context, model: model.clone(), embedding, segments, score_head, load })
    }

    /// Embeds as many of the first texts as fit into one step. Each text must have 1 to `sequence_length` tokens. A
    /// reranker's vector has one value, which is the score before any sigmoid.
    pub fn step(&mut self, texts: &[Vec<u32>]) -> Result<Vec<Vec<f32>>, Problem> {
        let vectors = self.step_from(0, texts)?;
        let Some(head) = &self.score_head else { return Ok(vectors) };
        Ok(vectors.iter().map(|vector| vec![head.score(vector)]).collect())
    }

    /// Like [`Self::step`], for texts that start at the position `start`, and without a reranker's head. That tests the
    /// model's last positions without a text that fills all of them.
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
        if self.embedding.is_causal {
            return Ok(vec![self.embed_in_parts(entries)?]);
        }
        match &self.segments {
            Some(segments) => {
                self.context
                    .run(&entries, Inputs::Vectors(&segments.input_vectors(&self.model.file, &entries)?))?;
            }
            None => self.context.decode(&entries)?,
        }
        let mut vectors = Vec::new();
        let mut first_entry = 0;
        for text in entries.chunk_by(|a, b| a.slot == b.slot) {
            let mut pool = Pool::new(self.embedding.pooling);
            self.add_states(first_entry..first_entry + text.len(), &mut pool)?;
            vectors.push(pool.finish(self.embedding.normalize));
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

    /// Embeds one text with a decoder, which can read it through its KV cache. llama.cpp computes and stores the logits
    /// of every token whose state it gives, so it is asked only for the states that are pooled.
    fn embed_in_parts(&mut self, mut entries: Vec<BatchEntry>) -> Result<Vec<f32>, Problem> {
        let unpooled_count =
            if self.embedding.pooling == Pooling::Last { entries.len().saturating_sub(1) } else { 0 };
        let (unpooled, pooled) = entries.split_at_mut(unpooled_count);
        let part_length = self.context.max_entries();

        self.context.set_gives_states(false);
        for part in unpooled.chunks_mut(part_length) {
            for entry in part.iter_mut() {
                entry.wants_logits = false;
            }
            self.context.decode(part)?;
        }
        self.context.set_gives_states(true);
        let mut pool = Pool::new(self.embedding.pooling);
        for part in pooled.chunks(part_length) {
            self.context.decode(part)?;
            self.add_states(0..part.len(), &mut pool)?;
        }
        Ok(pool.finish(self.embedding.normalize))
    }

    /// Adds the hidden states of these entries of the last decode.
    fn add_states(&mut self, entries: Range<usize>, pool: &mut Pool) -> Result<(), Problem> {
        for entry in entries {
            pool.add(self.context.hidden_state(entry)?);
        }
        Ok(())
    }
}

/// Combines the hidden states of one text, in their order, into the text's vector.
struct Pool {
    pooling: Pooling,
    vector: Vec<f32>,
    token_count: usize,
}

impl Pool {
    fn new(pooling: Pooling) -> Self {
        Self { pooling, vector: Vec::new(), token_count: 0 }
    }

    fn add(&mut self, state: &[f32]) {
        self.token_count += 1;
        if self.token_count == 1 || self.pooling == Pooling::Last {
            state.clone_into(&mut self.vector);
            return;
        }
        for (pooled, value) in self.vector.iter_mut().zip(state) {
            match self.pooling {
                Pooling::Mean | Pooling::MeanSqrtLenTokens => *pooled += value,
                // Unlike `f32::max`, this keeps a NaN.
                Pooling::Max if *value > *pooled || value.is_nan() => *pooled = *value,
                Pooling::Max | Pooling::Cls | Pooling::Last => {}
            }
        }
    }

    fn finish(self, normalize: bool) -> Vec<f32> {
        let divisor = match self.pooling {
            _ if normalize => self.vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12),
            Pooling::Mean => self.token_count as f32,
            Pooling::MeanSqrtLenTokens => (self.token_count as f32).sqrt(),
            Pooling::Max | Pooling::Cls | Pooling::Last => 1.0,
        };
        self.vector.into_iter().map(|value| value / divisor).collect()
    }
}
