//! Tools and their calls in a chat that is to be tokenized. They reach the template as `transformers` takes them.

use enginery_model::text::Chat;
use serde_json::{Map, Value};

use super::request::typed;
use crate::http::Rejection;

/// What a plain chat has no place for.
pub struct Tools {
    tools: Value,
    /// For each message, the fields that replace or join its plain ones.
    messages: Vec<Map<String, Value>>,
}

impl Tools {
    /// Leaves a plain chat in the request's fields.
    pub fn take(fields: &mut Map<String, Value>) -> Result<Self, Rejection> {
        let tools: Vec<Map<String, Value>> =
            fields.shift_remove("tools").map_or(Ok(Vec::new()), |tools| typed(tools, "tools"))?;
        let all = fields.get_mut("messages").and_then(Value::as_array_mut).into_iter().flatten();
        let messages = all.filter_map(Value::as_object_mut).enumerate().map(|(index, message)| {
            let mut own = Map::new();
            if message.get("role").is_some_and(|role| role == "tool") {
                own.extend(message.insert("role".into(), "user".into()).map(|role| ("role".into(), role)));
                own.extend(message.shift_remove_entry("tool_call_id"));
            }
            if let Some(calls) = message
                .shift_remove("tool_calls")
                .filter(|calls| calls.as_array().is_none_or(|all| !all.is_empty()) && !calls.is_null())
            {
                own.insert(
                    "tool_calls".into(),
                    parse_calls(calls, &format!("messages[{index}].tool_calls"))?,
                );
                if message.get("content").is_none_or(Value::is_null) {
                    message.insert("content".into(), "".into());
                }
            }
            Ok(own)
        });
        let messages = messages.collect::<Result<_, Rejection>>()?;
        Ok(Self { tools: if tools.is_empty() { Value::Null } else { tools.into() }, messages })
    }

    pub fn restore(self, mut chat: Chat) -> Chat {
        let plain = chat.messages.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut);
        plain.zip(self.messages).for_each(|(message, own)| message.extend(own));
        Chat { tools: self.tools, ..chat }
    }
}

/// OpenAI sends a call's arguments as JSON in a text, and templates expect the object.
fn parse_calls(calls: Value, path: &str) -> Result<Value, Rejection> {
    let mut calls: Vec<Map<String, Value>> = typed(calls, path)?;
    for arguments in calls.iter_mut().filter_map(|call| call.get_mut("function")?.get_mut("arguments")) {
        if let Some(text) = arguments.as_str() {
            let invalid =
                |cause| Rejection::invalid(format!("`{path}`: `arguments` is not JSON: {cause}")).param(path);
            *arguments = text.parse().map_err(invalid)?;
        }
    }
    Ok(calls.into())
}
