use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

use super::{Model, failure};
use crate::{Backend, Entry, KvCache, Load};

/// Tokens in one step: it bounds both the compute buffers and how long a prompt stalls other replies.
const MAX_ENTRIES: usize = 512;

/// A KV cache and the buffers to decode with it.
pub struct Context {
    context: NonNull<sys::llama_context>,
    model: Arc<Model>,
    max_entries: usize,
    /// Which entries of the last decode have logits. llama.cpp may abort on any other index.
    with_logits: Vec<i8>,
    /// How many positions of each slot the soft prompt takes. It is decoded once, and stays.
    reserved: usize,
}

// SAFETY: a context has no tie to a thread, and `&mut self` keeps its use exclusive.
unsafe impl Send for Context {}

impl Context {
    pub fn new(model: &Arc<Model>, load: Load, threads: usize) -> Result<Self, Problem> {
        Self::with(model, load, threads, |_| ())
    }

    pub(super) fn with(
        model: &Arc<Model>,
        load: Load,
        threads: usize,
        adjust: impl FnOnce(&mut sys::llama_context_params),
    ) -> Result<Self, Problem> {
        let reserved = model.soft_prompt.len() / model.widths().0.max(1);
        let load = Load { sequence_length: reserved + load.sequence_length, ..load };
        // SAFETY: takes no pointers.
        let mut parameters = unsafe { sys::llama_context_default_params() };
        let max_entries = MAX_ENTRIES.min(load.cells());
        parameters.n_ctx = load.cells().min(Load::MAX_CELLS) as u32;
        parameters.n_seq_max = load.batch_size as u32;
        (parameters.n_batch, parameters.n_ubatch) = (max_entries as u32, max_entries as u32);
        (parameters.n_threads, parameters.n_threads_batch) = (threads as i32, threads as i32);
        parameters.kv_unified = false;
        parameters.no_perf = true;
        parameters.type_k = match load.kv_cache {
            KvCache::Float32 => sys::GGML_TYPE_F32,
            KvCache::Float16 => sys::GGML_TYPE_F16,
            KvCache::Int8 => sys::GGML_TYPE_Q8_0,
            KvCache::Int4 => sys::GGML_TYPE_Q4_0,
        };
        parameters.type_v = parameters.type_k;
        if load.kv_cache == KvCache::Float32 {
            // Flash attention would narrow the cache to f16 as it reads.
            parameters.flash_attn_type = sys::LLAMA_FLASH_ATTN_TYPE_DISABLED;
        }
        adjust(&mut parameters);
        let max_entries = parameters.n_batch as usize;
        // SAFETY: the model outlives the context, which holds a clone of it.
        let context = NonNull::new(unsafe { sys::llama_init_from_model(model.as_ptr(), parameters) });
        let hint = "lower `target.batch_size` or `target.sequence_length`";
        let context = context.ok_or_else(|| failure("set up the KV cache", hint))?;
        let mut context =
            Self { context, model: model.clone(), max_entries, with_logits: Vec::new(), reserved };
        for slot in 0..load.batch_size {
            let entries =
                (0..reserved).map(|position| Entry { token: 0, position, slot, wants_logits: false });
            let vectors = model.soft_prompt.chunks(max_entries * model.widths().0.max(1));
            for (entries, vectors) in entries.collect::<Vec<_>>().chunks(max_entries).zip(vectors) {
                context.run(entries, Some(vectors))?;
            }
        }
        Ok(context)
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
        // SAFETY: each array has `n_tokens` items, outlives the call and is only read; llama.cpp checks their values.
        if unsafe { sys::llama_decode(self.context.as_ptr(), batch) } != 0 {
            return Err(failure("decode", "check the free memory"));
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
        let first = if self.reserved == 0 { -1 } else { self.reserved as i32 };
        // SAFETY: the context is alive, and the call takes a model without a cache too. Removing a sequence's end cannot fail.
        unsafe {
            sys::llama_memory_seq_rm(sys::llama_get_memory(self.context.as_ptr()), slot as i32, first, -1)
        };
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        unsafe { sys::llama_free(self.context.as_ptr()) }
    }
}
