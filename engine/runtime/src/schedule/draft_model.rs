//! Drafts tokens with a smaller model that has the same vocabulary.

use enginery_model::Problem;

use super::sequence::common_prefix_length;
use super::speculation::{DraftSource, DraftToken};
use crate::search::token_logprobs;
use crate::{Backend, BatchEntry, ScoredToken};

/// A draft model that is not expected to save time still drafts once in this many steps, as the text may have become
/// easier.
const PROBE_INTERVAL: usize = 48;
/// A draft ends after a token to which the draft model gives a lower probability.
const MIN_CONFIDENCE: f32 = 0.35;
/// A long prompt is read in steps of at most this many tokens, so that it stalls no other reply.
const MAX_PREFILL_TOKENS: usize = 256;

pub struct DraftModel {
    backend: Box<dyn Backend>,
    vocabulary_size: usize,
    /// The longest text for which the model drafts.
    context_length: usize,
    /// The time that the draft model takes for a token, as a share of the time that the engine takes.
    pub(super) relative_cost: f32,
    /// The slots have the same numbers as the engine's. There are none if the cache cannot be truncated.
    slots: Vec<DraftSlot>,
}

#[derive(Clone, Default)]
struct DraftSlot {
    cached_tokens: Vec<u32>,
    steps_since_draft: usize,
}

impl DraftModel {
    pub fn new(
        backend: Box<dyn Backend>,
        vocabulary_size: usize,
        context_length: usize,
        relative_cost: f32,
    ) -> Self {
        let capabilities = backend.capabilities();
        let slot_count = if capabilities.is_pooled { capabilities.slots } else { 0 };
        let slots = vec![DraftSlot::default(); slot_count];
        Self { backend, vocabulary_size, context_length, relative_cost, slots }
    }

    pub(super) fn clear_slot(&mut self, slot: usize) {
        if let Some(state) = self.slots.get_mut(slot) {
            *state = DraftSlot::default();
            self.backend.clear_slot(slot);
        }
    }

    /// Drafts up to `length` tokens to follow `text`. If the draft model fails, the draft is empty.
    pub(super) fn draft(&mut self, slot: usize, text: &[u32], length: usize) -> Vec<DraftToken> {
        let Some(state) = self.slots.get_mut(slot) else { return Vec::new() };
        state.steps_since_draft += 1;
        let is_due = length > 0 || state.steps_since_draft >= PROBE_INTERVAL;
        if !is_due || text.len() + length >= self.context_length {
            return Vec::new();
        }
        self.generate(slot, text, length.max(1)).unwrap_or_else(|_| {
            self.clear_slot(slot);
            Vec::new()
        })
    }

    /// Drops what the slot holds beyond its common start with `text`, and returns how many tokens are left. The text's
    /// last token is always dropped, because its logits are needed.
    fn rewind(&mut self, slot: usize, text: &[u32]) -> usize {
        let cached_tokens = &mut self.slots[slot].cached_tokens;
        let wanted = common_prefix_length(cached_tokens, text).min(text.len() - 1);
        let kept = self.backend.truncate(slot, wanted);
        cached_tokens.truncate(kept);
        kept
    }

    /// Catches up with `text` and continues it greedily. The draft is empty until the model has read all of the text.
    fn generate(&mut self, slot: usize, text: &[u32], length: usize) -> Result<Vec<DraftToken>, Problem> {
        let cached_length = self.rewind(slot, text);
        let max_tokens = self.backend.max_entries().min(MAX_PREFILL_TOKENS);
        let mut input: Vec<u32> = text[cached_length..].iter().copied().take(max_tokens).collect();
        let state = &mut self.slots[slot];
        let mut draft = Vec::new();
        loop {
            let start = state.cached_tokens.len();
            let end = start + input.len();
            let has_caught_up = end >= text.len();
            let entries = input.iter().zip(start..).map(|(token, position)| BatchEntry {
                // The engine may have a few tokens that the draft model lacks. Token 0 stands in for them, which can
                // only make the draft worse.
                token: if (*token as usize) < self.vocabulary_size { *token } else { 0 },
                position,
                slot,
                wants_logits: has_caught_up && position + 1 == end,
            });
            self.backend.decode(&entries.collect::<Vec<_>>())?;
            state.cached_tokens.extend(&input);
            if !has_caught_up {
                return Ok(draft);
            }
            let logits = self.backend.logits(input.len() - 1)?;
            // Only the likeliest token is wanted, so the 0 is an arbitrary token whose own result is not used.
            let ScoredToken { token, logprob } = token_logprobs(logits, 0, 1)?.top_logprobs[0];
            draft.push(DraftToken { token, source: DraftSource::Model });
            state.steps_since_draft = 0;
            if draft.len() == length || logprob.exp() < MIN_CONFIDENCE {
                return Ok(draft);
            }
            if end == text.len() && self.backend.capabilities().is_recurrent {
                self.backend.set_rewind_point(slot);
            }
            input = vec![token];
        }
    }
}
