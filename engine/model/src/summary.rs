//! The facts that a plan needs about a model. Unlike a description, they can also be read from any GGUF.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::{MAX_COUNT, MAX_POSITIONS, MAX_WIDTH};
use crate::files::CONFIG;
use crate::header::gguf::GgufMetadata;
use crate::wording::counted;
use crate::{Description, Embedding, Files, ModelKind, Problem, SOFT_PROMPT_KEY, StateSizes};

/// The limit for a GGUF's head size, and for its numbers of heads and experts.
pub(crate) const MAX_SMALL_SIZE: usize = 1 << 12;
const MAX_ARCHITECTURE_NAME_BYTES: usize = 99;
/// llama.cpp's pooling types above this one are for reranking.
const LAST_EMBEDDING_POOLING_TYPE: usize = 3;

/// llama.cpp applies a sliding window only for these architectures. For any other, it ignores the one that a GGUF
/// names.
const WINDOWED_ARCHITECTURES: &str = "afmoe cohere2 cohere2moe deepseek4 dflash dots3note exaone-moe exaone4 gemma-embedding \
    gemma2 gemma3 gemma3n gemma4 gemma4-assistant gpt-oss granite_swa laguna lfm2 llama4 maple mellum mimo2 \
    modern-bert muse-glimmer olmo2 plamo3 smallthinker spark2_5 step35";
/// The architectures whose KV cache can be shifted, because in every layer the rotation is the last step before a
/// key is cached. llama.cpp also shifts others, such as SmolLM3, but gets them wrong.
pub const SHIFTABLE_ARCHITECTURES: &[&str] = &[
    "apertus",
    "arcee",
    "chatglm",
    "command-r",
    "dbrx",
    "deci",
    "ernie4_5",
    "exaone",
    "falcon",
    "glm4",
    "gptneox",
    "granite",
    "granitemoe",
    "internlm2",
    "llama",
    "nemotron",
    "olmo",
    "olmo2",
    "olmoe",
    "phi2",
    "phi3",
    "qwen2",
    "qwen2moe",
    "qwen3",
    "qwen3moe",
    "seed_oss",
    "stablelm",
    "starcoder2",
];
/// These architectures keep an index beside their recurrent state. The runtime does not know how to save that in parts.
pub const OWN_CACHE_ARCHITECTURES: &[&str] = &["deepseek4", "glm5-next", "qwen4exp"];

/// A model's sizes and the features that limit how it can be served. Most fields are those of [`Description`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub family: String,
    pub vocabulary: usize,
    pub hidden: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub feed_forward: usize,
    pub positions: usize,
    pub parameters: u64,
    pub expert_count: Option<usize>,
    pub experts_used: Option<usize>,
    /// The size of a sliding window that the runtime would not apply.
    pub ignored_window: Option<usize>,
    pub soft_prompt: usize,
    /// Whether the runtime gives each sequence a KV cache of its own, which it can neither cut nor save.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_own_caches: bool,
    /// This is `None` if every layer has the same keys and values for the whole text. Read it through
    /// [`Self::state_sizes`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uneven_state: Option<StateSizes>,
    /// The length of the longest text that gets LongRoPE's short factors, if there can be longer ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub short_rope_positions: Option<usize>,
    pub embedding: Option<Embedding>,
}

impl From<&Description> for Summary {
    fn from(model: &Description) -> Self {
        let attention = model.attention();
        let summary = Self {
            family: model.family.into(),
            vocabulary: model.vocabulary,
            hidden: model.hidden,
            layers: model.layers.len(),
            heads: attention.heads,
            kv_heads: attention.kv_heads,
            head_size: attention.head_size,
            feed_forward: model.feed_forward_width(),
            positions: model.positions,
            parameters: model.parameters(),
            expert_count: model.experts().map(|experts| experts.count),
            experts_used: model.experts().map(|experts| experts.used),
            ignored_window: model.ignored_window(),
            soft_prompt: model.soft_prompt,
            has_own_caches: model.soft_prompt > 0 && model.window.is_some() && model.gguf.applies_window,
            uneven_state: None,
            short_rope_positions: model.short_rope_positions(),
            embedding: model.embedding.clone(),
        };
        summary.with_state_sizes(StateSizes::of_description(model))
    }
}

impl Summary {
    pub fn kind(&self) -> ModelKind {
        ModelKind::of(self.embedding.as_ref())
    }

    /// What the embedded runtime keeps of each sequence.
    pub fn state_sizes(&self) -> StateSizes {
        let full_values = (2 * self.layers * self.kv_heads * self.head_size) as u64;
        self.uneven_state.unwrap_or(StateSizes { full_values, ..StateSizes::default() })
    }

    fn with_state_sizes(mut self, sizes: StateSizes) -> Self {
        if sizes != self.state_sizes() {
            self.uneven_state = Some(sizes);
        }
        self
    }

    /// Whether llama.cpp applies the sliding window of a GGUF of this architecture.
    pub fn applies_window(architecture: &str) -> bool {
        WINDOWED_ARCHITECTURES.split(' ').any(|name| name == architecture)
    }

    /// The size of the original model's sliding window, if llama.cpp would run this ready GGUF past it. Converters
    /// often leave the window out.
    pub fn lost_window(&self, original: &Description) -> Option<usize> {
        let size = original.window.as_ref()?.size;
        let is_lost =
            !Self::applies_window(&self.family) && size < self.ignored_window.unwrap_or(self.positions);
        is_lost.then_some(size)
    }

    /// Like [`Self::lost_window`], for a `config.json` beside the GGUF. In a shared folder that may be another
    /// model's, so the sizes must match.
    pub fn lost_window_beside(&self, files: &Files) -> Option<usize> {
        let original = Description::from_config(files.object(CONFIG).ok()?).ok()?;
        if original.layers.len() != self.layers || original.hidden != self.hidden {
            return None;
        }
        self.lost_window(&original)
    }

    /// Reads the summary from the headers of a GGUF's parts, of which the first has the keys. `file` names it in errors.
    pub fn from_gguf(file: &str, parts: &[&GgufMetadata]) -> Result<Self, Problem> {
        let keys = GgufKeys::new(file, parts[0])?;
        let tensors = || parts.iter().flat_map(|part| &part.tensors);
        let is_reranker = tensors().any(|tensor| tensor.name.starts_with("cls.output"))
            || keys.size("pooling_type", usize::MAX) > Some(LAST_EMBEDDING_POOLING_TYPE);
        let embedding = Embedding::from_gguf(|key| keys.header.get(key).clone());
        if is_reranker && ModelKind::of(embedding.as_ref()) != ModelKind::Reranker {
            let message =
                format!("{file}: another tool's GGUF of a reranker does not say how the model reads a pair");
            return Err(Problem::new(message, "name the reranker's checkpoint as the model"));
        }
        if keys.architecture == "t5" {
            let message = format!("{file}: encoder-decoder models cannot be served");
            return Err(Problem::new(message, "name a model that continues a text, or an embedding model"));
        }
        let hidden = keys.required_size("embedding_length", MAX_WIDTH)?;
        let heads = keys.size("attention.head_count", MAX_SMALL_SIZE).unwrap_or(0);
        let mut positions = keys.required_size("context_length", u32::MAX as usize)?.min(MAX_POSITIONS);
        let soft_prompt = keys.list_length(SOFT_PROMPT_KEY) / hidden;

        // If an engine's context ends at LongRoPE's original length, the file stores the short factors as the long ones
        // too, and lacks the key for that length.
        let mut short_rope_positions = None;
        if tensors().any(|tensor| tensor.name == "rope_factors_long.weight") {
            short_rope_positions = keys.size("rope.scaling.original_context_length", usize::MAX);
        }
        // Embeddings are computed with only one set of factors.
        if let Some(short_positions) = short_rope_positions
            && embedding.is_some()
        {
            positions = positions.min(short_positions);
        }
        let window = keys.size("attention.sliding_window", usize::MAX);
        let applies_window = window.is_some() && Self::applies_window(keys.architecture);
        let blocks = keys.required_size("block_count", MAX_COUNT)?;
        let prediction_layers = keys.size("nextn_predict_layers", blocks - 1).unwrap_or(0);

        let summary = Self {
            family: keys.architecture.into(),
            vocabulary: keys.vocabulary_size()?,
            hidden,
            layers: blocks - prediction_layers,
            heads,
            kv_heads: keys.size("attention.head_count_kv", MAX_SMALL_SIZE).unwrap_or(heads),
            head_size: keys
                .size("attention.key_length", MAX_SMALL_SIZE)
                .or(hidden.checked_div(heads))
                .unwrap_or(0),
            feed_forward: keys
                .size("expert_feed_forward_length", MAX_WIDTH)
                .or(keys.size("feed_forward_length", MAX_WIDTH))
                .unwrap_or(0),
            positions,
            parameters: tensors().map(|tensor| tensor.weight_count()).fold(0, u64::saturating_add),
            expert_count: keys.size("expert_count", MAX_SMALL_SIZE),
            experts_used: keys.size("expert_used_count", MAX_SMALL_SIZE),
            ignored_window: window.filter(|size| !applies_window && *size < positions),
            soft_prompt,
            has_own_caches: OWN_CACHE_ARCHITECTURES.contains(&keys.architecture)
                || (soft_prompt > 0 && applies_window),
            uneven_state: None,
            short_rope_positions,
            embedding,
        };
        let sizes = StateSizes::of_gguf(&keys, &summary, &Vec::from_iter(tensors()));
        Ok(summary.with_state_sizes(sizes))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}, {} of width {}, {} ({} KV), vocabulary {}",
            self.family,
            counted(self.layers, "layer"),
            self.hidden,
            counted(self.heads, "head"),
            self.kv_heads,
            self.vocabulary
        )?;
        if let Some((count, used)) = self.expert_count.zip(self.experts_used) {
            write!(f, ", {count} experts ({used} used)")?;
        }
        if self.soft_prompt > 0 {
            write!(f, ", a soft prompt of {} vectors", self.soft_prompt)?;
        }
        if let Some(embedding) = &self.embedding {
            write!(f, ", {embedding}")?;
        }
        Ok(())
    }
}

/// Reads a GGUF's sizes, whose keys start with the name of its architecture.
pub(crate) struct GgufKeys<'a> {
    file: &'a str,
    header: &'a GgufMetadata,
    architecture: &'a str,
}

impl<'a> GgufKeys<'a> {
    fn new(file: &'a str, header: &'a GgufMetadata) -> Result<Self, Problem> {
        // A GGUF may also hold an adapter or a vision projector.
        let is_model = header.get("general.type").as_str().is_none_or(|name| name == "model");
        match header.get("general.architecture").as_str() {
            Some(architecture) if is_model && architecture.len() <= MAX_ARCHITECTURE_NAME_BYTES => {
                Ok(Self { file, header, architecture })
            }
            _ => Err(invalid_key(file, "general.architecture")),
        }
    }

    pub(crate) fn value(&self, name: &str) -> &Value {
        self.header.get(&format!("{}.{name}", self.architecture))
    }

    /// One layer's item of a list, or else the key's single value. A flag counts as 0 or 1.
    pub(crate) fn layer_size(&self, name: &str, layer: usize) -> Option<usize> {
        let value = self.value(name);
        let own = if value.is_array() { value.get(layer)? } else { value };
        own.as_u64().map(|size| size as usize).or(own.as_bool().map(usize::from))
    }

    /// A size from 1 to `limit`. If the key lists one for each layer, this is the largest.
    pub(crate) fn size(&self, name: &str, limit: usize) -> Option<usize> {
        let value = self.value(name);
        let size = match value.as_array() {
            Some(per_layer) => per_layer.iter().filter_map(|size| size.as_u64()).max()?,
            None => value.as_u64()?,
        } as usize;
        (1..=limit).contains(&size).then_some(size)
    }

    fn required_size(&self, name: &str, limit: usize) -> Result<usize, Problem> {
        self.size(name, limit).ok_or_else(|| invalid_key(self.file, &format!("{}.{name}", self.architecture)))
    }

    /// The length of a list, or 0 if the key has none. Of a long list, the header keeps only the length.
    fn list_length(&self, key: &str) -> usize {
        let value = self.header.get(key);
        match value.as_array() {
            Some(items) => items.len(),
            None => value["length"].as_u64().unwrap_or(0) as usize,
        }
    }

    fn vocabulary_size(&self) -> Result<usize, Problem> {
        const KEY: &str = "tokenizer.ggml.tokens";
        match self.list_length(KEY) {
            size @ 1..=MAX_WIDTH => Ok(size),
            _ => Err(invalid_key(self.file, KEY)),
        }
    }
}

fn invalid_key(file: &str, key: &str) -> Problem {
    Problem::new(
        format!("{file}: `{key}` is missing or out of range"),
        "name the GGUF of a whole language model",
    )
}
