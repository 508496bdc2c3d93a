//! OpenAI's messages and tools, in the shapes in which `transformers` gives them to a template.

use enginery_base::http::Rejection;
use enginery_model::exact_json;
use enginery_model::text::Chat;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::client_request::MAX_MESSAGES;
use crate::fields::{Fields, invalid_field, parse_value, remove_nulls, unsupported_field};

const KEYS: [&str; 7] =
    ["role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning"];
/// A template gets these variables from the request's other fields, so `chat_template_kwargs` cannot set them.
const RESERVED: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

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
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text, or a list of parts whose `type` is `text`")]
enum Content {
    Text(String),
    Parts(#[serde(deserialize_with = "crate::fields::deserialize_by_name")] Vec<Part>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
enum Part {
    Text { text: String },
}

pub(crate) fn take_chat(fields: &mut Fields) -> Result<Chat, Rejection> {
    let messages: Vec<Map<String, Value>> = fields.take_required("messages")?;
    if !(1..=MAX_MESSAGES).contains(&messages.len()) {
        return Err(invalid_field("messages", &format!("must hold 1 to {MAX_MESSAGES} messages")));
    }
    let messages = messages
        .into_iter()
        .enumerate()
        .map(|(index, message)| parse_message(message, &format!("messages[{index}]")));
    let tools = fields.take_optional::<Vec<Map<String, Value>>>("tools")?.filter(|tools| !tools.is_empty());
    let variables: Map<String, Value> = fields.take_optional("chat_template_kwargs")?.unwrap_or_default();
    if let Some(key) = RESERVED.iter().find(|key| variables.contains_key(**key)) {
        return Err(invalid_field("chat_template_kwargs", &format!("cannot set `{key}`")));
    }
    Ok(Chat {
        messages: messages.collect::<Result<_, _>>()?,
        tools: json!(tools),
        generation_prompt: true,
        variables,
    })
}

fn parse_message(mut fields: Map<String, Value>, path: &str) -> Result<Value, Rejection> {
    // Clients send a reply back as they got it, with their library's empty fields and `parsed`, which is the library's
    // copy of the content.
    fields.retain(|key, value| {
        let is_empty = value.is_null() || (*value == json!([]) && key != "content");
        !is_empty && key != "parsed"
    });
    // Some servers send the reasoning under both names, and clients send both back.
    if fields.get("reasoning") == fields.get("reasoning_content") {
        fields.shift_remove("reasoning");
    }
    if let Some(key) = fields.keys().find(|key| !KEYS.contains(&key.as_str())) {
        return Err(unsupported_field(key, &format!("{path}."), &KEYS));
    }
    let OpenAiMessage { role, content, name, tool_calls, tool_call_id, reasoning_content } =
        parse_value(fields.into(), path)?;
    let role = match role {
        Role::System | Role::Developer => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    let content = match content {
        Some(Content::Text(text)) => text,
        Some(Content::Parts(parts)) => {
            parts.into_iter().map(|Part::Text { text }| text).collect::<Vec<_>>().join("\n")
        }
        None if tool_calls.is_some() || reasoning_content.is_some() => String::new(),
        None => return Err(invalid_field(&format!("{path}.content"), "is missing")),
    };
    let calls = tool_calls.map(parse_calls);
    let mut message = json!({
        "role": role, "content": content, "name": name, "tool_calls": calls, "tool_call_id": tool_call_id,
        "reasoning_content": reasoning_content,
    });
    remove_nulls(&mut message);
    Ok(message)
}

/// OpenAI sends a call's arguments as JSON in a text, and templates expect the object. Arguments that are not valid
/// JSON, as when a model left them unfinished, stay a text.
pub fn parse_calls(mut calls: Vec<Map<String, Value>>) -> Value {
    for arguments in calls.iter_mut().filter_map(|call| call.get_mut("function")?.get_mut("arguments")) {
        if let Some(parsed) = arguments.as_str().and_then(|text| exact_json::parse(text).ok()) {
            *arguments = parsed;
        }
    }
    calls.into()
}
