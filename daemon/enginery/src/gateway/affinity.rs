//! Tells which requests probably share a prefix, so that they go to the replica that has it cached. The gateway has no
//! tokenizer, so it goes by the start of the request's text.

use std::hash::{DefaultHasher, Hash, Hasher};

use enginery_server::anthropic::is_billing_header;
use serde_json::{Value, json};

/// This is about as much text as one block of the prefix cache.
const HASHED_BYTES: usize = 512;

/// Returns a hash that is equal for all turns of a conversation, and for prompts with the same long start.
pub fn prefix_hash(body: &[u8]) -> u64 {
    let mut body: Value = serde_json::from_slice(body).unwrap_or_default();
    if let Some(Value::Array(blocks)) = body.get_mut("system") {
        blocks.retain(|block| !block["text"].as_str().is_some_and(is_billing_header));
    }
    // A text is the first turn of a chain of responses, whose later turns have it as an item.
    if let Some(input @ Value::String(_)) = body.get_mut("input") {
        *input = json!([{ "role": "user", "content": input }]);
    }
    let mut text = String::new();
    for key in ["model", "system", "instructions", "tools", "prompt"] {
        text.push_str(&body[key].to_string());
    }
    for message in messages_up_to_first_user(&body) {
        text.push_str(&message.to_string());
    }

    let mut hasher = DefaultHasher::new();
    text.as_bytes()[..text.len().min(HASHED_BYTES)].hash(&mut hasher);
    // Requests with different salts share nothing, so the choice of a replica must not tie them together.
    body["cache_salt"].as_str().hash(&mut hasher);
    hasher.finish()
}

/// These messages stay the same while a conversation grows.
fn messages_up_to_first_user(body: &Value) -> &[Value] {
    let Some(messages) = body["messages"].as_array().or(body["input"].as_array()) else {
        return &[];
    };
    match messages.iter().position(|message| message["role"] == "user") {
        Some(index) => &messages[..=index],
        None => &[],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash_of_chat(texts: &[&str], salt: &str) -> u64 {
        let messages: Vec<_> = texts.iter().map(|text| json!({ "role": "user", "content": text })).collect();
        prefix_hash(
            json!({ "model": "chat", "messages": messages, "cache_salt": salt }).to_string().as_bytes(),
        )
    }

    #[test]
    fn later_turns_keep_the_hash_and_another_start_or_salt_changes_it() {
        let first_turn = hash_of_chat(&["Hello"], "a");
        assert_eq!(hash_of_chat(&["Hello", "Go on"], "a"), first_turn);
        assert_ne!(hash_of_chat(&["Goodbye"], "a"), first_turn);
        assert_ne!(hash_of_chat(&["Hello"], "b"), first_turn);
    }

    #[test]
    fn claude_code_s_billing_header_and_a_chain_of_responses_keep_the_hash() {
        let hash = |body: Value| prefix_hash(body.to_string().as_bytes());
        let billed =
            |mark| json!({ "system": [{ "text": format!("x-anthropic-billing-header: cch={mark}") }] });
        assert_eq!(hash(billed(1)), hash(billed(2)));
        let chain = json!({ "input": [{ "role": "user", "content": "Hello" }, { "role": "assistant" }] });
        assert_eq!(hash(chain), hash(json!({ "input": "Hello" })));
        assert_ne!(hash(json!({ "input": "Goodbye" })), hash(json!({ "input": "Hello" })));
    }
}
