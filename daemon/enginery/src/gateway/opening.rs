//! What requests have in common if one could use the other's prefix, as far as that shows without a tokenizer.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

/// About one piece of the prefix cache.
const BYTES: usize = 512;

/// Equal for all turns of a conversation, and for prompts with the same long start.
pub fn digest(body: &[u8]) -> u64 {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let messages = body["messages"].as_array().map_or(&[][..], Vec::as_slice);
    let first = messages.iter().position(|message| message["role"] == "user").map_or(0, |index| index + 1);
    let parts =
        ["model", "system", "tools", "prompt"].map(|key| &body[key]).into_iter().chain(&messages[..first]);
    let (text, mut hasher) = (parts.map(Value::to_string).collect::<String>(), DefaultHasher::new());
    text.as_bytes()[..text.len().min(BYTES)].hash(&mut hasher);
    // Requests with different salts share nothing, so the choice of a replica must not tie them together.
    body["cache_salt"].as_str().hash(&mut hasher);
    hasher.finish()
}
