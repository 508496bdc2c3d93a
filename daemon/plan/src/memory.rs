//! Estimates the memory that the embedded runtime and the gate take.

use enginery_model::{Pooling, Summary};
use enginery_runtime::{KvCache, Load};

use crate::cache_memory::{context_bytes, kv_cache_bytes, served_cells};

/// What a build's process or a rank is taken to need for the program and a tokenizer.
pub const PROCESS_BYTES: u64 = 128 << 20;
pub const FLOAT_BYTES: u64 = 4;
pub const SMALLER_CACHE_HINT: &str =
    "shrink the KV cache with `target.batch_size`, `target.sequence_length` or `quantization.kv_cache`";

/// What a replica takes before it has loaded a tokenizer or weights.
const PROGRAM_BYTES: u64 = 44 << 20;
/// What the tokenizer and llama.cpp's own copy of the vocabulary take for each token. This was measured on Llama 3's.
const BYTES_PER_VOCABULARY_TOKEN: u64 = 1024;
/// A step gives this many rows of logits when it scores a prompt or checks drafts, and llama.cpp holds them twice.
const SERVED_LOGIT_ROWS: u64 = 2 * 64;
/// How many tokens the runtime computes at once, and how many the gate compares at once.
const STEP_TOKENS: u64 = 512;
/// How many tokens the reference computes at once.
const REFERENCE_TOKENS: u64 = 2048;
/// The gate holds a window's logits five times: twice in llama.cpp, once each for the engine and the reference, and
/// once for the first window.
const LOGIT_COPIES: u64 = 5;

/// The peak memory of one process, with every slot full.
#[derive(Clone, Copy)]
pub struct MemoryEstimate {
    pub build_bytes: u64,
    pub serve_bytes: u64,
    /// The part of `serve_bytes` for the program, the tokenizer, the logits and attention's buffers.
    pub overhead_bytes: u64,
}

pub fn estimate_memory(model: &Summary, engine_bytes: u64, load: Load) -> MemoryEstimate {
    let hidden = model.hidden as u64;
    let width = model.feed_forward as u64;
    let active_width = width * model.experts_used.unwrap_or(1) as u64;
    // Each token of a step is estimated to hold eight hidden vectors, and those of the widest op.
    let feed_forward_floats = 3 * active_width;
    let attention_floats = 4 * (model.heads * model.head_size) as u64;
    let recurrent_floats = 10 * model.state_sizes().recurrent_channels;
    let op_width = feed_forward_floats.max(attention_floats).max(recurrent_floats);
    let activations = FLOAT_BYTES * STEP_TOKENS * (op_width + 8 * hidden);
    let without_cache = PROCESS_BYTES + engine_bytes + activations;
    let reference =
        PROCESS_BYTES + FLOAT_BYTES * (hidden * width + REFERENCE_TOKENS * (3 * width + 8 * hidden));

    if model.embedding.is_some() {
        let serve_bytes = without_cache.saturating_add(embedding_buffer_bytes(model, load));
        return MemoryEstimate {
            build_bytes: reference.max(serve_bytes),
            serve_bytes,
            overhead_bytes: PROCESS_BYTES,
        };
    }

    let cells = served_cells(model, load);
    let overhead_bytes = replica_overhead_bytes(model, load);
    let serve_bytes = (engine_bytes + activations)
        .saturating_add(overhead_bytes)
        .saturating_add(kv_cache_bytes(model, load));
    let logits = FLOAT_BYTES * LOGIT_COPIES * STEP_TOKENS * model.vocabulary as u64;
    let one_window = Load::new(1, STEP_TOKENS as usize, load.kv_cache);
    let comparison =
        (without_cache + logits).saturating_add(context_bytes(model, one_window, one_window.cells()));
    let mut build_bytes = reference.max(comparison).max(serve_bytes);
    if cells.short > 0 && load.kv_cache.is_quantized() {
        // The gate's check `context` also runs with a float16 cache. That cache must be larger than the one for short
        // texts, or llama.cpp would not use LongRoPE's long factors.
        let float16 = context_bytes(
            model,
            Load { kv_cache: KvCache::Float16, ..load },
            cells.short.saturating_add(Load::CELL_STEP),
        );
        build_bytes = build_bytes.max(without_cache.saturating_add(float16));
    }
    MemoryEstimate { build_bytes, serve_bytes, overhead_bytes }
}

fn replica_overhead_bytes(model: &Summary, load: Load) -> u64 {
    let vocabulary_bytes =
        model.vocabulary as u64 * (BYTES_PER_VOCABULARY_TOKEN + SERVED_LOGIT_ROWS * FLOAT_BYTES);
    // For each token of a step and each cell, flash attention has a mask in float16. Plain attention has one in float32,
    // and a score for each head.
    let bytes_per_pair = if model.state_sizes().values_per_token() == 0 {
        0
    } else if load.fixed_flash_attention() == Some(false) {
        FLOAT_BYTES * (1 + model.heads as u64)
    } else {
        2
    };
    let pairs = (load.cells() as u64).saturating_mul(load.step_tokens(load.cells(), model.heads) as u64);
    (PROGRAM_BYTES + vocabulary_bytes).saturating_add(pairs.saturating_mul(bytes_per_pair))
}

/// llama.cpp allocates logits for an embedding model too, and a KV cache unless it knows the model as an encoder.
fn embedding_buffer_bytes(model: &Summary, load: Load) -> u64 {
    if let Some(embedding) = &model.embedding
        && embedding.is_causal
    {
        // It reads one text at a time, in steps. With last-token pooling, only one token has logits.
        let logit_rows = if embedding.pooling == Pooling::Last { 1 } else { 2 * STEP_TOKENS };
        let cache = kv_cache_bytes(model, Load { batch_size: 1, ..load });
        return cache.saturating_add(FLOAT_BYTES * logit_rows * model.vocabulary as u64);
    }
    let is_encoder =
        model.family.contains("bert") || ["gemma-embedding", "gemma3_text"].contains(&&*model.family);
    let cached_values = model.state_sizes().values_per_token().saturating_mul(load.cells() as u64);
    let cache = if is_encoder { 0 } else { load.kv_cache.bytes(cached_values) };
    let tokens = load.sequence_length as u64;
    let floats_per_token = (model.vocabulary + 3 * model.feed_forward) as u64 + model.heads as u64 * tokens;
    cache.saturating_add(floats_per_token.saturating_mul(FLOAT_BYTES * tokens))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Returns a model with the KV heads of Llama 3 8B, which has 32 layers.
    fn model_with_layers(layers: usize) -> Summary {
        Summary { layers, kv_heads: 8, head_size: 128, ..Summary::default() }
    }

    #[test]
    fn only_a_decoder_that_gives_embeddings_has_a_kv_cache() {
        let serve_bytes = |family: &str| {
            let embedding = Some(Default::default());
            let model = Summary { family: family.into(), embedding, ..model_with_layers(32) };
            estimate_memory(&model, 0, Load::new(4, 2048, KvCache::Float16)).serve_bytes
        };
        // llama.cpp logs this size for four sequences of 2048 tokens.
        assert_eq!(serve_bytes("llama") - serve_bytes("nomic-bert"), 1024 * MIB);
    }
}
