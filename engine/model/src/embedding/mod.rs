//! The models for search, which pool the hidden states of a text into one vector. An embedding model gives that vector.
//! A reranker reads a query and a document as one text, and turns the vector into a score.

mod head;
mod loading;
mod modules;
mod reranker;

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::head::{PooledHead, PooledPart};
pub(crate) use self::loading::normalizes;
pub(crate) use self::modules::Modules;
pub use self::reranker::{PairFormat, Reranker};

/// The architectures of other tools' embedding models that llama.cpp runs as decoders, unless a key says otherwise. A
/// model of any other is given each text in one step, which is right for both kinds of attention but takes more memory.
const CAUSAL_ARCHITECTURES: [&str; 2] = ["qwen2", "qwen3"];

/// How a model prepares a text, and makes one vector from the hidden states of its tokens.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Embedding {
    pub pooling: Pooling,
    /// Whether the vector is scaled to length 1.
    pub normalize: bool,
    /// This comes before every text. A reranker puts it before the query, or gives it to its chat template.
    pub prompt: String,
    pub lower_case: bool,
    /// The number of tokens at which `sentence-transformers` cuts a text.
    pub max_tokens: Option<usize>,
    /// Whether a token attends only to those before it, as in a model that generates text.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_causal: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub head: Option<PooledHead>,
    /// This is set if the head gives a score.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reranker: Option<Reranker>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pooling {
    #[default]
    Mean,
    Cls,
    Max,
    MeanSqrtLenTokens,
    #[serde(alias = "lasttoken")]
    Last,
}

/// What a model gives for its input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ModelKind {
    Generator,
    Embedder,
    Reranker,
}

impl ModelKind {
    pub fn of(embedding: Option<&Embedding>) -> Self {
        match embedding {
            None => Self::Generator,
            Some(Embedding { reranker: None, .. }) => Self::Embedder,
            Some(Embedding { reranker: Some(_), .. }) => Self::Reranker,
        }
    }
}

impl Embedding {
    /// The GGUF key that holds these settings as JSON. llama.cpp's own keys can express only some of them.
    pub const KEY: &str = "enginery.embedding";

    /// Reads the settings from a GGUF's header, whose keys `get` looks up. Returns `None` if it is no embedding model.
    pub fn from_gguf(get: impl Fn(&str) -> Value) -> Option<Self> {
        let stored = get(Self::KEY);
        let stored = stored.as_str().and_then(|json| json.parse().ok()).unwrap_or(stored);
        if let Ok(embedding) = Self::deserialize(stored) {
            return Some(embedding);
        }
        // Another tool's file has only llama.cpp's keys, and llama.cpp's server normalizes its vectors.
        let architecture = get("general.architecture");
        let architecture = architecture.as_str().unwrap_or_default();
        let is_bidirectional = get(&format!("{architecture}.attention.causal")) == false;
        let pooling = match get(&format!("{architecture}.pooling_type")).as_u64() {
            Some(1) => Pooling::Mean,
            Some(2) => Pooling::Cls,
            Some(3) => Pooling::Last,
            _ if is_bidirectional => Pooling::Mean,
            _ => return None,
        };
        let is_causal = CAUSAL_ARCHITECTURES.contains(&architecture) && !is_bidirectional;
        Some(Self { pooling, normalize: true, is_causal, ..Self::default() })
    }

    /// Turns a text into the tokenizer's input.
    pub fn prepare(&self, text: &str) -> String {
        self.with_case(&format!("{}{text}", self.prompt))
    }

    /// The text in the letter case that the tokenizer is given.
    pub(crate) fn with_case(&self, text: &str) -> String {
        // As in `tokenizers`, each character is taken alone, so a final sigma is no special case.
        if self.lower_case { text.chars().flat_map(char::to_lowercase).collect() } else { text.into() }
    }

    /// The token that ends the first segment, if the tokens after it are of the second type.
    pub fn segment_separator(&self) -> Option<u32> {
        let format = self.reranker.as_ref()?.pair_format.as_ref()?;
        if format.has_segments { format.separator.first().copied() } else { None }
    }

    /// Whether this is a reranker whose input is written by its chat template.
    pub fn uses_chat_template(&self) -> bool {
        self.reranker.as_ref().is_some_and(|reranker| reranker.pair_format.is_none())
    }
}

impl fmt::Display for Embedding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.reranker.is_some() {
            return write!(f, "{}", ModelKind::Reranker);
        }
        let prefix = if self.normalize { "normalized " } else { "" };
        write!(
            f,
            "{prefix}embeddings by {} pooling",
            serde_json::json!(self.pooling).as_str().unwrap_or_default()
        )
    }
}

impl fmt::Display for ModelKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Generator => "a model that generates text",
            Self::Embedder => "an embedding model",
            Self::Reranker => "a reranker",
        })
    }
}
