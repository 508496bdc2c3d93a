//! The ways to create a context.

use std::ptr::NonNull;
use std::sync::Arc;

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

use super::backend::Rewind;
use super::{Inputs, LlamaContext};
use crate::llama::ffi::llama_set_embeddings_nextn;
use crate::llama::log::last_failure;
use crate::llama::model::LlamaModel;
use crate::llama::parameters::{CacheLayout, context_parameters, generation_parameters};
use crate::{Backend, BatchEntry, Capabilities, Load, Serving};

impl LlamaContext {
    /// The most entries of one step that can ask a prediction layer for logits.
    pub(in crate::llama) const MAX_PREDICTOR_OUTPUTS: usize = 32;

    /// With LongRoPE, the context has only the factors for a text of the whole `sequence_length`.
    /// [`crate::llama::create_backend`] serves both sets.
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
    pub(in crate::llama) fn with_predictor(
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
    pub(in crate::llama) fn unpooled(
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
}
