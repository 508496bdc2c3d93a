//! Estimates the memory that the embedded runtime and the gate take.

use enginery_model::Summary;
use enginery_runtime::{KvCache, Load};

/// What each process takes for the program, the tokenizer and llama.cpp's own copy of the vocabulary.
pub const PROCESS_BYTES: u64 = 128 << 20;
pub const FLOAT_BYTES: u64 = 4;
pub const SMALLER_CACHE_HINT: &str =
    "shrink the KV cache with `target.batch_size`, `target.sequence_length` or `quantization.kv_cache`";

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
}

pub fn kv_cache_bytes(model: &Summary, kv_cache: KvCache, cells: usize) -> u64 {
    let values_per_cell = (2 * model.layers * model.kv_heads * model.head_size) as u64;
    kv_cache.bytes(values_per_cell.saturating_mul(cells as u64))
}

pub fn estimate_memory(model: &Summary, engine_bytes: u64, load: Load) -> MemoryEstimate {
    let hidden = model.hidden as u64;
    let width = model.feed_forward as u64;
    let active_width = width * model.experts_used.unwrap_or(1) as u64;
    // Each token of a step is estimated to hold three feed-forward vectors and eight hidden ones.
    let activations = FLOAT_BYTES * STEP_TOKENS * (3 * active_width + 8 * hidden);
    let without_cache = PROCESS_BYTES + engine_bytes + activations;
    let reference =
        PROCESS_BYTES + FLOAT_BYTES * (hidden * width + REFERENCE_TOKENS * (3 * width + 8 * hidden));

    if model.embedding.is_some() {
        let serve_bytes = without_cache.saturating_add(embedding_buffer_bytes(model, load));
        return MemoryEstimate { build_bytes: reference.max(serve_bytes), serve_bytes };
    }

    let cache_bytes = |cells: usize| kv_cache_bytes(model, load.kv_cache, cells);
    let cells = served_cells(model, load);
    let serve_bytes =
        without_cache.saturating_add(cache_bytes(cells.main)).saturating_add(cache_bytes(cells.short));
    let logits = FLOAT_BYTES * LOGIT_COPIES * STEP_TOKENS * model.vocabulary as u64;
    let comparison = without_cache + cache_bytes(STEP_TOKENS as usize) + logits;
    let mut build_bytes = reference.max(comparison).max(serve_bytes);
    if cells.short > 0 && load.kv_cache.is_quantized() {
        // The gate's check `context` also runs with a float16 cache. That cache must be larger than the one for short
        // texts, or llama.cpp would not use LongRoPE's long factors.
        let float16 = kv_cache_bytes(model, KvCache::Float16, cells.short.saturating_add(Load::CELL_STEP));
        build_bytes = build_bytes.max(without_cache.saturating_add(float16));
    }
    MemoryEstimate { build_bytes, serve_bytes }
}

/// llama.cpp allocates logits for an embedding model too, and a KV cache unless it knows the model as an encoder.
fn embedding_buffer_bytes(model: &Summary, load: Load) -> u64 {
    let is_encoder = model.family.contains("bert") || model.family == "gemma-embedding";
    let cache = if is_encoder { 0 } else { kv_cache_bytes(model, load.kv_cache, load.cells()) };
    let tokens = load.sequence_length as u64;
    let floats_per_token = (model.vocabulary + 3 * model.feed_forward) as u64 + model.heads as u64 * tokens;
    cache.saturating_add(floats_per_token.saturating_mul(FLOAT_BYTES * tokens))
}

/// The sizes of a replica's KV caches in cells. A cell holds the keys and values of one token.
#[derive(Debug, PartialEq)]
struct ServedCells {
    main: usize,
    /// With LongRoPE, a second cache holds the texts that get the short factors.
    short: usize,
}

fn served_cells(model: &Summary, load: Load) -> ServedCells {
    let length = load.sequence_length + model.soft_prompt;
    let main = Load { sequence_length: length, ..load }.cells();
    let Some(short_length) = model.short_rope_positions.filter(|short_length| *short_length < length) else {
        return ServedCells { main, short: 0 };
    };
    let short = Load { sequence_length: short_length, ..load }.cells();
    // llama.cpp picks LongRoPE's factors by a cache's size, so the cache for long texts must be the larger one.
    let pools = if model.has_own_caches { load.batch_size } else { 1 };
    ServedCells { main: main.max(short.saturating_add(pools * Load::CELL_STEP)), short }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Returns a model with the KV heads of Llama 3 8B, which has 32 layers, and of Qwen2.5 32B, which has 64.
    fn model_with_layers(layers: usize) -> Summary {
        Summary { layers, kv_heads: 8, head_size: 128, ..Summary::default() }
    }

    /// The expected sizes are those that stock llama.cpp logs as it allocates the caches.
    #[test]
    fn kv_caches_are_as_large_as_llama_cpp_reports() {
        assert_eq!(kv_cache_bytes(&model_with_layers(32), KvCache::Float16, 8192), 1024 * MIB);
        assert_eq!(kv_cache_bytes(&model_with_layers(32), KvCache::Int8, 8192), 544 * MIB);
        assert_eq!(kv_cache_bytes(&model_with_layers(64), KvCache::Int8, 32768), 4352 * MIB);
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

    #[test]
    fn long_rope_has_a_second_kv_cache_above_the_original_length() {
        let model = Summary { short_rope_positions: Some(600), ..Summary::default() };
        let cells = |length| served_cells(&model, Load::new(4, length, KvCache::Float16));
        assert_eq!(cells(600), ServedCells { main: 4 * 768, short: 0 });
        assert_eq!(cells(601), ServedCells { main: 4 * 768 + 256, short: 4 * 768 });
        assert_eq!(cells(2048), ServedCells { main: 4 * 2048, short: 4 * 768 });
    }
}
