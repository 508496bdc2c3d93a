//! What an engine holds.

use enginery_compiler::Precision;
use enginery_compiler::gguf::{self, Blueprint, TypeFallback};
use enginery_model::header::gguf::EXPERTS_SUFFIX;
use enginery_model::{Description, Summary};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::quantization::QuantizationReport;

/// Floats are compared with this tolerance, because their last digit may not survive JSON.
const RELATIVE_TOLERANCE: f64 = 1e-12;

/// The model and the types that an engine holds. Its manifest keeps this, as a plan without the checkpoint could not
/// derive it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EngineContents {
    pub summary: Summary,
    /// As much of the model's description as is known.
    pub architecture: Value,
    pub precision: TypeNames,
    pub bits_per_weight: f64,
    /// The tensors that could not have the wanted type.
    pub fallbacks: Vec<TypeFallback>,
    pub bytes: u64,
    /// For each layer of a GGUF, the size of its experts. The list ends at the last layer that has any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub expert_bytes: Vec<u64>,
    /// Whether most weights are a quantized checkpoint's own integers.
    pub keeps_integers: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantization: Option<QuantizationReport>,
}

/// The names of an engine's main types. They are ggml's, or those of an export's forms.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TypeNames {
    /// The type of most weights.
    pub weights: String,
    /// The type of the output head, and of an embedding that is tied to it.
    pub head: String,
}

impl EngineContents {
    /// Describes the GGUF of a blueprint. `types` are the tensors that have a type of their own.
    pub fn from_blueprint(
        model: &Description,
        precision: Precision,
        types: &gguf::TypeOverrides,
        blueprint: &Blueprint,
    ) -> Self {
        let mut weights_format = precision.weights;
        let mut head_format = precision.head;
        if !types.is_empty() {
            weights_format = blueprint.dominant_format().unwrap_or(weights_format);
            head_format = blueprint.wanted(model.head()).unwrap_or(head_format);
        }
        Self {
            summary: model.into(),
            architecture: json!(model),
            precision: TypeNames { weights: weights_format.to_string(), head: head_format.to_string() },
            bits_per_weight: round_to_hundredths(blueprint.bits_per_weight()),
            fallbacks: blueprint.fallbacks(),
            bytes: blueprint.bytes(),
            expert_bytes: expert_bytes_by_layer(blueprint.tensor_sizes()),
            keeps_integers: false,
            quantization: None,
        }
    }

    /// Whether the engine holds another model than this serialized description does.
    pub fn contradicts(&self, description: &Value) -> bool {
        contradicts(&self.architecture, description)
    }
}

/// Computes [`EngineContents::expert_bytes`] from the names and sizes of a GGUF's tensors.
pub fn expert_bytes_by_layer<'a>(tensors: impl Iterator<Item = (&'a str, u64)>) -> Vec<u64> {
    let mut layers = Vec::new();
    for (name, bytes) in tensors {
        let ["blk", layer, part, _] = name.split('.').collect::<Vec<_>>()[..] else { continue };
        // No model has more layers than a `u16` counts, whatever a file's names say.
        if let Ok(layer) = layer.parse::<u16>().map(usize::from)
            && part.ends_with(EXPERTS_SUFFIX)
        {
            layers.resize(layers.len().max(layer + 1), 0_u64);
            layers[layer] = layers[layer].saturating_add(bytes);
        }
    }
    layers
}

pub fn round_to_hundredths(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

/// A key that only one side has is no contradiction, since versions add keys.
fn contradicts(stored: &Value, planned: &Value) -> bool {
    match (stored, planned) {
        (Value::Object(stored), Value::Object(planned)) => stored
            .iter()
            .any(|(key, stored)| planned.get(key).is_some_and(|planned| contradicts(stored, planned))),
        (Value::Array(stored), Value::Array(planned)) => {
            stored.len() != planned.len()
                || stored.iter().zip(planned).any(|(stored, planned)| contradicts(stored, planned))
        }
        _ => match (stored.as_f64(), planned.as_f64()) {
            (Some(stored), Some(planned)) => (stored - planned).abs() > RELATIVE_TOLERANCE * stored.abs(),
            _ => stored != planned,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_value_that_both_versions_give_can_contradict() {
        let earlier = json!({ "epsilon": 1e-5, "window": { "layers": [true, true] }, "cap": null });
        assert!(!contradicts(&earlier, &json!({ "epsilon": 1.000_000_000_000_000_3e-5, "added": 1 })));
        assert!(contradicts(&earlier, &json!({ "epsilon": 1e-12 })));
        assert!(contradicts(&earlier, &json!({ "window": { "layers": [true, false] } })));
        assert!(contradicts(&earlier, &json!({ "cap": 30.0 })));
    }
}
