//! What a report tells of how the weights were rounded.

use std::collections::BTreeMap;

use enginery_compiler::Format;
use enginery_compiler::calibrate::{Losses, Method};
use enginery_compiler::gguf::Stack;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Account {
    pub method: Method,
    /// Of the calibration text.
    pub tokens: usize,
    pub warnings: Vec<String>,
    /// Every matrix, if `weights: auto` or the spec's rules chose among types.
    pub tensors: Vec<Tensor>,
    /// For `weights: auto`: the layers, from the one that loses most.
    pub layers: Vec<Layer>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tensor {
    pub name: String,
    #[serde(rename = "type")]
    pub format: Format,
    pub bytes: u64,
    /// For `weights: auto`: an estimate of the KL that it adds.
    pub kl: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Layer {
    /// As in the names of its tensors, such as `blk.3`.
    pub name: String,
    pub kl: f64,
}

impl Account {
    pub fn with_tensors(self, stacks: &[Stack], losses: Option<&Losses>) -> Self {
        let rounded = |kl: f64| (kl * 1e8).round() / 1e8;
        let tensors = stacks.iter().map(|stack| Tensor {
            name: stack.name.clone(),
            format: stack.format,
            bytes: stack.bytes(stack.format),
            kl: losses.map(|losses| rounded(stack.loss(losses, stack.format))),
        });
        let (tensors, mut layers) = (tensors.collect::<Vec<_>>(), BTreeMap::<&str, f64>::new());
        for (name, kl) in tensors.iter().filter_map(|tensor| Some((&tensor.name, tensor.kl?))) {
            let end = name
                .match_indices('.')
                .nth(usize::from(name.starts_with("blk.")))
                .map_or(name.len(), |(at, _)| at);
            *layers.entry(&name[..end]).or_default() += kl;
        }
        let mut layers: Vec<_> =
            layers.into_iter().map(|(name, kl)| Layer { name: name.into(), kl: rounded(kl) }).collect();
        layers.sort_by(|a, b| b.kl.total_cmp(&a.kl));
        Self { tensors, layers, ..self }
    }

    /// Each type with its number of tensors and their bytes, from the one that has most bytes.
    pub fn types(&self) -> Vec<(Format, usize, u64)> {
        let mut types = BTreeMap::<Format, (usize, u64)>::new();
        for tensor in &self.tensors {
            let (count, bytes) = types.entry(tensor.format).or_default();
            (*count, *bytes) = (*count + 1, *bytes + tensor.bytes);
        }
        let mut types: Vec<_> =
            types.into_iter().map(|(format, (count, bytes))| (format, count, bytes)).collect();
        types.sort_by_key(|(.., bytes)| std::cmp::Reverse(*bytes));
        types
    }
}
