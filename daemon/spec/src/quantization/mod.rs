//! The keys under `quantization`. The doc comments are the help text that editors show.

pub(crate) mod foreign;
mod rules;
pub mod samples;

use enginery_compiler::calibrate::Method;
use enginery_compiler::export::Float;
use enginery_compiler::quantize::{Plain, Span};
use enginery_compiler::{Format, Numbers};
use enginery_runtime::KvCache;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::rules::{faults, size};

/// The keys that shape the weights, beside `weights` and `method`.
pub const DETAILS: [&str; 9] = [
    "group_size",
    "symmetric",
    "activations",
    "alpha",
    "correct_drift",
    "lm_head",
    "embedding",
    "rules",
    "calibration",
];

/// What the defaults of `quantization` depend on.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CheckpointKind {
    Floats,
    Quantized,
    Embedding,
}

// A key that is left out must not appear in the JSON, whose digest is in users' databases.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Quantization {
    /// The type of the weights: a precision such as `int4`, a ggml type such as `q4_0`, or `auto`. Default: as stored, but int8 for floats on the embedded runtime.
    pub weights: Option<Weights>,
    /// How weights are rounded. All but `rtn` calibrate. Default: gptq for int3, int4, int5 and auto, else rtn.
    pub method: Option<Method>,
    /// The type of the KV cache. Default: float16, or float32 with float32 weights.
    pub kv_cache: Option<KvCache>,
    /// Plain groups in place of ggml's blocks: 32, 64, 128 or 256 weights to a scale, or -1 for a scale for each channel.
    #[schemars(range(min = -1, max = 256))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group_size: Option<i32>,
    /// Whether those groups do without a zero point. Default: true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub symmetric: Option<bool>,
    /// Rounds the inputs of the layers' matrices too, such as `{type: int8}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub activations: Option<Activations>,
    /// How much of the activations' outliers `smoothquant` moves into the weights. Default: 0.5.
    #[schemars(range(min = 0, max = 1))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alpha: Option<f32>,
    /// Whether `gptq` makes up for the errors of the layers before: closer, in twice the time. Default: true, but false with plain groups.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub correct_drift: Option<bool>,
    /// The type of the output head. Default: that of the weights, but at least six bits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lm_head: Option<Weights>,
    /// The type of the embedding. Default: that of the weights, or of the head if it is tied to that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub embedding: Option<Weights>,
    /// Other types for some tensors, such as `[{match: "*.down_proj", weights: int6}]`. The first that matches counts.
    #[schemars(length(max = 256))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<Rule>,
    /// For `weights: auto`, the largest size of the weights' file, such as `900MiB`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_size: Option<String>,
    /// The text to calibrate on, such as `{file: ./sample.txt}`. Default: a built-in mixture.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calibration: Option<Calibration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Weights {
    Float32,
    Bfloat16,
    Float16,
    Fp8,
    Int8,
    Int6,
    Int5,
    Int4,
    Int3,
    Auto,
    #[serde(untagged)]
    Ggml(Format),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Activations {
    /// Default: that of the weights.
    #[serde(rename = "type")]
    pub kind: Option<ActivationType>,
    /// Whether each token gets its own scale as it comes, rather than one from calibration. Default: true.
    pub per_token: Option<bool>,
    /// Whether the weights have a scale for each channel, rather than one for each tensor. Default: true.
    pub per_channel: Option<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ActivationType {
    Int8,
    Fp8,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// A module's name in the checkpoint or in the GGUF. `*` stands for any text.
    #[serde(rename = "match")]
    #[schemars(length(min = 1, max = 200))]
    pub pattern: String,
    /// A precision such as `int6`, or a ggml type.
    pub weights: Weights,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Calibration {
    /// Plain text, or JSON Lines (`.jsonl`) of `text` or `messages`; relative to the spec, or within `hub`.
    pub file: Option<String>,
    /// A dataset on the Hugging Face Hub, as `owner/name`.
    pub hub: Option<String>,
    /// A branch, tag or commit of `hub`. It is resolved once, then pinned until `enginery rebuild`. Default: main.
    pub revision: Option<String>,
    /// How many tokens to take, evenly from all of the text. Of a shorter text, all are taken. Default: 8192.
    #[schemars(range(min = 16, max = 524_288))]
    pub tokens: Option<usize>,
}

impl Weights {
    pub fn float(self) -> Option<Float> {
        [Float::Float32, Float::Bfloat16, Float::Float16]
            .into_iter()
            .find(|float| float.format() == self.format())
    }

    /// For `auto`, what the file's label says; for `fp8`, the nearest.
    pub fn format(self) -> Format {
        match self {
            Self::Float32 => Format::F32,
            Self::Bfloat16 => Format::Bf16,
            Self::Float16 => Format::F16,
            Self::Int8 | Self::Fp8 => Format::Q8_0,
            Self::Int6 => Format::Q6K,
            Self::Int5 => Format::Q5K,
            Self::Int4 | Self::Auto => Format::Q4K,
            Self::Int3 => Format::Q3K,
            Self::Ggml(format) => format,
        }
    }
}

impl Quantization {
    pub fn is_auto(&self) -> bool {
        self.weights == Some(Weights::Auto)
    }

    /// Those of [`DETAILS`] that are given.
    pub fn details(&self) -> Vec<&'static str> {
        let given = serde_json::json!(self);
        DETAILS.into_iter().filter(|key| given.get(key).is_some()).collect()
    }

    /// Unless the model `is_usual`, a precision alone does not call for calibration: a quantized checkpoint keeps its
    /// integers, and an embedding model loses little.
    pub fn method(&self, is_usual: bool) -> Method {
        let is_coarse = matches!(self.weights, Some(Weights::Int3 | Weights::Int4 | Weights::Int5));
        let calibrates = (is_usual && is_coarse)
            || self.is_auto()
            || self.calibration.is_some()
            || self.correct_drift.is_some();
        self.method.unwrap_or(if calibrates { Method::Gptq } else { Method::Rtn })
    }

    pub fn rounds_activations(&self) -> bool {
        self.activations.is_some() || self.method == Some(Method::Smoothquant)
    }

    /// The form of the layers' matrices, unless that is ggml's own.
    pub fn plain(&self) -> Option<Plain> {
        let span = match self.group_size {
            Some(size) => usize::try_from(size).map_or(Span::Channel, Span::Group),
            None if !self.rounds_activations() => return None,
            None if self.activations.is_some_and(|activations| activations.per_channel == Some(false)) => {
                Span::Tensor
            }
            None => Span::Channel,
        };
        let numbers = if self.weights == Some(Weights::Int4) { Numbers::Int4 } else { Numbers::Int8 };
        Some(Plain { numbers, span, symmetric: self.symmetric.unwrap_or(true) })
    }
}
