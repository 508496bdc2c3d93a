//! The keys under `quantization`. The doc comments are the help text that editors show.

pub mod samples;

use bytesize::ByteSize;
use enginery_compiler::calibrate::Method;
use enginery_compiler::export::FloatType;
use enginery_compiler::quantize::{Granularity, PlainQuant};
use enginery_compiler::{Format, NumberType};
use enginery_runtime::KvCache;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The sizes that a spec can give, in bytes: up to 1 PiB.
const VALID_SIZES: std::ops::RangeInclusive<u64> = 1..=1 << 50;

/// The keys that affect the stored weights, other than `weights` and `method`.
pub const DETAIL_KEYS: [&str; 9] = [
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

/// The kind of checkpoint, which decides the defaults of `quantization`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CheckpointKind {
    Floats,
    Quantized,
    Embedding,
}

// Users' databases hold digests of this type's JSON, so a new key must be left out of the JSON while it is unset.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Quantization {
    /// The type of the weights: a precision such as `int4`, a ggml type such as `q4_0`, or `auto`. Default: as stored, but int8 for floats on the embedded runtime.
    pub weights: Option<WeightsSetting>,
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
    /// Also quantizes the activations, such as `{type: int8}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub activations: Option<ActivationKeys>,
    /// How much of the activations' outliers `smoothquant` moves into the weights. Default: 0.5.
    #[schemars(range(min = 0, max = 1))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alpha: Option<f32>,
    /// Whether `gptq` compensates for the errors of earlier layers, which is more accurate and takes twice as long. Default: true, but false with plain groups.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub correct_drift: Option<bool>,
    /// The type of the output head. Default: that of the weights, but at least six bits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lm_head: Option<WeightsSetting>,
    /// The type of the embedding. Default: that of the weights, or of the head if it is tied to that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub embedding: Option<WeightsSetting>,
    /// Other types for some tensors, such as `[{match: "*.down_proj", weights: int6}]`. The first that matches counts.
    #[schemars(length(max = 256))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<TensorRule>,
    /// For `weights: auto`, the largest size of the weights' file, such as `900MiB`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_size: Option<String>,
    /// The text to calibrate on, such as `{file: ./sample.txt}`. Default: a built-in mixture.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calibration: Option<CalibrationKeys>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum WeightsSetting {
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
pub struct ActivationKeys {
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
pub struct TensorRule {
    /// A module's name in the checkpoint or in the GGUF. `*` stands for any text.
    #[serde(rename = "match")]
    #[schemars(length(min = 1, max = 200))]
    pub pattern: String,
    /// A precision such as `int6`, or a ggml type.
    pub weights: WeightsSetting,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CalibrationKeys {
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

impl WeightsSetting {
    /// Returns the float type, or `None` for a quantized type.
    pub fn float(self) -> Option<FloatType> {
        [FloatType::Float32, FloatType::Bfloat16, FloatType::Float16]
            .into_iter()
            .find(|float| float.format() == self.format())
    }

    /// Returns the ggml type. `auto` mixes types, and gets the one that the file is labelled with. ggml has no `fp8`,
    /// which gets the nearest type.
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
        self.weights == Some(WeightsSetting::Auto)
    }

    /// Returns those of [`DETAIL_KEYS`] that the spec sets.
    pub fn detail_keys(&self) -> Vec<&'static str> {
        let values = serde_json::json!(self);
        DETAIL_KEYS.into_iter().filter(|key| values.get(key).is_some()).collect()
    }

    /// Returns the method that the spec names, or else the default.
    ///
    /// A low precision alone calls for calibration only in a text generator with float weights. A quantized checkpoint
    /// keeps its integers, and an embedding model loses little.
    pub fn method(&self, checkpoint: CheckpointKind) -> Method {
        if let Some(method) = self.method {
            return method;
        }
        let is_low_precision =
            matches!(self.weights, Some(WeightsSetting::Int3 | WeightsSetting::Int4 | WeightsSetting::Int5));
        let needs_calibration = (checkpoint == CheckpointKind::Floats && is_low_precision)
            || self.is_auto()
            || self.calibration.is_some()
            || self.correct_drift.is_some();
        if needs_calibration { Method::Gptq } else { Method::Rtn }
    }

    pub fn quantizes_activations(&self) -> bool {
        self.activations.is_some() || self.method == Some(Method::Smoothquant)
    }

    /// Returns the integer scheme of the layers' matrices, or `None` if they use one of ggml's block types.
    pub fn plain_scheme(&self) -> Option<PlainQuant> {
        let per_channel = self.activations.and_then(|activations| activations.per_channel);
        let span = match self.group_size {
            // The group size -1 means one scale for each channel.
            Some(size) => usize::try_from(size).map_or(Granularity::Channel, Granularity::Group),
            None if !self.quantizes_activations() => return None,
            None if per_channel == Some(false) => Granularity::Tensor,
            None => Granularity::Channel,
        };
        let numbers =
            if self.weights == Some(WeightsSetting::Int4) { NumberType::Int4 } else { NumberType::Int8 };
        Some(PlainQuant { numbers, granularity: span, symmetric: self.symmetric.unwrap_or(true) })
    }

    /// Returns the types that the spec gives to single tensors, each with its dotted key.
    pub(crate) fn tensor_types(&self) -> Vec<(String, WeightsSetting)> {
        let mut types = Vec::new();
        if let Some(weights) = self.lm_head {
            types.push(("quantization.lm_head".into(), weights));
        }
        if let Some(weights) = self.embedding {
            types.push(("quantization.embedding".into(), weights));
        }
        for (index, rule) in self.rules.iter().enumerate() {
            types.push((format!("quantization.rules.{index}.weights"), rule.weights));
        }
        types
    }
}

/// Parses a size such as `900MiB` or `8GB` into bytes.
pub fn parse_size(text: &str) -> Option<u64> {
    let ByteSize(bytes) = text.trim().parse().ok()?;
    if VALID_SIZES.contains(&bytes) { Some(bytes) } else { None }
}
