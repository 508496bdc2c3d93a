//! The load that an engine is served with, and the memory that it takes.

use enginery_model::Summary;
use enginery_runtime::{KvCache, Load};
use enginery_spec::Job;

const BATCH_SIZE: usize = 4;
const SEQUENCE_LENGTH: usize = 4096;
/// The program, the tokenizer and llama.cpp's own copy of the vocabulary.
pub const BASE_MEMORY: u64 = 128 << 20;

pub const SMALLER_CACHE: &str =
    "shrink the KV cache with `target.batch_size`, `target.sequence_length` or `quantization.kv_cache`";

/// `weights` is the ggml type of most weights.
pub fn load(job: &Job, model: &Summary, weights: &str, warnings: &mut Vec<String>) -> Load {
    Load {
        batch_size: job.spec.target.batch_size.unwrap_or(BATCH_SIZE),
        sequence_length: sequence_length(job, model, warnings),
        kv_cache: job.kv_cache(weights),
        flash_attention: job.flash_attention(),
    }
}

pub fn sequence_length(job: &Job, model: &Summary, warnings: &mut Vec<String>) -> usize {
    let room = |positions: usize| positions.saturating_sub(model.soft_prompt).max(2);
    let usual =
        model.embedding.as_ref().and_then(|embedding| embedding.max_tokens).unwrap_or(SEQUENCE_LENGTH);
    let length =
        job.spec.target.sequence_length.unwrap_or(room(model.positions).min(usual.clamp(2, SEQUENCE_LENGTH)));
    if model.embedding.is_some()
        && job.spec.target.sequence_length.is_none()
        && length < usual.min(model.positions)
    {
        warnings.push(format!(
            "the model reads {usual} tokens, but only {length} are served without `target.sequence_length`"
        ));
    }
    let Some(window) = model.ignored_window.filter(|window| room(*window) < length) else { return length };
    warnings.push(format!(
        "`target.sequence_length` is capped at {}: the runtime does not apply the model's sliding window of {window} tokens",
        room(window)
    ));
    room(window)
}

pub fn cache_bytes(model: &Summary, load: Load, cells: usize) -> u64 {
    let per_token = (2 * model.layers * model.kv_heads * model.head_size) as u64;
    load.kv_cache.bytes(per_token.saturating_mul(cells as u64))
}

/// The cells of a replica's KV cache, and of a second one for the texts that get LongRoPE's short factors.
fn served_cells(model: &Summary, load: Load) -> (usize, usize) {
    let length = load.sequence_length + model.soft_prompt;
    let whole = Load { sequence_length: length, ..load }.cells();
    let Some(short_length) = model.short_rope_positions.filter(|short| *short < length) else {
        return (whole, 0);
    };
    let short = Load { sequence_length: short_length, ..load }.cells();
    // llama.cpp picks the factors by a cache's size, so the one for long texts must be the larger.
    let pools = if model.has_own_caches { load.batch_size } else { 1 };
    (whole.max(short.saturating_add(pools * Load::CELL_STEP)), short)
}

/// To build and to serve, with every slot full.
pub fn memory(model: &Summary, engine: u64, load: Load) -> (u64, u64) {
    let [hidden, vocabulary, width] =
        [model.hidden, model.vocabulary, model.feed_forward].map(|size| size as u64);
    let active = width * model.experts_used.unwrap_or(1) as u64;
    let cache = |cells| cache_bytes(model, load, cells);
    let running = BASE_MEMORY + engine + 4 * 512 * (3 * active + 8 * hidden);
    let reference = BASE_MEMORY + 4 * (hidden * width + 2048 * (3 * width + 8 * hidden));
    if model.embedding.is_some() {
        // llama.cpp makes room for logits, and for a KV cache unless it knows the model as an encoder.
        let is_encoder = model.family.contains("bert") || model.family == "gemma-embedding";
        let running = running.saturating_add(if is_encoder { 0 } else { cache(load.cells()) });
        let tokens = load.sequence_length as u64;
        let serve = running.saturating_add(
            (vocabulary + 3 * width + model.heads as u64 * tokens).saturating_mul(4 * tokens),
        );
        return (reference.max(serve), serve);
    }
    let (whole, short) = served_cells(model, load);
    let serve = running.saturating_add(cache(whole)).saturating_add(cache(short));
    // A window's logits are held five times: by llama.cpp twice, and for both sides and the first window.
    let compare = running + cache(512) + 4 * 5 * 512 * vocabulary;
    let mut build = reference.max(compare).max(serve);
    if short > 0 && load.kv_cache.is_quantized() {
        // The check `context` also runs with a float16 cache, which must exceed the short pool to get the long factors.
        let float16 = Load { kv_cache: KvCache::Float16, ..load };
        build = build.max(running.saturating_add(cache_bytes(
            model,
            float16,
            short.saturating_add(Load::CELL_STEP),
        )));
    }
    (build, serve)
}

#[test]
fn long_rope_has_a_second_kv_cache_above_the_original_length() {
    let model = Summary { short_rope_positions: Some(600), ..Summary::default() };
    let cells = |length| served_cells(&model, Load::new(4, length, KvCache::Float16));
    assert_eq!(cells(600), (4 * 768, 0));
    assert_eq!(cells(601), (4 * 768 + 256, 4 * 768));
    assert_eq!(cells(2048), (4 * 2048, 4 * 768));
}

#[test]
fn a_decoder_that_gives_embeddings_has_a_kv_cache() {
    let serve = |family: &str| {
        let (family, embedding) = (family.into(), Some(Default::default()));
        let model =
            Summary { family, embedding, layers: 28, kv_heads: 8, head_size: 128, ..Summary::default() };
        memory(&model, 0, Load::new(4, 4096, KvCache::Float16)).1
    };
    assert_eq!(serve("qwen3") - serve("nomic-bert"), 2 * 28 * 8 * 128 * 2 * 4 * 4096);
}
