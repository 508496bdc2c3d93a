use std::fmt;

use enginery_model::text::GenerationConfig;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The type in which keys and values are cached.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum KvCache {
    Float32,
    Float16,
    Int8,
    Int4,
}

impl KvCache {
    pub fn is_quantized(self) -> bool {
        matches!(self, Self::Int8 | Self::Int4)
    }

    pub fn bytes(self, values: u64) -> u64 {
        let per_block = match self {
            Self::Float32 => 128,
            Self::Float16 => 64,
            Self::Int8 => 34,
            Self::Int4 => 18,
        };
        (values / 32).saturating_mul(per_block)
    }
}

impl fmt::Display for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// How an engine is loaded. A report holds for one set of these.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Load {
    pub batch_size: usize,
    pub sequence_length: usize,
    pub kv_cache: KvCache,
}

impl Load {
    /// llama.cpp's limit on sequences.
    pub const MAX_BATCH_SIZE: usize = 256;
    /// llama.cpp counts the cache's cells in 32 bits.
    pub const MAX_CELLS: usize = 1 << 30;

    /// llama.cpp rounds each slot up to 256 positions.
    pub fn cells(&self) -> usize {
        self.batch_size.saturating_mul(self.sequence_length.next_multiple_of(256))
    }
}

/// How replies are generated where a request does not say.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Generation {
    /// Divides the logits before sampling; 0 is greedy.
    #[schemars(range(min = 0, max = 100))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f32>,
    /// Samples among this many of the likeliest tokens; 0 is off.
    #[schemars(range(max = 1_000_000_000))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_k: Option<u32>,
    /// Samples among the likeliest tokens that reach this probability together; 1 is off.
    #[schemars(range(min = 0, max = 1))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_p: Option<f32>,
    /// Makes sampling repeatable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<i64>,
    /// The longest reply, in tokens.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_new_tokens: Option<u32>,
    /// Texts that end a reply, and are left out of it.
    #[schemars(length(max = 16), inner(length(min = 1, max = 256)))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop: Option<Vec<String>>,
    /// Tokens that end a reply, besides the model's own end tokens.
    #[schemars(length(max = 256), inner(range(max = 1_000_000_000)))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_token_ids: Option<Vec<u32>>,
}

impl Generation {
    /// These settings, with the gaps filled from `under`.
    pub fn over(self, under: &Self) -> Self {
        Self {
            temperature: self.temperature.or(under.temperature),
            top_k: self.top_k.or(under.top_k),
            top_p: self.top_p.or(under.top_p),
            seed: self.seed.or(under.seed),
            max_new_tokens: self.max_new_tokens.or(under.max_new_tokens),
            stop: self.stop.or_else(|| under.stop.clone()),
            stop_token_ids: self.stop_token_ids.or_else(|| under.stop_token_ids.clone()),
        }
    }

    /// Fills the last gaps from the checkpoint. As in `transformers`, replies are greedy unless
    /// something asks for sampling.
    pub(crate) fn over_checkpoint(self, config: &GenerationConfig) -> Self {
        let asked = self.top_k.is_some() || self.top_p.is_some() || self.seed.is_some();
        let samples = asked || config.do_sample == Some(true);
        self.over(&Self {
            temperature: Some(if samples { config.temperature.unwrap_or(1.0) } else { 0.0 }),
            top_k: config.top_k.and_then(|k| k.try_into().ok()),
            top_p: config.top_p,
            max_new_tokens: config.max_new_tokens.filter(|count| *count > 0),
            ..Self::default()
        })
    }

    /// The first setting that is out of range, and its range.
    pub fn fault(&self, vocabulary: usize) -> Option<(&'static str, String)> {
        let outside = |value: Option<f32>, top: f32| value.is_some_and(|value| !(0.0..=top).contains(&value));
        let stop = self.stop.as_deref().unwrap_or_default();
        let ids = self.stop_token_ids.as_deref().unwrap_or_default();
        if outside(self.temperature, 100.0) {
            Some(("temperature", "from 0 to 100".into()))
        } else if outside(self.top_p, 1.0) {
            Some(("top_p", "from 0 to 1".into()))
        } else if self.max_new_tokens == Some(0) {
            Some(("max_tokens", "at least 1".into()))
        } else if stop.len() > 16 || stop.iter().any(|text| !(1..=256).contains(&text.chars().count())) {
            Some(("stop", "at most 16 texts of 1 to 256 characters".into()))
        } else if ids.len() > 256 || ids.iter().any(|id| *id as usize >= vocabulary) {
            Some(("stop_token_ids", format!("at most 256 ids below {vocabulary}")))
        } else {
            None
        }
    }
}
