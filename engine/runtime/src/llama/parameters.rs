//! The parameters with which llama.cpp creates a context.

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

use super::model::LlamaModel;
use crate::{KvCache, Load};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CacheLayout {
    /// All slots take their cells from one pool.
    Pooled,
    /// Each slot has cells of its own.
    PerSlot,
}

/// llama.cpp's parameters for a context that generates text.
pub(super) fn generation_parameters(
    model: &LlamaModel,
    load: Load,
    threads: usize,
    layout: CacheLayout,
) -> Result<sys::llama_context_params, Problem> {
    let mut parameters = context_parameters(model, load, threads, layout)?;
    if layout == CacheLayout::Pooled {
        let slots = load.pooled_slots(model.sliding_window(), model.is_recurrent());
        parameters.n_seq_max = slots as u32 + 1;
        parameters.swa_full = load.moving_window(model.sliding_window()).is_none();
    }
    let step_tokens = load.step_tokens(parameters.n_ctx as usize, model.attention_heads());
    parameters.n_batch = parameters.n_batch.min(step_tokens as u32);
    Ok(parameters)
}

/// Translates a load into llama.cpp's parameters.
pub(super) fn context_parameters(
    model: &LlamaModel,
    load: Load,
    threads: usize,
    layout: CacheLayout,
) -> Result<sys::llama_context_params, Problem> {
    let load = Load { sequence_length: model.soft_prompt_length() + load.sequence_length, ..load };
    // SAFETY: The call takes no pointers.
    let mut parameters = unsafe { sys::llama_context_default_params() };
    let mut cells = load.cells().min(Load::MAX_CELLS);
    if let Some(threshold) = &model.long_rope {
        let pools = if layout == CacheLayout::Pooled { 1 } else { load.batch_size };
        cells = pools * threshold.cells_for(load.sequence_length, cells / pools)?;
        // The weights were loaded with a false original length, to steer the choice of factors (see `RopeThreshold`).
        // Everything else must use the true length.
        parameters.yarn_orig_ctx = threshold.positions as u32;
    }
    if let Some(correction) = &model.yarn_correction {
        correction.install(&mut parameters);
    }
    // llama.cpp ignores these two keys of the file, and Kimi K2 has other values than the usual ones.
    parameters.yarn_beta_fast = model.yarn_beta("fast").unwrap_or(parameters.yarn_beta_fast);
    parameters.yarn_beta_slow = model.yarn_beta("slow").unwrap_or(parameters.yarn_beta_slow);
    parameters.n_ctx = cells.try_into().unwrap_or(u32::MAX);
    parameters.n_seq_max = load.batch_size as u32;
    parameters.n_batch = Load::MAX_STEP_TOKENS.min(load.cells()) as u32;
    parameters.n_threads = threads as i32;
    parameters.n_threads_batch = threads as i32;
    parameters.kv_unified = layout == CacheLayout::Pooled;
    parameters.no_perf = true;
    parameters.type_k = match load.kv_cache {
        KvCache::Float32 => sys::GGML_TYPE_F32,
        KvCache::Float16 => sys::GGML_TYPE_F16,
        KvCache::Int8 => sys::GGML_TYPE_Q8_0,
        KvCache::Int4 => sys::GGML_TYPE_Q4_0,
        KvCache::Bfloat16 | KvCache::Fp8 => {
            return Err(Problem::new(format!("there is no {} KV cache here", load.kv_cache), "use float16"));
        }
    };
    parameters.type_v = parameters.type_k;
    parameters.flash_attn_type = match load.fixed_flash_attention() {
        _ if model.splits_tensors => sys::LLAMA_FLASH_ATTN_TYPE_ENABLED,
        Some(true) => sys::LLAMA_FLASH_ATTN_TYPE_ENABLED,
        Some(false) => sys::LLAMA_FLASH_ATTN_TYPE_DISABLED,
        None => sys::LLAMA_FLASH_ATTN_TYPE_AUTO,
    };
    Ok(parameters)
}
