//! Finds the layers that a checkpoint has for drafting tokens. The model's own output does not depend on them.

use crate::config::MAX_COUNT;
use crate::tensor::TensorTable;

/// DeepSeek and GLM number such a layer like the model's own, but only it has this module.
const INPUT_MODULE: &str = ".eh_proj.";

/// How the names of those layers' tensors start.
pub fn prediction_prefixes(table: &TensorTable) -> Vec<String> {
    let mut prefixes = vec!["mtp.".to_owned()];
    let layers = table.keys().filter_map(|name| name.strip_prefix("model.layers.")?.split_once(INPUT_MODULE));
    prefixes.extend(layers.take(MAX_COUNT).map(|(layer, _)| format!("model.layers.{layer}.")));
    prefixes
}
