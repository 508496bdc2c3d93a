//! The items of a request's `input`, and the messages that they become.

use enginery_base::http::Rejection;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::tools::{CUSTOM_INPUT, flat_name};
use crate::conversation::{Message, Role, parse_arguments};
use crate::fields::{Fields, invalid_field};
use crate::packed_reasoning;

/// The traces that hosted tools leave in a history made with OpenAI's models. Their results are in the messages.
const HOSTED_CALLS: [&str; 4] =
    ["web_search_call", "file_search_call", "code_interpreter_call", "mcp_list_tools"];

/// Unknown fields are ignored, because clients send items back with their ids and states.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item {
    Message {
        role: Role,
        content: Content,
    },
    Reasoning {
        summary: Option<Content>,
        content: Option<Content>,
        encrypted_content: Option<String>,
    },
    FunctionCall {
        call_id: String,
        namespace: Option<String>,
        name: String,
        arguments: String,
    },
    CustomToolCall {
        call_id: String,
        namespace: Option<String>,
        name: String,
        input: String,
    },
    #[serde(alias = "custom_tool_call_output")]
    FunctionCallOutput {
        call_id: String,
        output: Content,
    },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text, or a list of parts that are text")]
enum Content {
    Text(String),
    Parts(#[serde(deserialize_with = "crate::fields::deserialize_by_name")] Vec<Part>),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part {
    #[serde(alias = "input_text", alias = "output_text", alias = "reasoning_text", alias = "summary_text")]
    Text {
        text: String,
    },
    Refusal {
        refusal: String,
    },
}

impl Content {
    fn into_text(self) -> String {
        let parts = match self {
            Self::Text(text) => return text,
            Self::Parts(parts) => parts,
        };
        let texts = parts.into_iter().map(|(Part::Text { text } | Part::Refusal { refusal: text })| text);
        texts.collect::<Vec<_>>().join("\n")
    }
}

/// Appends the items to the messages. A turn of the assistant has several items, which become one message.
pub fn add_items(
    items: Vec<Map<String, Value>>,
    messages: &mut Vec<Message>,
    fields: &mut Fields,
) -> Result<(), Rejection> {
    for (index, mut item) in items.into_iter().enumerate() {
        let kind = item.entry("type").or_insert("message".into());
        if let Some(hosted) = HOSTED_CALLS.iter().find(|hosted| *kind == **hosted) {
            fields.ignored.add(&format!("input[].type={hosted}"));
            continue;
        }
        let path = format!("input[{index}]");
        match fields.parse_value(item.into(), &path)? {
            Item::Message { role: Role::Tool, .. } => {
                return Err(invalid_field(&path, "has the role `tool`").hint("send a `function_call_output`"));
            }
            Item::Message { role: Role::Assistant, content } => {
                let has_room = |last: &Message| last.content.is_empty() && last.tool_calls.is_empty();
                assistant_message(messages, has_room).content = content.into_text();
            }
            Item::Message { role, content } => messages.push(Message::new(role, content.into_text())),
            Item::Reasoning { summary, content, encrypted_content } => {
                let packed = encrypted_content.and_then(|packed| packed_reasoning::unpack(&packed));
                let forms = [content.map(Content::into_text), packed, summary.map(Content::into_text)];
                if let Some(text) = forms.into_iter().flatten().find(|text| !text.is_empty()) {
                    add_reasoning(messages, text);
                }
            }
            Item::FunctionCall { call_id, namespace, name, arguments } => {
                let name = flat_name(namespace.as_deref(), &name);
                assistant_message(messages, |_| true).add_call(&call_id, &name, parse_arguments(&arguments));
            }
            Item::CustomToolCall { call_id, namespace, name, input } => {
                let name = flat_name(namespace.as_deref(), &name);
                assistant_message(messages, |_| true).add_call(
                    &call_id,
                    &name,
                    json!({ CUSTOM_INPUT: input }),
                );
            }
            Item::FunctionCallOutput { call_id, output } => {
                messages.push(Message::tool_result(call_id, output.into_text()));
            }
        }
    }
    Ok(())
}

fn add_reasoning(messages: &mut Vec<Message>, text: String) {
    // A new message would part the calls before it from their results.
    let has_room = |last: &Message| last.content.is_empty() || !last.tool_calls.is_empty();
    match &mut assistant_message(messages, has_room).reasoning_content {
        Some(earlier) => *earlier += &format!("\n{text}"),
        none => *none = Some(text),
    }
}

/// The last message, if it is the assistant's and has room for an item, or else a new one.
fn assistant_message(messages: &mut Vec<Message>, has_room: impl Fn(&Message) -> bool) -> &mut Message {
    if !messages.last().is_some_and(|last| last.role == Role::Assistant && has_room(last)) {
        messages.push(Message::new(Role::Assistant, ""));
    }
    messages.last_mut().expect("there is one by now")
}
