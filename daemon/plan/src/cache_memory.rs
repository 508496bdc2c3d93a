//! The memory for what a replica keeps of its sequences: keys and values, recurrent states, and saved copies of them.

use enginery_model::Summary;
use enginery_runtime::{Load, Serving};

use crate::memory::FLOAT_BYTES;

/// What llama.cpp allocates for a replica's sequences. With LongRoPE, that is two caches.
pub fn kv_cache_bytes(model: &Summary, load: Load) -> u64 {
    let cells = served_cells(model, load);
    let main_bytes = context_bytes(model, load, cells.main);
    if cells.short == 0 {
        return main_bytes;
    }
    main_bytes.saturating_add(context_bytes(model, load, cells.short))
}

/// The size of one cache with this many cells.
pub fn context_bytes(model: &Summary, load: Load, cells: usize) -> u64 {
    let sizes = model.state_sizes();
    let mut sequences = load.batch_size;
    let mut window_cells = cells;
    if !model.has_own_caches {
        // A pool has a spare slot, for which llama.cpp also allocates a window and a state.
        sequences = slots(model, load) + 1;
        if let Some(window) = load.moving_window(sizes.window) {
            let step_tokens = load.step_tokens(cells, model.heads);
            window_cells = cells.min((sequences * window + step_tokens).next_multiple_of(Load::CELL_STEP));
        }
    }
    let full_bytes = load.kv_cache.bytes(sizes.full_values.saturating_mul(cells as u64));
    let window_bytes = load.kv_cache.bytes(sizes.windowed_values.saturating_mul(window_cells as u64));
    let recurrent_bytes = sizes.recurrent_values.saturating_mul(FLOAT_BYTES * sequences as u64);
    full_bytes.saturating_add(window_bytes).saturating_add(recurrent_bytes)
}

/// What `serve.draft: mtp` adds to the KV cache.
pub fn prediction_cache_bytes(model: &Summary, load: Load) -> u64 {
    let sizes = model.state_sizes();
    let layer_bytes = load.kv_cache.bytes(sizes.prediction_values.saturating_mul(load.cells() as u64));
    // llama.cpp keeps a recurrent state after each draft token, except for this architecture.
    let snapshots = if model.family == "qwen3next" { 0 } else { Serving::MAX_PREDICTED_TOKENS };
    let states = (snapshots * (slots(model, load) + 1)) as u64;
    layer_bytes.saturating_add(sizes.recurrent_values.saturating_mul(FLOAT_BYTES * states))
}

/// How many replies or beams can run at once.
pub fn slots(model: &Summary, load: Load) -> usize {
    let sizes = model.state_sizes();
    if model.has_own_caches { load.batch_size } else { load.pooled_slots(sizes.window, sizes.is_recurrent()) }
}

/// The size of this many tokens in the prefix cache, without any saved state.
pub fn saved_tokens_bytes(model: &Summary, load: Load, tokens: usize) -> u64 {
    let sizes = model.state_sizes();
    let is_window_in_state = load.moving_window(sizes.window).is_some();
    let values = if is_window_in_state { sizes.full_values } else { sizes.values_per_token() };
    load.kv_cache.bytes((values + sizes.prediction_values).saturating_mul(tokens as u64))
}

/// The size of one saved state: a sequence's recurrent layers, and its window if that moves.
pub fn saved_state_bytes(model: &Summary, load: Load) -> u64 {
    let sizes = model.state_sizes();
    let window = load.moving_window(sizes.window).unwrap_or(0);
    let window_bytes = load.kv_cache.bytes(sizes.windowed_values.saturating_mul(window as u64));
    window_bytes.saturating_add(sizes.recurrent_values.saturating_mul(FLOAT_BYTES))
}

/// The most that a replica saves outside the KV cache, which is always in main memory.
pub fn saved_bytes(model: &Summary, load: Load, serving: Serving, has_draft: bool) -> u64 {
    let mut states = 0;
    if serving.prefix_cache_bytes > 0 {
        // A state is saved before the prefix cache evicts to make room for it.
        states += 1;
    }
    if model.state_sizes().is_recurrent() && (serving.lookup || has_draft || serving.mtp) {
        // Each reply keeps the state from before its draft tokens.
        states += load.batch_size as u64;
    }
    serving.prefix_cache_bytes.saturating_add(saved_state_bytes(model, load).saturating_mul(states))
}

/// The sizes of a replica's KV caches in cells. A cell holds the keys and values of one token.
#[derive(Debug, PartialEq)]
pub struct ServedCells {
    pub main: usize,
    /// With LongRoPE, a second cache holds the texts that get the short factors.
    pub short: usize,
}

pub fn served_cells(model: &Summary, load: Load) -> ServedCells {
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
    use enginery_model::StateSizes;
    use enginery_runtime::KvCache;

    use super::*;

    const MIB: u64 = 1 << 20;

    /// The expected sizes are those that stock llama.cpp logs as it allocates the caches of Llama 3 8B, which has 32
    /// layers, and of Qwen2.5 32B, which has 64.
    #[test]
    fn kv_caches_are_as_large_as_llama_cpp_reports() {
        let bytes = |layers, kv_cache, length| {
            let model = Summary { layers, kv_heads: 8, head_size: 128, ..Summary::default() };
            kv_cache_bytes(&model, Load::new(1, length, kv_cache))
        };
        assert_eq!(bytes(32, KvCache::Float16, 8192), 1024 * MIB);
        assert_eq!(bytes(32, KvCache::Int8, 8192), 544 * MIB);
        assert_eq!(bytes(64, KvCache::Int8, 32768), 4352 * MIB);
    }

    #[test]
    fn windowed_layers_do_not_grow_with_the_sequence_length() {
        let sizes = StateSizes { windowed_values: 512, window: Some(1024), ..StateSizes::default() };
        let model = Summary { uneven_state: Some(sizes), ..Summary::default() };
        let cells = |length| kv_cache_bytes(&model, Load::new(4, length, KvCache::Float16)) / 1024;
        assert_eq!(
            [512, 1280, 8192, 131_072].map(cells),
            [4 * 512, 4 * 1280, 5 * 1024 + 512, 5 * 1024 + 512]
        );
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
