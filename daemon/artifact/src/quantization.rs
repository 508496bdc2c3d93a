//! What a report says about how the weights were quantized.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use enginery_compiler::Format;
use enginery_compiler::calibrate::{Method, QuantizationLosses};
use enginery_compiler::gguf::QuantizableTensor;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How the weights were quantized.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct QuantizationReport {
    pub method: Method,
    /// The length of the calibration text.
    pub tokens: usize,
    pub warnings: Vec<String>,
    /// Every matrix, if `weights: auto` or the spec's rules chose among types.
    pub tensors: Vec<TensorReport>,
    /// With `weights: auto`, the layers in the order of their loss, the largest first.
    pub layers: Vec<LayerLoss>,
}

/// The type that one matrix was given.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TensorReport {
    pub name: String,
    #[serde(rename = "type")]
    pub format: Format,
    pub bytes: u64,
    /// With `weights: auto`, an estimate of the KL divergence that its rounding adds.
    pub kl: Option<f64>,
}

/// The estimated KL divergence that the rounding of one layer adds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LayerLoss {
    /// The start of its tensors' names, such as `blk.3`.
    pub name: String,
    pub kl: f64,
}

/// How much of an engine has one type.
pub struct TypeUsage {
    pub format: Format,
    pub tensors: usize,
    pub bytes: u64,
}

impl QuantizationReport {
    /// Fills in each matrix's type and, given the sensitivity analysis in `losses`, the loss of each matrix and layer.
    pub fn with_tensors(self, matrices: &[QuantizableTensor], losses: Option<&QuantizationLosses>) -> Self {
        let describe = |matrix: &QuantizableTensor| TensorReport {
            name: matrix.name.clone(),
            format: matrix.format,
            bytes: matrix.bytes(matrix.format),
            kl: losses.map(|losses| round_kl(matrix.loss(losses, matrix.format))),
        };
        let tensors: Vec<_> = matrices.iter().map(describe).collect();
        let layers = sum_by_layer(&tensors);
        Self { tensors, layers, ..self }
    }

    /// Sums the tensors up by type. The type with the most bytes comes first.
    pub fn usage_by_type(&self) -> Vec<TypeUsage> {
        let mut by_type = BTreeMap::new();
        for tensor in &self.tensors {
            let format = tensor.format;
            let usage = by_type.entry(format).or_insert(TypeUsage { format, tensors: 0, bytes: 0 });
            usage.tensors += 1;
            usage.bytes += tensor.bytes;
        }
        let mut usages: Vec<_> = by_type.into_values().collect();
        usages.sort_by_key(|usage| Reverse(usage.bytes));
        usages
    }
}

fn sum_by_layer(tensors: &[TensorReport]) -> Vec<LayerLoss> {
    let mut sums = BTreeMap::<&str, f64>::new();
    for tensor in tensors {
        if let Some(kl) = tensor.kl {
            *sums.entry(layer_name(&tensor.name)).or_default() += kl;
        }
    }
    let mut layers: Vec<_> =
        sums.into_iter().map(|(name, kl)| LayerLoss { name: name.into(), kl: round_kl(kl) }).collect();
    layers.sort_by(|a, b| b.kl.total_cmp(&a.kl));
    layers
}

/// Gives `blk.3` for `blk.3.attn_q.weight`, and `output` for `output.weight`.
fn layer_name(tensor_name: &str) -> &str {
    let dots_in_layer_name = if tensor_name.starts_with("blk.") { 1 } else { 0 };
    match tensor_name.match_indices('.').nth(dots_in_layer_name) {
        Some((end, _)) => &tensor_name[..end],
        None => tensor_name,
    }
}

/// Keeps eight decimals, so that a report is not filled with digits that mean nothing.
fn round_kl(kl: f64) -> f64 {
    (kl * 1e8).round() / 1e8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn losses_are_summed_by_layer_with_the_largest_first() {
        let tensor = |name: &str, kl| TensorReport { name: name.into(), format: Format::Q4K, bytes: 1, kl };
        let tensors = [
            tensor("blk.1.attn_q.weight", Some(0.25)),
            tensor("blk.1.ffn_up.weight", Some(0.5)),
            tensor("blk.10.attn_q.weight", Some(0.125)),
            tensor("output.weight", Some(1.0)),
            tensor("token_embd.weight", None),
        ];
        let layers = sum_by_layer(&tensors);
        let layers: Vec<_> = layers.iter().map(|layer| (layer.name.as_str(), layer.kl)).collect();
        assert_eq!(layers, [("output", 1.0), ("blk.1", 0.75), ("blk.10", 0.125)]);
    }
}
