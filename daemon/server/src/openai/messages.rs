//! OpenAI's messages and tools.

use enginery_base::http::Rejection;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::conversation::{
    Conversation, Message, Reasoning, Role, check_message_count, parse_arguments, take_variables,
};
use crate::fields::{Fields, invalid_field};

/// A message would lose what these keys hold.
const UNSUPPORTED_KEYS: [&str; 3] = ["function_call", "audio", "images"];

#[derive(Deserialize, JsonSchema)]
pub struct OpenAiMessage {
    role: Role,
    /// It may be null beside `tool_calls` or `reasoning_content`.
    content: Option<Content>,
    /// This is passed to the chat template.
    name: Option<String>,
    tool_calls: Option<Vec<Map<String, Value>>>,
    tool_call_id: Option<String>,
    #[serde(alias = "reasoning")]
    reasoning_content: Option<String>,
    /// This stands for the content of a message that has none.
    refusal: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text, or a list of parts whose `type` is `text`")]
enum Content {
    Text(String),
    Parts(#[serde(deserialize_with = "crate::fields::deserialize_by_name")] Vec<Part>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Part {
    Text { text: String },
}

pub(crate) fn take_conversation(fields: &mut Fields) -> Result<Conversation, Rejection> {
    let sent: Vec<Map<String, Value>> = fields.take_required("messages")?;
    check_message_count(sent.len(), "messages")?;
    let mut messages = Vec::new();
    for (index, message) in sent.into_iter().enumerate() {
        messages.push(parse_message(message, &format!("messages[{index}]"), fields)?);
    }
    let tools: Vec<Map<String, Value>> = fields.take_optional("tools")?.unwrap_or_default();
    Ok(Conversation {
        messages,
        tools: tools.into_iter().map(Value::from).collect(),
        reasoning: Reasoning::with_effort(fields.take_optional("reasoning_effort")?),
        variables: take_variables(fields)?,
        prefill: String::new(),
    })
}

fn parse_message(
    mut sent: Map<String, Value>,
    path: &str,
    fields: &mut Fields,
) -> Result<Message, Rejection> {
    // Clients send a reply back as they got it, with their library's empty fields and `parsed`, which is the library's
    // copy of the content.
    sent.retain(|key, value| {
        let is_empty = value.is_null() || (*value == json!([]) && key != "content");
        !is_empty && key != "parsed"
    });
    // Some servers send the reasoning under both names, and clients send both back.
    if sent.get("reasoning") == sent.get("reasoning_content") {
        sent.shift_remove("reasoning");
    }
    if let Some(key) = UNSUPPORTED_KEYS.iter().find(|key| sent.contains_key(**key)) {
        let rejection = invalid_field(&format!("{path}.{key}"), "is not supported");
        return Err(rejection.code("unsupported_parameter").hint("send text and `tool_calls` only"));
    }
    let OpenAiMessage { role, content, name, tool_calls, tool_call_id, reasoning_content, refusal } =
        fields.parse_value(sent.into(), path)?;
    let content = match content.or(refusal.map(Content::Text)) {
        Some(Content::Text(text)) => text,
        Some(Content::Parts(parts)) => {
            parts.into_iter().map(|Part::Text { text }| text).collect::<Vec<_>>().join("\n")
        }
        None if tool_calls.is_some() || reasoning_content.is_some() => String::new(),
        None => return Err(invalid_field(&format!("{path}.content"), "is missing")),
    };
    let tool_calls = parse_calls(tool_calls.unwrap_or_default());
    Ok(Message { role, content, name, tool_calls, tool_call_id, reasoning_content })
}

/// Gives calls the objects that their arguments spell.
pub fn parse_calls(mut calls: Vec<Map<String, Value>>) -> Vec<Value> {
    for arguments in calls.iter_mut().filter_map(|call| call.get_mut("function")?.get_mut("arguments")) {
        if let Some(text) = arguments.as_str() {
            *arguments = parse_arguments(text);
        }
    }
    calls.into_iter().map(Value::from).collect()
}
