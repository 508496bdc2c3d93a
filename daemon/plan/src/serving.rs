//! Chooses the settings that an engine is served with.

use enginery_model::Summary;
use enginery_runtime::{Load, Serving};
use enginery_spec::Job;
use enginery_spec::quantization::parse_size;

use crate::cache_memory::{prediction_cache_bytes, saved_bytes, saved_state_bytes, saved_tokens_bytes};
use crate::memory::FLOAT_BYTES;

/// By default the prefix cache holds one whole sequence, but at least this many tokens, and at most
/// `MAX_DEFAULT_PREFIX_BYTES`.
const MIN_DEFAULT_PREFIX_TOKENS: usize = 1024;
const MAX_DEFAULT_PREFIX_BYTES: u64 = 1 << 30;
/// The default adds room for this many saved states: the two of a chat's last turn, and one after a shared start.
const DEFAULT_SAVED_STATES: u64 = 3;

/// Returns the settings for an embedding model or a vendor's server, to which only the replica count applies.
pub fn replicas_only(job: &Job) -> Serving {
    Serving { replicas: job.replicas(), ..Serving::default() }
}

pub fn embedded_serving(job: &Job, model: &Summary, load: Load) -> Serving {
    if model.embedding.is_some() {
        return replicas_only(job);
    }
    let serve = job.spec.serve.clone().unwrap_or_default();
    let use_cache = serve.use_cache.unwrap_or(true);
    // The prefix cache and prompt lookup both cut a sequence's cache back to an earlier token.
    let can_truncate_cache = use_cache && !model.has_own_caches;
    let prefix_cache_bytes = match serve.prefix_cache.as_deref() {
        Some(text) => parse_size(text).unwrap_or(0),
        // With `target.memory`, the default is no prefix cache, because all of that memory goes to the weights, the KV
        // cache and the buffers.
        None if !can_truncate_cache || job.spec.target.memory.is_some() => 0,
        None => default_prefix_cache_bytes(model, load),
    };
    Serving {
        use_cache,
        prefix_cache_bytes,
        attention_sinks: serve.attention_sinks,
        lookup: serve.lookup.unwrap_or(can_truncate_cache),
        mtp: job.drafts_with_prediction_layer(),
        replicas: job.replicas(),
    }
}

/// The main memory for the prefix cache and for other saved states.
pub fn saved_memory(job: &Job, model: &Summary, load: Load) -> u64 {
    saved_bytes(model, load, embedded_serving(job, model, load), job.draft.is_some())
}

/// What the job's `serve.draft` adds to the KV cache, on the device that holds that.
pub fn draft_cache_memory(job: &Job, model: &Summary, load: Load) -> u64 {
    if job.drafts_with_prediction_layer() { prediction_cache_bytes(model, load) } else { 0 }
}

fn default_prefix_cache_bytes(model: &Summary, load: Load) -> u64 {
    let cache = saved_tokens_bytes(model, load, load.sequence_length.max(MIN_DEFAULT_PREFIX_TOKENS));
    // This leaves room for four rows of logits beside the keys and values.
    let logits = 4 * FLOAT_BYTES * model.vocabulary as u64;
    let states = saved_state_bytes(model, load).saturating_mul(DEFAULT_SAVED_STATES);
    (cache + logits).min(MAX_DEFAULT_PREFIX_BYTES).saturating_add(states)
}
