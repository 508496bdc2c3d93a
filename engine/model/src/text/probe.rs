//! Renders small chats of rare words, to see how a chat template writes each thing.

use serde_json::{Map, Value, json};

use super::prompt::has_role;
use super::reply::type_of;
use super::{Chat, Template, TemplateDate};
use crate::exact_json;

pub const INSTRUCTION: &str = "bullfinch";
pub const QUESTION: &str = "zebrafinch";
pub const THOUGHT: &str = "nuthatch";
pub const ANSWER: &str = "kingfisher";
pub const RESULT: &str = "treecreeper";
pub const VALUE: &str = "wagtail";
pub const NUMBER: u32 = 470_113;
pub const NAMES: [&str; 2] = ["look_up", "write_down"];
/// These are in alphabetical order, as some templates sort them.
pub const KEYS: [&str; 2] = ["avocet", "wryneck"];
/// Mistral's templates insist on ids of nine characters.
pub const IDS: [&str; 2] = ["callAAAAA", "callBBBBB"];
/// The keys under which templates read an assistant's reasoning. The first is the one that a chat has it under.
pub const REASONING_KEYS: [&str; 4] = ["reasoning_content", "reasoning", "thinking", "tool_plan"];

/// The form in which a template takes calls, where it differs from that of `transformers`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct CallEncoding {
    /// The arguments are JSON in a string.
    arguments_as_text: bool,
    /// A message that has only calls has null as its content.
    null_content: bool,
    /// An id is like `functions.NAME:0`. Kimi's templates write no name beside it.
    names_in_ids: bool,
}

impl CallEncoding {
    /// The forms, with the usual one first.
    pub fn all() -> Vec<Self> {
        let usual = Self::default();
        vec![
            usual,
            Self { arguments_as_text: true, ..usual },
            Self { null_content: true, ..usual },
            Self { arguments_as_text: true, null_content: true, ..usual },
            Self { names_in_ids: true, ..usual },
        ]
    }

    pub fn apply(self, messages: &mut [Value]) {
        let mut new_ids: Vec<(Value, String)> = Vec::new();
        for message in messages {
            if has_role(message, "tool")
                && let Some((_, id)) = new_ids.iter().rfind(|(old, _)| *old == message["tool_call_id"])
            {
                message["tool_call_id"] = id.as_str().into();
            }
            let Some(calls) = message.get_mut("tool_calls").and_then(Value::as_array_mut) else { continue };
            for call in calls.iter_mut().filter(|call| call["function"].is_object()) {
                if self.arguments_as_text && !call["function"]["arguments"].is_string() {
                    call["function"]["arguments"] =
                        exact_json::to_string(&call["function"]["arguments"]).into();
                }
                if self.names_in_ids {
                    let name = call["function"]["name"].as_str().unwrap_or_default();
                    let id = format!("functions.{name}:{}", new_ids.len());
                    new_ids.push((std::mem::replace(&mut call["id"], id.as_str().into()), id));
                }
            }
            if self.null_content && message["content"] == "" {
                message["content"] = Value::Null;
            }
        }
    }
}

pub struct Prober<'a> {
    pub template: &'a Template,
    variables: Map<String, Value>,
    /// Whether the template refuses an assistant's message that has no key for reasoning.
    pub needs_reasoning: bool,
}

impl<'a> Prober<'a> {
    /// `variables` should turn reasoning on.
    pub fn new(template: &'a Template, variables: Map<String, Value>) -> Self {
        let plain = Self { template, variables, needs_reasoning: false };
        let renders = |prober: &Self| prober.turn(&prober.reply(ANSWER, ""), &Value::Null).is_some();
        if renders(&plain) {
            return plain;
        }
        let with_reasoning = Self { needs_reasoning: true, ..plain };
        Self { needs_reasoning: renders(&with_reasoning), ..with_reasoning }
    }

    pub fn chat(&self, messages: Value, tools: &Value, generation_prompt: bool) -> Chat {
        Chat { messages, tools: tools.clone(), generation_prompt, variables: self.variables.clone() }
    }

    /// What the template writes after the user's message to ask for a reply.
    pub fn generation_prompt(&self) -> Option<String> {
        after_question(self.template.render_probe(self.chat(json!([question()]), &Value::Null, true))?)
    }

    /// What the template writes after the user's message if the chat ends with this reply.
    pub fn turn(&self, reply: &Value, tools: &Value) -> Option<String> {
        after_question(self.template.render_probe(self.chat(json!([question(), reply]), tools, false))?)
    }

    /// An assistant's message, with its reasoning wherever a template may look for it.
    pub fn reply(&self, answer: &str, thought: &str) -> Value {
        let mut reply = json!({ "role": "assistant", "content": answer });
        if !thought.is_empty() || self.needs_reasoning {
            for key in REASONING_KEYS {
                reply[key] = thought.into();
            }
        }
        reply
    }

    pub fn arguments(values: &[Value; 2]) -> Value {
        KEYS.into_iter().zip(values.clone()).collect()
    }

    pub fn calls(values: &[Value; 2], count: usize) -> Vec<Value> {
        let call = |(name, id)| {
            let function = json!({ "name": name, "arguments": Self::arguments(values) });
            json!({ "id": id, "type": "function", "function": function })
        };
        NAMES.into_iter().zip(IDS).take(count).map(call).collect()
    }

    /// The schema of arguments with these values.
    pub fn parameters(values: &[Value; 2]) -> Value {
        let schemas = values.each_ref().map(|value| {
            let mut schema = json!({ "type": type_of(value), "description": "A value" });
            if value.is_object() {
                // One template cannot describe an object without this.
                schema["additionalProperties"] = json!({});
            }
            schema
        });
        json!({ "type": "object", "properties": Self::arguments(&schemas), "required": KEYS })
    }

    pub fn tools(values: &[Value; 2]) -> Value {
        let tool = |name| {
            let function =
                json!({ "name": name, "description": "A tool", "parameters": Self::parameters(values) });
            json!({ "type": "function", "function": function })
        };
        NAMES.map(tool).into()
    }
}

impl Template {
    /// Renders a chat that has no system message, and gives it one if the template insists.
    pub(super) fn render_probe(&self, mut chat: Chat) -> Option<String> {
        if let Ok(text) = self.render_chat(&chat, TemplateDate::Fixed) {
            return Some(text);
        }
        chat.messages.as_array_mut()?.insert(0, json!({ "role": "system", "content": INSTRUCTION }));
        self.render_chat(&chat, TemplateDate::Fixed).ok()
    }
}

pub fn question() -> Value {
    json!({ "role": "user", "content": QUESTION })
}

/// A turn of a few words is never this long, and comparing longer ones would take time.
fn after_question(text: String) -> Option<String> {
    const MAX_TURN_BYTES: usize = 8192;
    let (_, turn) = text.rsplit_once(QUESTION)?;
    (turn.len() <= MAX_TURN_BYTES).then(|| turn.into())
}
