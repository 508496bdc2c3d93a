//! A llama.cpp context, and the steps that it decodes.

mod backend;
mod creation;

use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

use self::backend::Rewind;
use super::ffi::llama_get_embeddings_nextn_ith;
use super::log::{self, last_failure};
use super::model::LlamaModel;
use super::waiting;
use crate::{BatchEntry, Capabilities};

/// The range that covers all positions of a slot.
const ALL: Range<usize> = 0..usize::MAX;

/// What a batch feeds into the model for each of its entries.
#[derive(Clone, Copy)]
pub(super) enum Inputs<'a> {
    Tokens,
    /// The batch has a vector in place of each token, and its positions count the soft prompt too.
    Vectors(&'a [f32]),
    /// The batch is for a prediction layer.
    TokensAndHiddenStates(&'a [f32]),
}

/// A KV cache and the buffers to decode with it. A pooled cache has one spare slot after those that
/// [`Capabilities::slots`] counts, through which parts of the others are saved and restored.
pub struct LlamaContext {
    context: NonNull<sys::llama_context>,
    model: Arc<LlamaModel>,
    max_entries: usize,
    /// Which entries of the last decode have logits. llama.cpp may abort on any other index.
    with_logits: Vec<i8>,
    /// How many positions of each slot the soft prompt takes. The soft prompt is decoded once, and stays in the cache.
    soft_prompt_length: usize,
    capabilities: Capabilities,
    adapter: Option<usize>,
    /// There is one for each slot.
    rewinds: Vec<Rewind>,
    /// The saved state of an empty slot, if the model has a state.
    empty_state: Option<Vec<u8>>,
}

// SAFETY: A context has no tie to a thread, and `&mut self` keeps its use exclusive.
unsafe impl Send for LlamaContext {}

impl LlamaContext {
    /// Adds a token at any position past the last that its slot holds. The token attends only to itself, but later
    /// tokens attend to it and to all before it. llama.cpp allows a skip in positions only at the start of an empty
    /// slot, so the token is decoded in the spare slot and then copied.
    pub fn decode_after_gap(&mut self, entry: BatchEntry) -> Result<(), Problem> {
        assert!(self.capabilities.is_pooled, "only a pooled cache has a spare slot");
        let spare = self.capabilities.slots;
        self.run(&[BatchEntry { slot: spare, ..entry }], Inputs::Tokens)?;
        self.copy(spare, entry.slot, ALL);
        self.remove(spare, ALL);
        Ok(())
    }

    /// Hides one token from all that are decoded from now on. The token must not be the slot's last.
    pub fn hide(&mut self, slot: usize, position: usize) {
        self.remove(slot, self.soft_prompt_length + position..self.soft_prompt_length + position + 1);
    }

    pub(crate) fn set_threads(&mut self, threads: usize) {
        // SAFETY: The context is alive.
        unsafe { sys::llama_set_n_threads(self.context.as_ptr(), threads as i32, threads as i32) }
    }

    /// Waits for the last step to complete. On a GPU, a step returns before its work is done.
    pub(crate) fn synchronize(&mut self) {
        // SAFETY: The context is alive.
        unsafe { sys::llama_synchronize(self.context.as_ptr()) }
    }

    /// Sets whether the next decodes give [hidden states](Self::hidden_state). If they do, they give every entry's.
    pub(super) fn set_gives_states(&mut self, gives_states: bool) {
        // SAFETY: The context is alive.
        unsafe { sys::llama_set_embeddings(self.context.as_ptr(), gives_states) }
    }

    pub(super) fn has_cache(&self) -> bool {
        !self.memory().is_null()
    }

    fn memory(&self) -> sys::llama_memory_t {
        // SAFETY: The context is alive.
        unsafe { sys::llama_get_memory(self.context.as_ptr()) }
    }

    /// Copies these positions to another slot. Here and in `remove`, the positions are llama.cpp's, which include the
    /// soft prompt.
    fn copy(&mut self, from: usize, to: usize, positions: Range<usize>) {
        assert!(from.max(to) < self.capabilities.slots + usize::from(self.capabilities.is_pooled));
        let (first, end) = llama_bounds(positions);
        // SAFETY: Both slots exist.
        unsafe { sys::llama_memory_seq_cp(self.memory(), from as i32, to as i32, first, end) }
    }

    fn remove(&mut self, slot: usize, positions: Range<usize>) {
        let (first, end) = llama_bounds(positions);
        // SAFETY: The call takes a model without a cache too. It only fails for a part of a recurrent state.
        unsafe { sys::llama_memory_seq_rm(self.memory(), slot as i32, first, end) };
    }

    pub(super) fn run(&mut self, entries: &[BatchEntry], inputs: Inputs) -> Result<(), Problem> {
        assert!(entries.len() <= self.max_entries, "the caller splits long inputs");
        self.with_logits.clear();
        if entries.is_empty() {
            return Ok(());
        }
        let column = |field: &dyn Fn(&BatchEntry) -> usize| {
            entries.iter().map(|entry| field(entry) as i32).collect::<Vec<_>>()
        };
        let mut tokens = column(&|entry| entry.token as usize);
        let has_vectors = matches!(inputs, Inputs::Vectors(_));
        let position_offset = if has_vectors { 0 } else { self.soft_prompt_length };
        let mut positions = column(&|entry| entry.position + position_offset);
        let mut slot_counts = column(&|_| 1);
        let mut slots = column(&|entry| entry.slot);
        let mut slot_lists: Vec<*mut i32> = slots.iter_mut().map(std::ptr::from_mut).collect();
        let mut wants_logits: Vec<i8> = entries.iter().map(|entry| entry.wants_logits.into()).collect();
        let batch = sys::llama_batch {
            n_tokens: entries.len() as i32,
            token: if has_vectors { null_mut() } else { tokens.as_mut_ptr() },
            embd: match inputs {
                Inputs::Tokens => null_mut(),
                Inputs::Vectors(vectors) | Inputs::TokensAndHiddenStates(vectors) => {
                    vectors.as_ptr().cast_mut()
                }
            },
            pos: positions.as_mut_ptr(),
            n_seq_id: slot_counts.as_mut_ptr(),
            seq_id: slot_lists.as_mut_ptr(),
            logits: wants_logits.as_mut_ptr(),
        };
        waiting::begin_step();
        log::clear_error();
        // SAFETY: Each array has `n_tokens` items, outlives the call and is only read; llama.cpp checks their values.
        match unsafe { sys::llama_decode(self.context.as_ptr(), batch) } {
            0 => {}
            // Status 1 means that the cache is full, for which llama.cpp logs no error.
            1 => {
                return Err(Problem::new("the KV cache has no room for a step", "raise `target.batch_size`"));
            }
            _ => return Err(last_failure("decode", "check the free memory")),
        }
        self.with_logits = wants_logits;
        Ok(())
    }

    /// Runs a prediction layer, with a row of `hidden_states` for each entry.
    pub(super) fn decode_with_hidden_states(
        &mut self,
        entries: &[BatchEntry],
        hidden_states: &[f32],
    ) -> Result<(), Problem> {
        assert_eq!(hidden_states.len(), entries.len() * self.model.output_width());
        self.run(entries, Inputs::TokensAndHiddenStates(hidden_states))
    }

    /// The hidden state after an entry of the last decode, as a prediction layer reads it. This needs a context from
    /// [`Self::with_predictor`].
    pub(super) fn prediction_input(&mut self, index: usize) -> Result<&[f32], Problem> {
        assert!(index < self.with_logits.len(), "the last decode had no such entry");
        // SAFETY: The context is alive, and has decoded the entry.
        let row =
            NonNull::new(unsafe { llama_get_embeddings_nextn_ith(self.context.as_ptr(), index as i32) });
        let row = row.ok_or_else(|| last_failure("give a hidden state", "remove `serve.draft`"))?;
        // SAFETY: A row has the model's width, and lasts until the next decode, which needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(row.as_ptr(), self.model.output_width()) })
    }

    /// The last layer's output for an entry. It is like [`crate::Backend::logits`], for a context that gives embeddings.
    pub(super) fn hidden_state(&mut self, index: usize) -> Result<&[f32], Problem> {
        assert_eq!(self.with_logits.get(index), Some(&1), "the state was not asked for");
        // SAFETY: The entry has an output.
        let state =
            NonNull::new(unsafe { sys::llama_get_embeddings_ith(self.context.as_ptr(), index as i32) });
        let state = state.ok_or_else(|| last_failure("give an embedding", "check the free memory"))?;
        // SAFETY: A row has the model's width, and lasts until the next decode, which needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(state.as_ptr(), self.model.output_width()) })
    }
}

/// The start and end of a range as llama.cpp takes them, where -1 means no bound.
fn llama_bounds(positions: Range<usize>) -> (i32, i32) {
    let first = if positions.start == 0 { -1 } else { positions.start as i32 };
    let end = positions.end.try_into().unwrap_or(-1);
    (first, end)
}

impl Drop for LlamaContext {
    fn drop(&mut self) {
        // SAFETY: This is the only owner.
        unsafe { sys::llama_free(self.context.as_ptr()) }
    }
}
