//! OpenAI's chat and plain completions, whole or streamed.

mod handlers;
pub mod messages;
pub mod request;
mod unsupported;
pub mod wire;
mod writer;

pub(crate) use self::handlers::{chat, complete};

/// These fields only advise OpenAI's own service, on its caches, its tiers and its records.
pub(crate) const ADVISORY_FIELDS: &[&str] = &[
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    // This one is Ollama's.
    "keep_alive",
];
