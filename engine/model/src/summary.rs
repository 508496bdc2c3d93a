//! What a plan needs to know of a model. Unlike a description, it can be had for any GGUF.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::config::{MAX_POSITIONS, MAX_WIDTH};
use crate::files::CONFIG;
use crate::header::gguf::Table;
use crate::{Description, Embedding, Files, Problem};

/// llama.cpp applies a sliding window for these alone. For any other it ignores the one that a GGUF names.
const APPLY_WINDOW: &str = "afmoe cohere2 cohere2moe deepseek4 dflash dots3note exaone-moe exaone4 gemma-embedding \
    gemma2 gemma3 gemma3n gemma4 gemma4-assistant gpt-oss granite_swa laguna lfm2 llama4 maple mellum mimo2 \
    modern-bert muse-glimmer olmo2 plamo3 smallthinker spark2_5 step35";
/// Every layer of these caches a key that was rotated last. llama.cpp also shifts others, such as SmolLM3, wrongly.
pub const ROTATE_KEYS: &[&str] = &[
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
/// A model with recurrent layers has one of these keys, or is of one of the families below.
const STATE_SIZES: [&str; 3] = ["ssm.conv_kernel", "wkv.head_size", "shortconv.l_cache"];
const OTHER_RECURRENT: [&str; 2] = ["minimax-01", "deepseek4"];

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
    /// A sliding window that the runtime would not apply.
    pub ignored_window: Option<usize>,
    pub soft_prompt: usize,
    /// The runtime gives each sequence a KV cache of its own, which it can neither cut nor save.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_own_caches: bool,
    /// The length of the longest text that gets LongRoPE's short factors, if there can be longer ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub short_rope_positions: Option<usize>,
    pub embedding: Option<Embedding>,
}

impl From<&Description> for Summary {
    fn from(model: &Description) -> Self {
        let Description {
            vocabulary,
            hidden,
            layers,
            heads,
            kv_heads,
            head_size,
            feed_forward,
            positions,
            soft_prompt,
            ..
        } = *model;
        Self {
            family: model.family.into(),
            vocabulary,
            hidden,
            layers,
            heads,
            kv_heads,
            head_size,
            feed_forward,
            positions,
            parameters: model.parameters(),
            expert_count: model.experts.map(|experts| experts.count),
            experts_used: model.experts.map(|experts| experts.used),
            ignored_window: model.ignored_window(),
            soft_prompt,
            has_own_caches: soft_prompt > 0 && model.window.is_some() && model.gguf.applies_window,
            short_rope_positions: model.short_rope_positions(),
            embedding: model.embedding.clone(),
        }
    }
}

impl Summary {
    /// Whether llama.cpp applies the sliding window of a GGUF of this architecture.
    pub fn applies_window(architecture: &str) -> bool {
        APPLY_WINDOW.split(' ').any(|name| name == architecture)
    }

    /// For a ready GGUF: the original's sliding window, if llama.cpp would run past it. Converters often leave it out.
    pub fn lost_window(&self, original: &Description) -> Option<usize> {
        let size = original.window.as_ref()?.size;
        let is_lost =
            !Self::applies_window(&self.family) && size < self.ignored_window.unwrap_or(self.positions);
        is_lost.then_some(size)
    }

    /// The same, by a `config.json` beside the GGUF. In a shared folder that may be another model's.
    pub fn lost_window_beside(&self, files: &Files) -> Option<usize> {
        let original = Description::of_config(files.object(CONFIG).ok()?).ok()?;
        if original.layers != self.layers || original.hidden != self.hidden {
            return None;
        }
        self.lost_window(&original)
    }

    /// From the headers of a file's parts. `file` names it in errors.
    pub fn of_gguf(file: &str, parts: &[&Table]) -> Result<Self, Problem> {
        let table = parts[0];
        let lacks = |key: &str| {
            Problem::new(
                format!("{file}: `{key}` is missing or out of range"),
                "name the GGUF of a whole language model",
            )
        };
        let family = table.get("general.architecture").as_str().filter(|name| name.len() < 100);
        let family = family.filter(|_| table.get("general.type").as_str().is_none_or(|kind| kind == "model"));
        let family = family.ok_or_else(|| lacks("general.architecture"))?;
        // Some sizes are listed for each layer.
        let size = |name: &str, limit: usize| {
            let value = table.get(&format!("{family}.{name}"));
            let size =
                value.as_u64().or_else(|| value.as_array()?.iter().filter_map(|size| size.as_u64()).max())?;
            Some(size as usize).filter(|size| (1..=limit).contains(size))
        };
        let required = |name, limit| size(name, limit).ok_or_else(|| lacks(&format!("{family}.{name}")));
        let ranks =
            parts.iter().flat_map(|part| &part.tensors).any(|tensor| tensor.name.starts_with("cls.output"));
        if ranks || size("pooling_type", usize::MAX) > Some(3) || family == "t5" {
            let message = format!("{file}: rerankers and encoder-decoder models cannot be served");
            return Err(Problem::new(message, "name a model that continues a text, or an embedding model"));
        }
        let tokens = table.get("tokenizer.ggml.tokens");
        let vocabulary =
            tokens.as_array().map(Vec::len).or(tokens["length"].as_u64().map(|length| length as usize));
        let (hidden, heads) =
            (required("embedding_length", MAX_WIDTH)?, size("attention.head_count", 1 << 12).unwrap_or(0));
        let positions = required("context_length", u32::MAX as usize)?.min(MAX_POSITIONS);
        let soft_prompt = table.keys.iter().find(|key| key.name == crate::SOFT_PROMPT_KEY).map_or(0, |key| {
            key.value.as_array().map_or(key.value["length"].as_u64().unwrap_or(0) as usize, Vec::len) / hidden
        });
        let is_recurrent = STATE_SIZES.iter().any(|key| size(key, usize::MAX).is_some())
            || OTHER_RECURRENT.contains(&family);
        let mut tensors = parts.iter().flat_map(|part| &part.tensors);
        let has_long_factors = tensors.any(|tensor| tensor.name == "rope_factors_long.weight");
        // An engine that ends at the original length has the short factors twice, and does not name that length.
        let short_rope_positions =
            if has_long_factors { size("rope.scaling.original_context_length", usize::MAX) } else { None };
        let window = size("attention.sliding_window", usize::MAX);
        let slides = window.is_some() && Self::applies_window(family);
        let embedding = Embedding::of_gguf(|key| table.get(key).clone());
        // Embeddings are computed with one set of factors.
        let positions = match short_rope_positions {
            Some(short) if embedding.is_some() => positions.min(short),
            _ => positions,
        };
        Ok(Self {
            family: family.into(),
            vocabulary: vocabulary
                .filter(|size| (1..=MAX_WIDTH).contains(size))
                .ok_or_else(|| lacks("tokenizer.ggml.tokens"))?,
            hidden,
            layers: required("block_count", 512)?,
            heads,
            kv_heads: size("attention.head_count_kv", 1 << 12).unwrap_or(heads),
            head_size: size("attention.key_length", 1 << 12).or(hidden.checked_div(heads)).unwrap_or(0),
            feed_forward: size("expert_feed_forward_length", MAX_WIDTH)
                .or(size("feed_forward_length", MAX_WIDTH))
                .unwrap_or(0),
            positions,
            parameters: parts
                .iter()
                .flat_map(|part| &part.tensors)
                .fold(0, |sum: u64, tensor| sum.saturating_add(tensor.weights())),
            expert_count: size("expert_count", 1 << 12),
            experts_used: size("expert_used_count", 1 << 12),
            ignored_window: window.filter(|window| !slides && *window < positions),
            soft_prompt,
            has_own_caches: is_recurrent || (soft_prompt > 0 && slides),
            short_rope_positions,
            embedding,
        })
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}, {} layers of width {}, {} heads ({} KV), vocabulary {}",
            self.family, self.layers, self.hidden, self.heads, self.kv_heads, self.vocabulary
        )?;
        if let Some((count, used)) = self.expert_count.zip(self.experts_used) {
            write!(f, ", {count} experts ({used} used)")?;
        }
        if self.soft_prompt > 0 {
            write!(f, ", a soft prompt of {} vectors", self.soft_prompt)?;
        }
        self.embedding.iter().try_for_each(|embedding| write!(f, ", {embedding}"))
    }
}
