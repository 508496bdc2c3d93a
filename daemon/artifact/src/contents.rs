//! What an engine holds.

use enginery_compiler::gguf::{self, Blueprint, Fallback};
use enginery_compiler::{Format, Precision};
use enginery_model::{Description, Summary};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::account::Account;

/// An engine's manifest keeps it, as a plan elsewhere could not derive it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Contents {
    pub summary: Summary,
    /// As much of the model's description as is known.
    pub architecture: Value,
    pub precision: Types,
    pub bits_per_weight: f64,
    pub fallbacks: Vec<Fallback>,
    pub bytes: u64,
    /// Most weights are a quantized checkpoint's own integers.
    pub keeps_integers: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantization: Option<Account>,
}

/// Names of ggml types, or of an export's forms.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Types {
    /// Of most weights.
    pub weights: String,
    /// Of the output head, and of an embedding that is tied to it.
    pub head: String,
}

impl Contents {
    /// `types` are those of the blueprint that win over the precision.
    pub fn compiled(
        model: &Description,
        (precision, types): (Precision, &gguf::Types),
        blueprint: &Blueprint,
    ) -> Self {
        let name =
            |own: Option<Format>, usual| own.filter(|_| !types.is_empty()).unwrap_or(usual).to_string();
        Self {
            summary: model.into(),
            architecture: json!(model),
            precision: Types {
                weights: name(blueprint.most_wanted(), precision.weights),
                head: name(blueprint.wanted(model.head()), precision.head),
            },
            bits_per_weight: hundredths(blueprint.bits_per_weight()),
            fallbacks: blueprint.fallbacks(),
            bytes: blueprint.bytes(),
            keeps_integers: false,
            quantization: None,
        }
    }
}

pub fn hundredths(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}
