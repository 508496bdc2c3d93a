//! Chooses the load that an engine is served with: its batch size, its sequence length and its KV cache.

use enginery_model::Summary;
use enginery_runtime::Load;
use enginery_spec::Job;

const DEFAULT_BATCH_SIZE: usize = 4;
const DEFAULT_SEQUENCE_LENGTH: usize = 4096;
/// A sequence needs one token of prompt and one of reply.
const MIN_SEQUENCE_LENGTH: usize = 2;

/// `weights` names the ggml type of most weights, on which the default KV cache depends. It is empty if unknown.
pub fn choose_load(job: &Job, model: &Summary, weights: &str, warnings: &mut Vec<String>) -> Load {
    Load {
        batch_size: job.spec.target.batch_size.unwrap_or(DEFAULT_BATCH_SIZE),
        sequence_length: choose_sequence_length(job, model, warnings),
        kv_cache: job.kv_cache(weights),
        flash_attention: job.flash_attention(),
    }
}

pub fn choose_sequence_length(job: &Job, model: &Summary, warnings: &mut Vec<String>) -> usize {
    let length = match job.spec.target.sequence_length {
        Some(length) => length,
        None => default_sequence_length(model, warnings),
    };
    let Some(window) = model.ignored_window else { return length };
    let cap = positions_after_soft_prompt(model, window);
    if length <= cap {
        return length;
    }
    warnings.push(format!(
        "`target.sequence_length` is capped at {cap}: the runtime does not apply the model's sliding window of {window} tokens"
    ));
    cap
}

fn default_sequence_length(model: &Summary, warnings: &mut Vec<String>) -> usize {
    let embedding_limit = model.embedding.as_ref().and_then(|embedding| embedding.max_tokens);
    let preferred = embedding_limit.unwrap_or(DEFAULT_SEQUENCE_LENGTH);
    let available = positions_after_soft_prompt(model, model.positions);
    let length = available.min(preferred.clamp(MIN_SEQUENCE_LENGTH, DEFAULT_SEQUENCE_LENGTH));
    if model.embedding.is_some() && length < preferred.min(model.positions) {
        warnings.push(format!(
            "the model reads {preferred} tokens, but only {length} are served without `target.sequence_length`"
        ));
    }
    length
}

fn positions_after_soft_prompt(model: &Summary, positions: usize) -> usize {
    positions.saturating_sub(model.soft_prompt).max(MIN_SEQUENCE_LENGTH)
}
