//! Reads an adapter of prompt tuning: learned vectors that come before every prompt.

use super::keys;
use super::settings::read_adapter_config;
use crate::files::ADAPTER_CONFIG;
use crate::tensor::StoredTensor;
use crate::{Problem, Result, WeightsMetadata};

/// The GGUF key that holds a soft prompt's vectors, as the runtime takes them.
pub const SOFT_PROMPT_KEY: &str = "enginery.soft_prompt";
/// The name of the only tensor in the adapter.
pub const SOFT_PROMPT_TENSOR: &str = "prompt_embeddings";

/// Returns the vectors, one in each row. `hidden` is the width that the model needs.
pub fn read_soft_prompt(adapter: &WeightsMetadata, hidden: usize) -> Result<StoredTensor> {
    let config = read_adapter_config(&adapter.files, "PROMPT_TUNING", "model.prompt_tuning")?;
    if let Some(key) = keys::first_unknown(&config, keys::PROMPT_TUNING) {
        let message = format!("{ADAPTER_CONFIG}: a soft prompt with `{key:.100}` cannot be served");
        let hint = "if the key is only a note, remove it from a local copy of the adapter";
        return Err(Problem::new(message, hint).into());
    }
    let tensors: Vec<_> = adapter.tensors().collect();
    let vectors = match tensors[..] {
        [(name, stored)] if name == SOFT_PROMPT_TENSOR && holds_vectors(stored, hidden) => stored,
        _ => return Err(wrong_tensors(adapter, hidden).into()),
    };
    let count = vectors.shape[0];
    if config.get("num_virtual_tokens").is_some_and(|configured| *configured != count) {
        let cause = format!("`num_virtual_tokens` is not {count}, the number of vectors");
        return Err(Problem::malformed(ADAPTER_CONFIG, cause).into());
    }
    Ok(vectors.clone())
}

fn holds_vectors(stored: &StoredTensor, hidden: usize) -> bool {
    stored.is_float() && matches!(stored.shape[..], [count, width] if count > 0 && width == hidden)
}

fn wrong_tensors(adapter: &WeightsMetadata, hidden: usize) -> Problem {
    let examples: Vec<String> =
        adapter.tensors().take(3).map(|(name, stored)| format!("`{name:.100}` {:?}", stored.shape)).collect();
    let message = format!(
        "`model.prompt_tuning` must hold `{SOFT_PROMPT_TENSOR}` of width {hidden}, but it holds {}",
        examples.join(", ")
    );
    Problem::new(message, "check that it was trained on this model")
}
