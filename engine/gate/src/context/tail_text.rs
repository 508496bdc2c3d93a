//! The text with which an embedding model is tested at its last positions.

use std::sync::Arc;

use enginery_model::Result;
use enginery_model::text::TextProcessor;
use enginery_reference::Reference;
use enginery_runtime::llama::LlamaModel;

use super::spread_text::MAX_TEXT_TOKENS;
use crate::corpus::ENGLISH;
use crate::embeddings::open_embedder;
use crate::setup::GateSetup;

/// A text that ends at the last position. An embedding model sees a text in one step, so it can have no gaps.
pub struct TailText {
    ids: Vec<u32>,
    first_position: usize,
}

impl TailText {
    /// Makes a text that ends at the last of `length` positions.
    pub fn new(text: &TextProcessor, length: usize) -> Result<Self> {
        let mut ids = text.tokenizer.encode_for_embedding(ENGLISH, length.min(MAX_TEXT_TOKENS))?;
        ids.truncate(length);
        Ok(Self { first_position: length - ids.len(), ids })
    }

    pub fn end_position(&self) -> usize {
        self.first_position + self.ids.len()
    }

    /// Returns the words with which a check's detail names this text.
    pub fn describe(&self) -> String {
        format!("for a text at the last {} of {} positions", self.ids.len(), self.end_position())
    }

    pub fn engine_vector(&self, setup: &GateSetup, model: &Arc<LlamaModel>) -> Result<Vec<f32>> {
        let mut embedder = open_embedder(setup, model)?;
        Ok(embedder.step_from(self.first_position, std::slice::from_ref(&self.ids))?.concat())
    }

    pub fn reference_vector(&self, reference: Reference) -> Result<Vec<f32>> {
        let positions: Vec<usize> = (self.first_position..self.end_position()).collect();
        let reference = reference.with_positions(&positions);
        let states = reference.states(&[&self.ids], &mut |_| ())?.concat();
        reference.embedding_vector(&states)
    }
}
