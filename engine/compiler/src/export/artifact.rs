//! The description of an exported engine's weight files.

use std::collections::HashMap;

use enginery_model::{Description, Role};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::scheme::Scheme;
use crate::Format;
use crate::quantize::{Granularity, QuantTarget};
use crate::shard::{ShardAlignment, Split};

/// Everything that shapes the weights' files, besides the checkpoint and the calibration.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ExportLayout {
    pub writer: Writer,
    pub scheme: Scheme,
    /// How the files are split over ranks. There is a single rank if the runtime splits the model as it loads it.
    pub split: Split,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Writer {
    HuggingFace(Packing),
    TensorRt { weight_only_plugin: bool },
    Megatron { grouped_gemm: bool, transformer_engine: bool },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Packing {
    CompressedTensors,
    Awq,
    Gptq,
}

impl ExportLayout {
    /// Whether the files hold floats that the runtime rounds as it loads them. That is so for per-channel weights under
    /// TensorRT-LLM's weight-only plugin, whose packed form depends on the GPU.
    pub fn is_rounded_at_load(&self) -> bool {
        self.writer == (Writer::TensorRt { weight_only_plugin: true })
            && self.scheme.activations.is_none()
            && self.scheme.weights.is_some_and(|plain| plain.granularity == Granularity::Channel)
    }

    /// The roles that a calibration must quantize, with their targets.
    pub fn forms(&self, model: &Description) -> HashMap<Role, QuantTarget> {
        if self.scheme.as_stored || self.is_rounded_at_load() {
            return HashMap::new();
        }
        let mut forms = HashMap::new();
        for role in model.roles() {
            if let Some(plain) = self.scheme.quantization_for(role) {
                forms.insert(role, QuantTarget { format: Format::F32, plain: Some(plain) });
            }
        }
        forms
    }

    /// The multiples that each rank's part of a quantized matrix must have.
    pub fn shard_alignment(&self) -> ShardAlignment {
        let Some(plain) = self.scheme.weights else { return ShardAlignment::ANY };
        let multiple = match (self.writer, self.scheme.activations) {
            (Writer::TensorRt { .. }, None) => 64,
            (Writer::TensorRt { .. }, Some(_)) => 16,
            // The codes must fill whole 32-bit words.
            (_, None) => 8,
            (_, Some(_)) => 1,
        };
        ShardAlignment { rows: multiple, columns: plain.group_size(multiple).max(multiple) }
    }
}

/// Says why a format that knows only these `families` cannot hold the model.
pub fn unsupported_family(model: &Description, families: &[&str]) -> Option<String> {
    if families.contains(&model.family) {
        return None;
    }
    Some(format!("it takes {}, but this is a {} model", families.join(", "), model.family))
}
