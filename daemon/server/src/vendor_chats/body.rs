//! Reads a chat request as plain JSON. Unlike our own parsers, this keeps the fields that only the vendor's server knows.

use serde_json::{Map, Value};

pub type RequestBody = Map<String, Value>;

pub fn messages_of(request: &RequestBody) -> &[Value] {
    match request.get("messages") {
        Some(Value::Array(messages)) => messages,
        _ => &[],
    }
}

/// The texts of a message's content, or `None` unless that is a text or a list of text parts.
pub fn texts_of(content: &Value) -> Option<Vec<&str>> {
    match content {
        Value::String(text) => Some(vec![text]),
        Value::Array(parts) => parts.iter().map(text_of_part).collect(),
        _ => None,
    }
}

/// A part is an object with a `text`, or the bare text.
fn text_of_part(part: &Value) -> Option<&str> {
    part.get("text").unwrap_or(part).as_str()
}
