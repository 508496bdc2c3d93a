//! Reads the fields of chat messages in OpenAI's format.

use serde_json::Value;

use crate::text::Chat;

pub fn messages_of(chat: &Chat) -> &[Value] {
    chat.messages.as_array().map_or(&[], Vec::as_slice)
}

pub fn has_role(message: &Value, role: &str) -> bool {
    message["role"] == role
}

/// A message's text, which is empty if its content is no string.
pub fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

pub fn has_calls(message: &Value) -> bool {
    message["tool_calls"].is_array()
}
