use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

use super::{Model, failure, log, waiting};
use crate::{Abilities, Backend, Entry, Generation, KvCache, Load};

/// Tokens in one step: it bounds the compute buffers.
const MAX_ENTRIES: usize = 512;
/// Without flash attention, a step holds a score for each of its tokens, each head and each cell.
const MAX_SCORES: usize = 1 << 24;

/// A KV cache and the buffers to decode with it.
pub struct Context {
    context: NonNull<sys::llama_context>,
    model: Arc<Model>,
    max_entries: usize,
    /// Which entries of the last decode have logits. llama.cpp may abort on any other index.
    with_logits: Vec<i8>,
    /// How many positions of each slot the soft prompt takes. It is decoded once, and stays.
    reserved: usize,
    /// One more slot, through which parts of the others are saved and restored, follows those that it counts.
    abilities: Abilities,
    adapter: Option<usize>,
}

// SAFETY: a context has no tie to a thread, and `&mut self` keeps its use exclusive.
unsafe impl Send for Context {}

impl Context {
    /// With LongRoPE, it has the factors that suit a text of the whole `sequence_length`. [`super::backend`] has both.
    pub fn new(model: &Arc<Model>, load: Load, threads: usize) -> Result<Self, Problem> {
        Self::create(model, load, threads, model.pools_cache())
    }

    /// For one text that [skips positions](Self::decode_after_gap). The model must not be recurrent.
    pub fn with_gaps(model: &Arc<Model>, load: Load, threads: usize) -> Result<Self, Problem> {
        Self::create(model, Load { batch_size: 1, ..load }, threads, true)
    }

    fn create(model: &Arc<Model>, load: Load, threads: usize, is_pooled: bool) -> Result<Self, Problem> {
        let is_flash = load.flash_attention_fixed().unwrap_or(true);
        Self::with_cache(model, load, threads, is_pooled, |parameters| {
            if is_pooled {
                parameters.n_seq_max =
                    (load.batch_size.max(Generation::MAX_BEAMS) + 1).min(Load::MAX_BATCH_SIZE) as u32;
            }
            if !is_flash {
                let fitting = MAX_SCORES / (parameters.n_ctx as usize * model.heads()).max(1);
                parameters.n_batch = parameters.n_batch.min(fitting.max(64) as u32);
            }
        })
    }

    /// Each slot has cells of its own.
    pub(super) fn with(
        model: &Arc<Model>,
        load: Load,
        threads: usize,
        adjust: impl FnOnce(&mut sys::llama_context_params),
    ) -> Result<Self, Problem> {
        Self::with_cache(model, load, threads, false, adjust)
    }

    fn with_cache(
        model: &Arc<Model>,
        load: Load,
        threads: usize,
        is_pooled: bool,
        adjust: impl FnOnce(&mut sys::llama_context_params),
    ) -> Result<Self, Problem> {
        let reserved = model.reserved();
        let load = Load { sequence_length: reserved + load.sequence_length, ..load };
        let mut cells = load.cells().min(Load::MAX_CELLS);
        if let Some(threshold) = &model.long_rope {
            let pools = if is_pooled { 1 } else { load.batch_size };
            cells = pools * threshold.cells_for(load.sequence_length, cells / pools)?;
        }
        // SAFETY: takes no pointers.
        let mut parameters = unsafe { sys::llama_context_default_params() };
        parameters.n_ctx = cells.try_into().unwrap_or(u32::MAX);
        if let Some(threshold) = &model.long_rope {
            // Only the choice of factors may go by the original length that the weights were loaded with.
            parameters.yarn_orig_ctx = threshold.positions as u32;
        }
        parameters.n_seq_max = load.batch_size as u32;
        parameters.n_batch = MAX_ENTRIES.min(load.cells()) as u32;
        (parameters.n_threads, parameters.n_threads_batch) = (threads as i32, threads as i32);
        parameters.kv_unified = is_pooled;
        parameters.no_perf = true;
        parameters.type_k = match load.kv_cache {
            KvCache::Float32 => sys::GGML_TYPE_F32,
            KvCache::Float16 => sys::GGML_TYPE_F16,
            KvCache::Bfloat16 | KvCache::Fp8 => {
                return Err(Problem::new(
                    format!("there is no {} KV cache here", load.kv_cache),
                    "use float16",
                ));
            }
            KvCache::Int8 => sys::GGML_TYPE_Q8_0,
            KvCache::Int4 => sys::GGML_TYPE_Q4_0,
        };
        parameters.type_v = parameters.type_k;
        parameters.flash_attn_type = match load.flash_attention_fixed() {
            _ if model.splits_tensors => sys::LLAMA_FLASH_ATTN_TYPE_ENABLED,
            Some(true) => sys::LLAMA_FLASH_ATTN_TYPE_ENABLED,
            Some(false) => sys::LLAMA_FLASH_ATTN_TYPE_DISABLED,
            None => sys::LLAMA_FLASH_ATTN_TYPE_AUTO,
        };
        adjust(&mut parameters);
        // llama.cpp aborts unless a step has room for every slot.
        parameters.n_batch = parameters.n_batch.max(parameters.n_seq_max);
        parameters.n_ubatch = parameters.n_batch;
        let max_entries = parameters.n_batch as usize;
        // SAFETY: the model outlives the context, which holds a clone of it.
        let context = NonNull::new(unsafe { sys::llama_init_from_model(model.as_ptr(), parameters) });
        let hint = "lower `target.batch_size` or `target.sequence_length`";
        let context = context.ok_or_else(|| failure("set up the KV cache", hint))?;
        let cuts = parameters.kv_unified;
        // SAFETY: the context is alive, and the call takes a model without a cache too.
        let can_shift = unsafe { sys::llama_memory_can_shift(sys::llama_get_memory(context.as_ptr())) };
        let abilities = Abilities {
            slots: parameters.n_seq_max as usize - usize::from(cuts),
            positions: model.positions().saturating_sub(reserved),
            savable: if cuts {
                model.window().map_or(usize::MAX, |window| window.saturating_sub(reserved))
            } else {
                0
            },
            cuts,
            shifts: cuts
                && can_shift
                && model.only_rotates()
                && model.window().is_none()
                && !load.kv_cache.is_quantized(),
            short_rope_length: None,
        };
        let mut context = Self {
            context,
            model: model.clone(),
            max_entries,
            with_logits: Vec::new(),
            reserved,
            abilities,
            adapter: None,
        };
        for slot in (0..abilities.slots).filter(|_| reserved > 0) {
            if cuts && slot > 0 {
                context.copy(0, slot, 0..reserved);
                continue;
            }
            let entries =
                (0..reserved).map(|position| Entry { token: 0, position, slot, wants_logits: false });
            let vectors = model.soft_prompt.chunks(max_entries * model.widths().0.max(1));
            for (entries, vectors) in entries.collect::<Vec<_>>().chunks(max_entries).zip(vectors) {
                context.run(entries, Some(vectors))?;
            }
        }
        Ok(context)
    }

    /// Adds a token at any position past the last that its slot holds. It sees only itself, but later tokens see it
    /// and all before it. llama.cpp lets only an empty slot start where it likes, so the token goes by the spare one.
    pub fn decode_after_gap(&mut self, entry: Entry) -> Result<(), Problem> {
        assert!(self.abilities.cuts, "only a pooled cache has a spare slot");
        let spare = self.abilities.slots;
        self.run(&[Entry { slot: spare, ..entry }], None)?;
        self.copy(spare, entry.slot, ALL);
        self.remove(spare, ALL);
        Ok(())
    }

    /// Hides one token from all that are decoded from now on. It must not be the slot's last.
    pub fn hide(&mut self, slot: usize, position: usize) {
        self.remove(slot, self.reserved + position..self.reserved + position + 1);
    }

    pub(crate) fn set_threads(&mut self, threads: usize) {
        // SAFETY: the context is alive.
        unsafe { sys::llama_set_n_threads(self.context.as_ptr(), threads as i32, threads as i32) }
    }

    /// On a GPU, a step returns before its work is done.
    pub(crate) fn finish(&mut self) {
        // SAFETY: the context is alive.
        unsafe { sys::llama_synchronize(self.context.as_ptr()) }
    }

    pub(super) fn has_cache(&self) -> bool {
        !self.memory().is_null()
    }

    fn memory(&self) -> sys::llama_memory_t {
        // SAFETY: the context is alive.
        unsafe { sys::llama_get_memory(self.context.as_ptr()) }
    }

    /// Here and in `remove`, positions count the soft prompt's.
    fn copy(&mut self, from: usize, to: usize, positions: Range<usize>) {
        assert!(from.max(to) < self.abilities.slots + usize::from(self.abilities.cuts));
        let (first, end) = bounds(positions);
        // SAFETY: both slots exist.
        unsafe { sys::llama_memory_seq_cp(self.memory(), from as i32, to as i32, first, end) }
    }

    fn remove(&mut self, slot: usize, positions: Range<usize>) {
        let (first, end) = bounds(positions);
        // SAFETY: the call takes a model without a cache too. It only fails for a part of a recurrent state.
        unsafe { sys::llama_memory_seq_rm(self.memory(), slot as i32, first, end) };
    }

    /// The soft prompt's `vectors`, one for each entry, stand in for tokens.
    fn run(&mut self, entries: &[Entry], vectors: Option<&[f32]>) -> Result<(), Problem> {
        assert!(entries.len() <= self.max_entries, "the caller splits long inputs");
        self.with_logits.clear();
        if entries.is_empty() {
            return Ok(());
        }
        let column = |field: &dyn Fn(&Entry) -> usize| {
            entries.iter().map(|entry| field(entry) as i32).collect::<Vec<_>>()
        };
        let mut tokens = column(&|entry| entry.token as usize);
        let mut positions =
            column(&|entry| entry.position + if vectors.is_some() { 0 } else { self.reserved });
        let mut slot_counts = column(&|_| 1);
        let mut slots = column(&|entry| entry.slot);
        let mut slot_lists: Vec<*mut i32> = slots.iter_mut().map(std::ptr::from_mut).collect();
        let mut wanted: Vec<i8> = entries.iter().map(|entry| entry.wants_logits.into()).collect();
        let batch = sys::llama_batch {
            n_tokens: entries.len() as i32,
            token: if vectors.is_some() { null_mut() } else { tokens.as_mut_ptr() },
            embd: vectors.map_or(null_mut(), |vectors| vectors.as_ptr().cast_mut()),
            pos: positions.as_mut_ptr(),
            n_seq_id: slot_counts.as_mut_ptr(),
            seq_id: slot_lists.as_mut_ptr(),
            logits: wanted.as_mut_ptr(),
        };
        waiting::begin_step();
        log::forget();
        // SAFETY: each array has `n_tokens` items, outlives the call and is only read; llama.cpp checks their values.
        match unsafe { sys::llama_decode(self.context.as_ptr(), batch) } {
            0 => {}
            // llama.cpp logs no error for this.
            1 => {
                return Err(Problem::new("the KV cache has no room for a step", "raise `target.batch_size`"));
            }
            _ => return Err(failure("decode", "check the free memory")),
        }
        self.with_logits = wanted;
        Ok(())
    }

    /// Like [`Backend::logits`], for a context that gives embeddings.
    pub(super) fn state(&mut self, index: usize) -> Result<&[f32], Problem> {
        assert_eq!(self.with_logits.get(index), Some(&1), "the state was not asked for");
        // SAFETY: the entry has an output.
        let state =
            NonNull::new(unsafe { sys::llama_get_embeddings_ith(self.context.as_ptr(), index as i32) });
        let state = state.ok_or_else(|| failure("give an embedding", "check the free memory"))?;
        // SAFETY: a row has the model's width, and lasts until the next decode, which needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(state.as_ptr(), self.model.widths().1) })
    }
}

impl Backend for Context {
    fn max_entries(&self) -> usize {
        self.max_entries
    }

    fn decode(&mut self, entries: &[Entry]) -> Result<(), Problem> {
        self.run(entries, None)
    }

    fn logits(&mut self, index: usize) -> Result<&[f32], Problem> {
        assert_eq!(self.with_logits.get(index), Some(&1), "logits were not asked for");
        // SAFETY: the entry has logits.
        let logits = NonNull::new(unsafe { sys::llama_get_logits_ith(self.context.as_ptr(), index as i32) });
        let logits = logits.ok_or_else(|| failure("give logits", "check the free memory"))?;
        // SAFETY: a row has one float per token, and lasts until the next decode, which needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(logits.as_ptr(), self.model.vocabulary()) })
    }

    fn forget(&mut self, slot: usize) {
        self.truncate(slot, 0);
    }

    fn abilities(&self) -> Abilities {
        self.abilities
    }

    fn share(&mut self, from: usize, to: usize) {
        self.remove(to, ALL);
        self.copy(from, to, ALL);
    }

    fn truncate(&mut self, slot: usize, length: usize) {
        self.remove(slot, self.reserved + length..ALL.end);
    }

    fn save(&mut self, slot: usize, positions: Range<usize>) -> Option<Vec<u8>> {
        let (context, spare) = (self.context.as_ptr(), self.abilities.slots);
        self.copy(slot, spare, self.reserved + positions.start..self.reserved + positions.end);
        // SAFETY: the slot exists, and the buffer has the length that is passed.
        let saved = unsafe {
            let mut saved = vec![0; sys::llama_state_seq_get_size(context, spare as i32)];
            let written =
                sys::llama_state_seq_get_data(context, saved.as_mut_ptr(), saved.len(), spare as i32);
            (written > 0 && written == saved.len()).then_some(saved)
        };
        self.remove(spare, ALL);
        saved
    }

    fn restore(&mut self, slot: usize, saved: &[u8]) -> bool {
        let (context, spare) = (self.context.as_ptr(), self.abilities.slots);
        // SAFETY: the slot exists, and llama.cpp reads no more than the length that is passed.
        let fits =
            unsafe { sys::llama_state_seq_set_data(context, saved.as_ptr(), saved.len(), spare as i32) } > 0;
        if fits {
            self.copy(spare, slot, ALL);
        }
        self.remove(spare, ALL);
        fits
    }

    fn shift(&mut self, slot: usize, dropped: Range<usize>) {
        assert!(self.abilities.shifts && slot < self.abilities.slots);
        let end = self.reserved + dropped.end;
        self.remove(slot, self.reserved + dropped.start..end);
        // SAFETY: the slot exists, and the cache can shift.
        unsafe {
            sys::llama_memory_seq_add(self.memory(), slot as i32, end as i32, -1, -(dropped.len() as i32))
        }
    }

    fn adapt(&mut self, adapter: Option<usize>) -> Result<(), Problem> {
        if adapter == self.adapter {
            return Ok(());
        }
        let mut chosen: Vec<_> = adapter.iter().map(|index| self.model.adapters[*index].as_ptr()).collect();
        // SAFETY: the adapters belong to the model, and there is a scale for each.
        let status = unsafe {
            sys::llama_set_adapters_lora(self.context.as_ptr(), chosen.as_mut_ptr(), chosen.len(), &mut 1.0)
        };
        if status != 0 {
            return Err(failure("apply the adapter", "check the free memory"));
        }
        self.adapter = adapter;
        Ok(())
    }
}

const ALL: Range<usize> = 0..usize::MAX;

/// For llama.cpp, -1 is no bound.
fn bounds(positions: Range<usize>) -> (i32, i32) {
    (if positions.start == 0 { -1 } else { positions.start as i32 }, positions.end.try_into().unwrap_or(-1))
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        unsafe { sys::llama_free(self.context.as_ptr()) }
    }
}
