//! One sequence of a task, and the slot of the KV cache that it runs in.

use super::speculation::DraftToken;
use crate::search::{Hypothesis, Sampler};

pub struct Lane {
    pub slot: usize,
    /// The prompt and the reply so far, without what a shift has dropped.
    pub tokens: Vec<u32>,
    /// How many of `tokens` the slot holds.
    pub cached_length: usize,
    /// The tokens that are expected to follow. The batch may have only the first few.
    pub draft: Vec<DraftToken>,
    /// Without `use_cache`, this is the number of tokens at the time when the slot was last emptied.
    pub length_when_cleared: usize,
    /// This is `None` while the lane reads the prompt, and for a beam.
    pub reply: Option<SampledReply>,
}

/// A reply that is sampled token by token.
pub struct SampledReply {
    /// The index of the reply among those of the request.
    pub index: usize,
    pub choice: Hypothesis,
    pub sampler: Sampler,
}

impl Lane {
    pub fn new(slot: usize, tokens: Vec<u32>, cached_length: usize) -> Self {
        Self { slot, tokens, cached_length, draft: Vec::new(), length_when_cleared: 0, reply: None }
    }

    /// How many tokens the model has yet to decode.
    pub fn pending_tokens(&self) -> usize {
        self.tokens.len() - self.cached_length
    }
}
