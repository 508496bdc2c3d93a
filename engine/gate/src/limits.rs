//! What an engine must meet, and the defaults that suit a model and a precision.

use enginery_model::Summary;
use enginery_runtime::KvCache;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Smaller models are toys, and need not know English.
const MIN_PARAMETERS_FOR_PERPLEXITY: u64 = 50_000_000;
/// Smaller models lose more to rounding. So do mixtures, where it can send a token to another expert.
const SMALL_PARAMETERS: u64 = 500_000_000;
/// The 99th percentile of a sound engine's KL is about ten times its mean.
const TAIL_FACTOR: f64 = 12.0;

/// A check that a spec may leave out. `weights` and `finite` always run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Skip {
    Tokenizer,
    Settings,
    Conversion,
    Perplexity,
    Activations,
    Context,
    Kl,
    Top1,
    Cosine,
    Generation,
    Turns,
    Speed,
}

/// A question, and a text that the greedy reply must contain.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Prompt {
    /// A user's message, sent through the chat template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat: Option<String>,
    /// A plain text to continue, in place of `chat`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    /// What the reply must contain, letter case included.
    #[schemars(length(min = 1))]
    pub contains: String,
    /// The longest reply, in tokens. Default: 128.
    #[schemars(range(min = 1, max = 32_768))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_new_tokens: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Limits {
    pub max_kl: f64,
    pub max_kl_p99: f64,
    pub min_top1: f64,
    /// Between the engine and the reference with the engine's rounded weights.
    pub max_conversion_kl: f64,
    pub max_perplexity: Option<f64>,
    /// Set for an embedding model, to which the limits above do not apply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_cosine: Option<f64>,
    pub min_tokens_per_second: Option<f64>,
    /// How many tokens to compare. Without it: 2,048, or the whole text if that is shorter.
    pub tokens: Option<usize>,
    pub prompts: Vec<Prompt>,
    pub skip: Vec<Skip>,
    /// A special token that one of the user's chats spells is that token, as with `serve.special_tokens: parse`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub parses_special_tokens: bool,
    /// The user's text, in place of the built-in one. It is left out of plans and reports.
    #[serde(skip)]
    pub text: Option<String>,
}

impl Limits {
    /// The defaults for weights of this many bits. docs/gate.md has the figures behind them.
    pub fn defaults(model: &Summary, bits: u32, kv_cache: KvCache) -> Self {
        let parameters = model.parameters;
        let small = parameters < SMALL_PARAMETERS || model.experts_used.is_some();
        let (kl, disagreement) = match (bits, small) {
            (32.., _) => (0.001, 0.02),
            (16.., _) => (0.005, 0.05),
            (8.., _) => (0.02, 0.10),
            (6.., _) => (0.05, 0.14),
            (5.., true) => (0.15, 0.25),
            (5.., false) => (0.10, 0.20),
            (4.., true) => (0.45, 0.38),
            (4.., false) => (0.30, 0.30),
            (_, true) => (0.90, 0.50),
            (_, false) => (0.60, 0.42),
        };
        let (cache_kl, cache_disagreement) = match kv_cache {
            KvCache::Float32 | KvCache::Float16 | KvCache::Bfloat16 => (0.0, 0.0),
            KvCache::Fp8 => (0.03, 0.05),
            KvCache::Int8 => (0.01, 0.03),
            KvCache::Int4 => (0.20, 0.15),
        };
        Self {
            max_kl: kl + cache_kl,
            max_kl_p99: 0.0,
            min_top1: ((1.0f64 - disagreement - cache_disagreement) * 100.0).round() / 100.0,
            // Kernels for quantized weights round the activations, which no simulation matches exactly.
            max_conversion_kl: match bits {
                32.. if kv_cache == KvCache::Float32 => 0.0005,
                16.. => 0.002,
                _ => 0.03,
            },
            max_perplexity: (parameters > MIN_PARAMETERS_FOR_PERPLEXITY).then_some(200.0),
            min_cosine: model.embedding.as_ref().map(|_| match bits {
                32.. => 0.9999,
                16.. => 0.9995,
                8.. => 0.998,
                6.. => 0.99,
                5.. => 0.98,
                _ => 0.95,
            }),
            min_tokens_per_second: None,
            tokens: None,
            prompts: Vec::new(),
            skip: Vec::new(),
            parses_special_tokens: false,
            text: None,
        }
        .with_max_kl(kl + cache_kl)
    }

    /// A looser limit on the mean loosens that on the tail with it.
    pub fn with_max_kl(self, max_kl: f64) -> Self {
        let tail = (TAIL_FACTOR * max_kl * 1e6).round() / 1e6;
        Self { max_kl, max_kl_p99: self.max_kl_p99.max(tail), ..self }
    }

    pub fn applies(&self, check: Skip) -> bool {
        !self.skip.contains(&check) && self.concerns(check)
    }

    /// Whether a model of this kind has the check at all.
    pub fn concerns(&self, check: Skip) -> bool {
        match check {
            Skip::Conversion | Skip::Perplexity | Skip::Kl | Skip::Top1 | Skip::Turns => {
                self.min_cosine.is_none()
            }
            Skip::Cosine => self.min_cosine.is_some(),
            Skip::Tokenizer
            | Skip::Settings
            | Skip::Activations
            | Skip::Context
            | Skip::Generation
            | Skip::Speed => true,
        }
    }
}
