//! The keys under `validate`, which set the limits of the gate.
//!
//! The doc comments of the keys are the help text that editors show.

use enginery_gate::{Metric, PromptCheck, Skip};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::source::CheckpointSource;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Validate {
    /// The highest mean KL(reference || engine), in nats.
    #[schemars(range(min = 0, max = 1000))]
    pub max_kl: Option<f64>,
    /// The highest 99th percentile of that KL.
    #[schemars(range(min = 0, max = 1000))]
    pub max_kl_p99: Option<f64>,
    /// The lowest share of positions at which engine and reference have the same likeliest token.
    #[schemars(range(min = 0, max = 1))]
    pub min_top1: Option<f64>,
    /// The highest perplexity on plain English. Default: 200, or none for models of up to 50M parameters.
    #[schemars(range(min = 1))]
    pub max_perplexity: Option<f64>,
    /// For an embedding model, the lowest cosine similarity of a text's vector with the reference's.
    #[schemars(range(min = 0, max = 1))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_cosine: Option<f64>,
    /// For a reranker, the highest root mean square error of its scores, relative to the spread of the reference's.
    #[schemars(range(min = 0, max = 1000))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_score_error: Option<f64>,
    /// For a reranker, the lowest share of comparisons of two scores in which it agrees with the reference.
    #[schemars(range(min = 0, max = 1))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_order: Option<f64>,
    /// The unquantized original to compare with, for a ready GGUF or a checkpoint that is already quantized, such as `{hub: owner/name}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference: Option<CheckpointSource>,
    /// The lowest decoding speed for one client.
    #[schemars(range(min = 0))]
    pub min_tokens_per_second: Option<f64>,
    /// A UTF-8 text to compare on, in place of the built-in one; absolute, or relative to the spec.
    pub file: Option<String>,
    /// How many tokens to compare, in windows of 512. Default: 2048 (4096 for a reranker), or the whole text if it is shorter.
    #[schemars(range(min = 16, max = 65_536))]
    pub tokens: Option<usize>,
    /// Questions, each with a text that the greedy reply must contain.
    #[serde(default)]
    #[schemars(length(max = 256))]
    pub prompts: Vec<PromptCheck>,
    /// Checks to leave out. The report names them as skipped.
    #[serde(default)]
    pub skip: Vec<Skip>,
    /// Your own cases, scored on the new engine and on the current release.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval: Option<EvalKeys>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EvalKeys {
    /// JSON Lines: each case has `expected`, and `chat`, `messages` or `prompt`; relative to the spec.
    pub file: String,
    /// `contains` and `exact` judge the greedy reply; `loss` is that of `expected`. Default: contains.
    pub metric: Option<Metric>,
    /// How far the share of right replies may fall, or the loss may rise, from the release's. Default: 0.01.
    #[schemars(range(min = 0, max = 1000))]
    pub max_regression: Option<f64>,
    /// The longest reply, in tokens. Default: 128.
    #[schemars(range(min = 1, max = 32_768))]
    pub max_new_tokens: Option<u32>,
}
