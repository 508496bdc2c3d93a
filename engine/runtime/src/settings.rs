//! The settings with which an engine is loaded and served. They are stored in reports.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Generation;

/// The type in which keys and values are cached.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum KvCache {
    Float32,
    Float16,
    Int8,
    Int4,
    // Only the runtimes of exported engines have the last two.
    Bfloat16,
    Fp8,
}

impl KvCache {
    pub fn is_quantized(self) -> bool {
        matches!(self, Self::Int8 | Self::Int4 | Self::Fp8)
    }

    /// The size of this many cached values. A block of 32 quantized ones also has a scale of two bytes.
    pub fn bytes(self, values: u64) -> u64 {
        let bytes_per_block = match self {
            Self::Float32 => 128,
            Self::Float16 | Self::Bfloat16 => 64,
            Self::Fp8 => 32,
            Self::Int8 => 34,
            Self::Int4 => 18,
        };
        (values / 32).saturating_mul(bytes_per_block)
    }
}

impl fmt::Display for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// How an engine is loaded. A report is valid for one set of these values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Load {
    pub batch_size: usize,
    pub sequence_length: usize,
    pub kv_cache: KvCache,
    /// Whether to use flash attention. It is absent where the tuning chooses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flash_attention: Option<bool>,
}

impl Load {
    /// llama.cpp's limit on sequences.
    pub const MAX_BATCH_SIZE: usize = 256;
    /// llama.cpp counts the cache's cells in 32 bits.
    pub const MAX_CELLS: usize = 1 << 30;
    /// llama.cpp rounds the cells of a slot, or of a pool, up to a multiple of this.
    pub const CELL_STEP: usize = 256;
    /// The most tokens in one step, which bounds the size of the compute buffers.
    pub const MAX_STEP_TOKENS: usize = 512;
    /// Slots beyond the `batch_size` are added for beams only while the sliding windows of all slots fit in this many
    /// cells.
    const BEAM_WINDOW_CELLS: usize = 2048;

    pub fn new(batch_size: usize, sequence_length: usize, kv_cache: KvCache) -> Self {
        Self { batch_size, sequence_length, kv_cache, flash_attention: None }
    }

    /// The setting of flash attention that the KV cache's type requires, if it requires one. Flash attention would
    /// round a float32 cache as it reads it, and only flash attention can read a quantized one.
    pub fn required_flash_attention(&self) -> Option<bool> {
        match self.kv_cache {
            KvCache::Float16 => None,
            kv_cache => Some(kv_cache.is_quantized()),
        }
    }

    /// The setting of flash attention that the spec or the KV cache fixes, or `None` if the tuning may choose.
    pub fn fixed_flash_attention(&self) -> Option<bool> {
        self.flash_attention.or(self.required_flash_attention())
    }

    /// The most tokens in a step, for a cache with this many cells. Without flash attention, a step holds a score for each
    /// of its tokens, each head and each cell, so it must be smaller.
    pub fn step_tokens(&self, cells: usize, heads: usize) -> usize {
        const MAX_ATTENTION_SCORES: usize = 1 << 24;
        const MIN_STEP_TOKENS: usize = 64;
        let tokens = Self::MAX_STEP_TOKENS.min(cells);
        if self.fixed_flash_attention() != Some(false) {
            return tokens;
        }
        let scores_per_token = cells.saturating_mul(heads).max(1);
        tokens.min((MAX_ATTENTION_SCORES / scores_per_token).max(MIN_STEP_TOKENS))
    }

    /// The size of a model's sliding window, if a sequence can outgrow it.
    pub fn moving_window(&self, window: Option<usize>) -> Option<usize> {
        window.filter(|size| *size < self.sequence_length)
    }

    /// How many slots a pooled cache has, without its spare one. A slot takes no cells of its own, so there are enough
    /// for any beam search, unless each slot costs a recurrent state or a large window.
    pub fn pooled_slots(&self, window: Option<usize>, is_recurrent: bool) -> usize {
        let beam_slots = match self.moving_window(window) {
            _ if is_recurrent => 0,
            Some(size) => (Self::BEAM_WINDOW_CELLS / size).min(Generation::MAX_BEAMS),
            None => Generation::MAX_BEAMS,
        };
        self.batch_size.max(beam_slots).min(Self::MAX_BATCH_SIZE - 1)
    }

    /// How many tokens the KV cache holds, with each slot rounded up.
    pub fn cells(&self) -> usize {
        self.batch_size.saturating_mul(self.sequence_length.next_multiple_of(Self::CELL_STEP))
    }
}

/// How a server spends its time and memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Serving {
    /// Whether the KV cache is used. Without it, every token is computed from the whole text again.
    pub use_cache: bool,
    /// The memory for keys and values that are kept for later requests.
    pub prefix_cache_bytes: u64,
    /// Lets a reply outgrow the context, which then keeps this many of its first tokens, and its last.
    pub attention_sinks: Option<usize>,
    /// Turns on prompt lookup, which drafts tokens by copying from earlier in the text.
    pub lookup: bool,
    /// Drafts tokens with the model's own prediction layer (multi-token prediction).
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub mtp: bool,
    /// How many replicas serve the engine.
    pub replicas: usize,
}

impl Serving {
    /// The longest draft of a prediction layer. A recurrent model keeps one more state in each slot for each of these
    /// tokens, so that it can drop them for free.
    pub const MAX_PREDICTED_TOKENS: usize = 3;
}

impl Default for Serving {
    fn default() -> Self {
        Self {
            use_cache: true,
            prefix_cache_bytes: 0,
            attention_sinks: None,
            lookup: false,
            mtp: false,
            replicas: 1,
        }
    }
}
