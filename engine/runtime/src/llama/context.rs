//! A llama.cpp context as a [`Backend`].

use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

use super::ffi::{llama_get_embeddings_nextn_ith, llama_set_embeddings_nextn};
use super::log::{self, last_failure};
use super::model::LlamaModel;
use super::parameters::{CacheLayout, context_parameters, generation_parameters};
use super::state::{Contents, SlotData};
use super::waiting;
use crate::{Backend, BatchEntry, Capabilities, Load, Serving};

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

/// How far back a slot with a state can go.
#[derive(Clone, Default)]
struct Rewind {
    /// How many of its last tokens llama.cpp can drop by itself. llama.cpp does not check this, and would go on from a
    /// wrong state.
    droppable_tokens: usize,
    point: Option<RewindPoint>,
}

#[derive(Clone)]
struct RewindPoint {
    length: usize,
    state: Vec<u8>,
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
    /// The most entries of one step that can ask a prediction layer for logits.
    pub(super) const MAX_PREDICTOR_OUTPUTS: usize = 32;

    /// With LongRoPE, the context has only the factors for a text of the whole `sequence_length`.
    /// [`super::create_backend`] serves both sets.
    pub fn new(model: &Arc<LlamaModel>, load: Load, threads: usize) -> Result<Self, Problem> {
        let layout = if model.can_pool_cache() { CacheLayout::Pooled } else { CacheLayout::PerSlot };
        Self::from_parameters(model, load, generation_parameters(model, load, threads, layout)?)
    }

    /// Creates a context for one text that [skips positions](Self::decode_after_gap). A recurrent state starts afresh
    /// after each gap.
    pub fn with_gaps(model: &Arc<LlamaModel>, load: Load, threads: usize) -> Result<Self, Problem> {
        let load = Load { batch_size: 1, ..load };
        Self::from_parameters(model, load, generation_parameters(model, load, threads, CacheLayout::Pooled)?)
    }

    /// Creates a context for the model, and one with the same slots for its prediction layer.
    pub(super) fn with_predictor(
        model: &Arc<LlamaModel>,
        load: Load,
        threads: usize,
    ) -> Result<(Self, Self), Problem> {
        let is_plain =
            model.sliding_window().is_none() && model.soft_prompt.is_empty() && model.long_rope.is_none();
        if !model.has_prediction_layer() || !is_plain {
            return Err(Problem::new(
                "the engine has no prediction layer that can be run",
                "remove `serve.draft`",
            ));
        }
        let shared = generation_parameters(model, load, threads, CacheLayout::Pooled)?;
        let main_parameters =
            sys::llama_context_params { n_rs_seq: Serving::MAX_PREDICTED_TOKENS as u32, ..shared };
        let predictor_parameters = sys::llama_context_params {
            ctx_type: sys::LLAMA_CONTEXT_TYPE_MTP,
            n_outputs_max: shared.n_seq_max.max(Self::MAX_PREDICTOR_OUTPUTS as u32),
            ..shared
        };
        let main = Self::from_parameters(model, load, main_parameters)?;
        let predictor = Self::from_parameters(model, load, predictor_parameters)?;
        // SAFETY: Both contexts are alive.
        unsafe {
            llama_set_embeddings_nextn(main.context.as_ptr(), true, false);
            llama_set_embeddings_nextn(predictor.context.as_ptr(), true, true);
        }
        Ok((main, predictor))
    }

    /// Creates a context in which each slot has cells of its own. `adjust` can change llama.cpp's parameters.
    pub(super) fn unpooled(
        model: &Arc<LlamaModel>,
        load: Load,
        threads: usize,
        adjust: impl FnOnce(&mut sys::llama_context_params),
    ) -> Result<Self, Problem> {
        let mut parameters = context_parameters(model, load, threads, CacheLayout::PerSlot)?;
        adjust(&mut parameters);
        Self::from_parameters(model, load, parameters)
    }

    fn from_parameters(
        model: &Arc<LlamaModel>,
        load: Load,
        mut parameters: sys::llama_context_params,
    ) -> Result<Self, Problem> {
        // llama.cpp aborts unless a step can hold a token of every slot.
        parameters.n_batch = parameters.n_batch.max(parameters.n_seq_max);
        parameters.n_ubatch = parameters.n_batch;
        // SAFETY: The model outlives the context, which holds a clone of it.
        let context = NonNull::new(unsafe { sys::llama_init_from_model(model.as_ptr(), parameters) });
        let hint = "lower `target.batch_size` or `target.sequence_length`";
        let context = context.ok_or_else(|| last_failure("set up the KV cache", hint))?;

        let soft_prompt_length = model.soft_prompt_length();
        let is_pooled = parameters.kv_unified;
        let spare_slots = if is_pooled { 1 } else { 0 };
        // SAFETY: The context is alive, and the call accepts a model without a cache too.
        let memory_can_shift =
            unsafe { sys::llama_memory_can_shift(sys::llama_get_memory(context.as_ptr())) };
        let capabilities = Capabilities {
            slots: parameters.n_seq_max as usize - spare_slots,
            max_positions: model.max_positions().saturating_sub(soft_prompt_length),
            is_pooled,
            window: load.moving_window(model.sliding_window()),
            is_recurrent: model.is_recurrent() && parameters.ctx_type != sys::LLAMA_CONTEXT_TYPE_MTP,
            // SAFETY: The context is alive.
            recurrent_rewind: unsafe { sys::llama_n_rs_seq(context.as_ptr()) } as usize,
            can_shift: is_pooled
                && memory_can_shift
                && !model.is_recurrent()
                && model.only_rotates_keys()
                && model.sliding_window().is_none()
                && !load.kv_cache.is_quantized(),
            short_rope_length: None,
        };
        let mut context = Self {
            context,
            model: model.clone(),
            max_entries: parameters.n_batch as usize,
            with_logits: Vec::new(),
            soft_prompt_length,
            capabilities,
            adapter: None,
            rewinds: vec![Rewind::default(); capabilities.slots],
            empty_state: None,
        };
        if is_pooled && capabilities.has_state() {
            let state = context.save_state(0);
            context.empty_state =
                Some(state.ok_or_else(|| last_failure("save a state", "check the free memory"))?);
        }
        if soft_prompt_length > 0 {
            context.decode_soft_prompt(model)?;
        }
        Ok(context)
    }

    /// Puts the soft prompt at the start of every slot. In a pool, the slots share one copy.
    fn decode_soft_prompt(&mut self, model: &LlamaModel) -> Result<(), Problem> {
        let length = self.soft_prompt_length;
        for slot in 0..self.capabilities.slots {
            if self.capabilities.is_pooled && slot > 0 {
                self.copy(0, slot, 0..length);
                continue;
            }
            // The token is a placeholder, since `run` passes the soft prompt's vectors in its place.
            let entries: Vec<BatchEntry> = (0..length)
                .map(|position| BatchEntry { token: 0, position, slot, wants_logits: false })
                .collect();
            let vectors = model.soft_prompt.chunks(self.max_entries * model.input_width().max(1));
            for (entries, vectors) in entries.chunks(self.max_entries).zip(vectors) {
                self.run(entries, Inputs::Vectors(vectors))?;
            }
        }
        Ok(())
    }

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

    fn data(&mut self, slot: usize) -> SlotData {
        assert!(slot < self.capabilities.slots + usize::from(self.capabilities.is_pooled));
        // SAFETY: The slot exists, and no caller keeps the result beyond its own call.
        unsafe { SlotData::new(self.context, slot) }
    }

    /// How many tokens a slot of a pooled cache with a state holds. Such a cache has no soft prompt.
    fn length(&self, slot: usize) -> usize {
        // SAFETY: The slot exists. The result is -1 if it is empty.
        (unsafe { sys::llama_memory_seq_pos_max(self.memory(), slot as i32) } + 1) as usize
    }

    /// Whether removing the positions from `length` on leaves a slot with the state that it had there.
    fn can_drop_from(&self, slot: usize, length: usize) -> bool {
        if self.length(slot).saturating_sub(length) <= self.rewinds[slot].droppable_tokens {
            return true;
        }
        match self.capabilities.window {
            Some(window) if !self.capabilities.is_recurrent => {
                // A window's old cells stay until their space is needed.
                // SAFETY: The slot exists, and is not empty.
                let oldest = unsafe { sys::llama_memory_seq_pos_min(self.memory(), slot as i32) } as usize;
                oldest <= (length + 1).saturating_sub(window)
            }
            _ => false,
        }
    }

    /// Records how many tokens each slot can drop after this batch. A step never overwrites the window that its first
    /// token sees. The recurrent layers' snapshots are valid only if llama.cpp has run the batch in one piece, which
    /// needs equal lengths.
    fn record_droppable_tokens(&mut self, entries: &[BatchEntry]) {
        let runs: Vec<&[BatchEntry]> = entries.chunk_by(|a, b| a.slot == b.slot).collect();
        let limit = if !self.capabilities.is_recurrent {
            usize::MAX
        } else if runs.iter().all(|run| run.len() == runs[0].len()) {
            self.capabilities.recurrent_rewind
        } else {
            0
        };
        for run in runs {
            self.rewinds[run[0].slot].droppable_tokens = limit.min(run.len() - 1);
        }
    }

    /// Whatever writes to the cache may overwrite what any slot would need in order to drop tokens.
    fn forget_droppable_tokens(&mut self) {
        for rewind in &mut self.rewinds {
            rewind.droppable_tokens = 0;
        }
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

    /// The last layer's output for an entry. It is like [`Backend::logits`], for a context that gives embeddings.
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

impl Backend for LlamaContext {
    fn max_entries(&self) -> usize {
        self.max_entries
    }

    fn decode(&mut self, entries: &[BatchEntry]) -> Result<(), Problem> {
        self.forget_droppable_tokens();
        self.run(entries, Inputs::Tokens)?;
        self.record_droppable_tokens(entries);
        Ok(())
    }

    fn logits(&mut self, index: usize) -> Result<&[f32], Problem> {
        assert_eq!(self.with_logits.get(index), Some(&1), "logits were not asked for");
        // SAFETY: The entry has logits.
        let logits = NonNull::new(unsafe { sys::llama_get_logits_ith(self.context.as_ptr(), index as i32) });
        let logits = logits.ok_or_else(|| last_failure("give logits", "check the free memory"))?;
        // SAFETY: A row has one float per token, and lasts until the next decode, which needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(logits.as_ptr(), self.model.vocabulary_size()) })
    }

    fn clear_slot(&mut self, slot: usize) {
        self.rewinds[slot] = Rewind::default();
        self.remove(slot, self.soft_prompt_length..ALL.end);
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn copy_slot(&mut self, from: usize, to: usize) {
        self.remove(to, ALL);
        self.copy(from, to, ALL);
        self.rewinds[to] = Rewind::default();
        if self.capabilities.is_pooled && self.capabilities.window.is_some() {
            // llama.cpp never reuses a window's cell that two slots share, so each slot gets a window of its own.
            let length = self.length(from);
            let has_window =
                self.save_state(from).is_some_and(|state| self.restore_state(to, length, &state));
            assert!(has_window, "the quota leaves room for each slot's window");
        }
    }

    fn truncate(&mut self, slot: usize, length: usize) -> usize {
        if length == 0 || !self.capabilities.is_pooled {
            self.clear_slot(slot);
            return 0;
        }
        if !self.capabilities.has_state() || self.can_drop_from(slot, length) {
            self.remove(slot, self.soft_prompt_length + length..ALL.end);
            self.rewinds[slot].droppable_tokens = 0;
            return length;
        }
        if let Some(point) = self.rewinds[slot].point.take()
            && (1..=length).contains(&point.length)
            && self.restore_state(slot, point.length, &point.state)
        {
            return point.length;
        }
        self.clear_slot(slot);
        0
    }

    fn set_rewind_point(&mut self, slot: usize) {
        // The old point is freed first, so that a slot never holds two.
        self.rewinds[slot].point = None;
        let length = self.length(slot);
        self.rewinds[slot].point = self.save_state(slot).map(|state| RewindPoint { length, state });
    }

    fn save(&mut self, slot: usize, positions: Range<usize>) -> Option<Vec<u8>> {
        let spare = self.capabilities.slots;
        self.copy(
            slot,
            spare,
            self.soft_prompt_length + positions.start..self.soft_prompt_length + positions.end,
        );
        let data = self.data(spare);
        let saved = match &self.empty_state {
            Some(empty_state) => data.save_cells(empty_state),
            None => data.save(Contents::CellsAndState),
        };
        self.remove(spare, ALL);
        saved
    }

    fn save_state(&mut self, slot: usize) -> Option<Vec<u8>> {
        self.data(slot).save(Contents::State)
    }

    fn restore_state(&mut self, slot: usize, length: usize, saved: &[u8]) -> bool {
        self.forget_droppable_tokens();
        if !self.data(slot).restore(Contents::State, saved) {
            return false;
        }
        self.remove(slot, length..ALL.end);
        true
    }

    fn saved_bytes(&mut self, slot: usize) -> u64 {
        self.data(slot).size(Contents::CellsAndState) as u64
    }

    fn restore(&mut self, slot: usize, saved: &[u8]) -> bool {
        let spare = self.capabilities.slots;
        let fits = self.data(spare).restore(Contents::CellsAndState, saved);
        if fits {
            self.copy(spare, slot, ALL);
        }
        self.remove(spare, ALL);
        fits
    }

    fn shift(&mut self, slot: usize, dropped: Range<usize>) {
        assert!(self.capabilities.can_shift && slot < self.capabilities.slots);
        let end = self.soft_prompt_length + dropped.end;
        self.remove(slot, self.soft_prompt_length + dropped.start..end);
        // SAFETY: The slot exists, and the cache can shift.
        unsafe {
            sys::llama_memory_seq_add(self.memory(), slot as i32, end as i32, -1, -(dropped.len() as i32))
        }
    }

    fn set_adapter(&mut self, adapter: Option<usize>) -> Result<(), Problem> {
        if adapter == self.adapter {
            return Ok(());
        }
        let mut chosen: Vec<_> = adapter.iter().map(|index| self.model.adapters[*index].as_ptr()).collect();
        // SAFETY: The adapters belong to the model, and there is a scale for each.
        let status = unsafe {
            sys::llama_set_adapters_lora(self.context.as_ptr(), chosen.as_mut_ptr(), chosen.len(), &mut 1.0)
        };
        if status != 0 {
            return Err(last_failure("apply the adapter", "check the free memory"));
        }
        self.adapter = adapter;
        Ok(())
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
