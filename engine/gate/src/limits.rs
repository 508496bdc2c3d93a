//! What an engine must meet, and the defaults that suit a model and a precision.

use enginery_model::text::{ChatEncoder, TextProcessor};
use enginery_model::{ModelKind, Problem, Summary};
use enginery_runtime::KvCache;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::prompts::PromptCheck;

/// Only larger models get a default limit on perplexity. Smaller ones are toys, and need not know English.
const MIN_PARAMETERS_FOR_PERPLEXITY: u64 = 50_000_000;
/// Models with fewer parameters get looser limits, because they lose more to rounding. So do mixtures of experts, where
/// rounding can send a token to another expert.
const SMALL_MODEL_PARAMETERS: u64 = 500_000_000;
/// The limit on the 99th percentile of KL is this many times the limit on the mean. In a sound engine the ratio is
/// about ten.
const P99_TO_MEAN_RATIO: f64 = 12.0;
const DEFAULT_MAX_PERPLEXITY: f64 = 200.0;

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
    Scores,
    Order,
    Generation,
    Turns,
    Calls,
    Speed,
}

/// The limits that an engine must meet, and which checks apply to it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Limits {
    pub max_kl: f64,
    pub max_kl_p99: f64,
    pub min_top1: f64,
    /// The largest mean KL between the engine and the reference when that runs the engine's rounded weights.
    pub max_conversion_kl: f64,
    pub max_perplexity: Option<f64>,
    /// It is set only for an embedding model, to which the limits above do not apply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_cosine: Option<f64>,
    /// This and `min_order` are set only for a reranker, to which the limits above do not apply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_score_error: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_order: Option<f64>,
    pub min_tokens_per_second: Option<f64>,
    /// How many tokens to compare. The default is 2,048, or the whole text if that is shorter.
    pub tokens: Option<usize>,
    pub prompts: Vec<PromptCheck>,
    pub skip: Vec<Skip>,
    /// Whether a special token's spelling in one of the user's chats becomes that token, as with
    /// `serve.special_tokens: parse`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub parses_special_tokens: bool,
    /// The spec's `serve.system`, which the user's own chats get too. It is left out if there are none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
    /// The user's text, which replaces the built-in one. It is left out of plans and reports.
    #[serde(skip)]
    pub text: Option<String>,
}

impl Limits {
    /// Returns the default limits for weights of this many bits. docs/gate.md has the figures behind them.
    pub fn defaults(model: &Summary, bits: u32, kv_cache: KvCache) -> Self {
        let weights = Allowance::for_weights(model, bits);
        let cache = Allowance::for_kv_cache(kv_cache);
        let max_kl = weights.kl + cache.kl;
        let min_top1 = 1.0 - weights.top1_disagreement - cache.top1_disagreement;
        let is_reranker = model.kind() == ModelKind::Reranker;
        Self {
            max_kl,
            max_kl_p99: p99_limit(max_kl),
            min_top1: (min_top1 * 100.0).round() / 100.0,
            max_conversion_kl: default_max_conversion_kl(bits, kv_cache),
            max_perplexity: (model.parameters > MIN_PARAMETERS_FOR_PERPLEXITY)
                .then_some(DEFAULT_MAX_PERPLEXITY),
            min_cosine: (model.kind() == ModelKind::Embedder).then_some(default_min_cosine(bits)),
            max_score_error: is_reranker.then_some(default_max_score_error(bits)),
            min_order: is_reranker.then_some(default_min_order(bits)),
            min_tokens_per_second: None,
            tokens: None,
            prompts: Vec::new(),
            skip: Vec::new(),
            parses_special_tokens: false,
            system: None,
            text: None,
        }
    }

    /// Sets the limit on the mean KL. A looser one also loosens the limit on the 99th percentile.
    pub fn with_max_kl(self, max_kl: f64) -> Self {
        Self { max_kl, max_kl_p99: self.max_kl_p99.max(p99_limit(max_kl)), ..self }
    }

    /// Whether the check must run: this kind of model has it, and the spec does not skip it.
    pub fn applies(&self, check: Skip) -> bool {
        !self.skip.contains(&check) && self.model_has_check(check)
    }

    /// Whether a model of this kind has the check at all.
    pub fn model_has_check(&self, check: Skip) -> bool {
        match check {
            Skip::Conversion | Skip::Perplexity | Skip::Kl | Skip::Top1 | Skip::Turns | Skip::Calls => {
                self.generates_text()
            }
            Skip::Cosine => self.model_kind() == ModelKind::Embedder,
            Skip::Scores | Skip::Order => self.model_kind() == ModelKind::Reranker,
            Skip::Tokenizer
            | Skip::Settings
            | Skip::Activations
            | Skip::Context
            | Skip::Generation
            | Skip::Speed => true,
        }
    }

    /// The kind of model that these limits are for. Each kind has limits that the others lack.
    pub fn model_kind(&self) -> ModelKind {
        if self.max_score_error.is_some() {
            ModelKind::Reranker
        } else if self.min_cosine.is_some() {
            ModelKind::Embedder
        } else {
            ModelKind::Generator
        }
    }

    pub fn generates_text(&self) -> bool {
        self.model_kind() == ModelKind::Generator
    }

    /// Returns an encoder that tokenizes chats as the engine's server will.
    pub fn chat_encoder<'a>(
        &self,
        text: &'a TextProcessor,
    ) -> Result<ChatEncoder<&'a TextProcessor>, Problem> {
        let mut encoder = ChatEncoder::new(text)?.trusting_clients(self.parses_special_tokens);
        encoder.default_system = self.system.clone();
        Ok(encoder)
    }
}

/// How far one source of rounding may move the predictions by default.
struct Allowance {
    kl: f64,
    /// The share of positions at which the likeliest token may change.
    top1_disagreement: f64,
}

impl Allowance {
    fn for_weights(model: &Summary, bits: u32) -> Self {
        let is_sensitive = model.parameters < SMALL_MODEL_PARAMETERS || model.experts_used.is_some();
        let (kl, top1_disagreement) = match bits {
            32.. => (0.001, 0.02),
            16.. => (0.005, 0.05),
            8.. => (0.02, 0.10),
            6.. => (0.05, 0.14),
            5 if is_sensitive => (0.15, 0.25),
            5 => (0.10, 0.20),
            4 if is_sensitive => (0.45, 0.38),
            4 => (0.30, 0.30),
            _ if is_sensitive => (0.90, 0.50),
            _ => (0.60, 0.42),
        };
        Self { kl, top1_disagreement }
    }

    fn for_kv_cache(kv_cache: KvCache) -> Self {
        let (kl, top1_disagreement) = match kv_cache {
            KvCache::Float32 | KvCache::Float16 | KvCache::Bfloat16 => (0.0, 0.0),
            KvCache::Fp8 => (0.03, 0.05),
            KvCache::Int8 => (0.01, 0.03),
            KvCache::Int4 => (0.20, 0.15),
        };
        Self { kl, top1_disagreement }
    }
}

/// Returns the limit on the 99th percentile of KL that goes with a limit on the mean, rounded to six decimals.
fn p99_limit(max_kl: f64) -> f64 {
    (P99_TO_MEAN_RATIO * max_kl * 1e6).round() / 1e6
}

fn default_max_conversion_kl(bits: u32, kv_cache: KvCache) -> f64 {
    match bits {
        32.. if kv_cache == KvCache::Float32 => 0.0005,
        16.. => 0.002,
        // Kernels for quantized weights round the activations, which no simulation matches exactly.
        _ => 0.03,
    }
}

fn default_min_cosine(bits: u32) -> f64 {
    match bits {
        32.. => 0.9999,
        16.. => 0.9995,
        8.. => 0.998,
        6.. => 0.99,
        5 => 0.98,
        _ => 0.95,
    }
}

fn default_max_score_error(bits: u32) -> f64 {
    match bits {
        32.. => 0.005,
        16.. => 0.02,
        8.. => 0.05,
        6.. => 0.1,
        5 => 0.15,
        _ => 0.25,
    }
}

fn default_min_order(bits: u32) -> f64 {
    match bits {
        16.. => 0.999,
        8.. => 0.99,
        6.. => 0.97,
        5 => 0.95,
        _ => 0.9,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_narrow_kv_cache_adds_to_the_allowance_of_the_weights() {
        let limits = Limits::defaults(&Summary::default(), 8, KvCache::Int8);
        assert_eq!((limits.max_kl, limits.max_kl_p99, limits.min_top1), (0.03, 0.36, 0.87));
    }

    #[test]
    fn only_a_looser_mean_changes_the_limit_on_the_99th_percentile() {
        let limits = Limits::defaults(&Summary::default(), 8, KvCache::Float16);
        assert_eq!(limits.clone().with_max_kl(0.5).max_kl_p99, 6.0);
        assert_eq!(limits.with_max_kl(0.001).max_kl_p99, 0.24);
    }
}
