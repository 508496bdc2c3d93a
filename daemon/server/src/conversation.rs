//! A chat in the form that every dialect is parsed into, and what a chat template is given for it.

use enginery_base::http::Rejection;
use enginery_model::exact_json;
use enginery_model::text::{Chat, ChatFormat};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::fields::{Fields, invalid_field, remove_nulls};

pub const MAX_MESSAGES: usize = 4096;
/// A template gets these variables from the request's other fields, so `chat_template_kwargs` cannot set them.
const RESERVED_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// These are in OpenAI's format for chats, which templates expect.
    pub tools: Vec<Value>,
    pub reasoning: Reasoning,
    /// The client's own variables for the template.
    pub variables: Map<String, Value>,
    /// The start of the answer, which the model is to continue.
    pub prefill: String,
}

/// A message, with the keys that `transformers` gives a template.
#[derive(Clone, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    /// This counts as `system`.
    #[serde(rename(serialize = "system"))]
    Developer,
    User,
    Assistant,
    Tool,
}

/// What a request asks of a model that reasons. Any other model is not affected.
#[derive(Clone, Copy, Default)]
pub struct Reasoning {
    pub is_enabled: Option<bool>,
    pub effort: Option<Effort>,
    pub budget_tokens: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            name: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            reasoning_content: None,
        }
    }

    pub fn tool_result(call_id: String, content: String) -> Self {
        Self { tool_call_id: Some(call_id), ..Self::new(Role::Tool, content) }
    }

    pub fn add_call(&mut self, id: &str, name: &str, arguments: Value) {
        let function = json!({ "name": name, "arguments": arguments });
        self.tool_calls.push(json!({ "id": id, "type": "function", "function": function }));
    }
}

/// OpenAI sends a call's arguments as JSON in a text, and templates expect the object. Arguments that are not valid
/// JSON, as when a model left them unfinished, stay a text.
pub fn parse_arguments(text: &str) -> Value {
    exact_json::parse(text).unwrap_or_else(|_| text.into())
}

/// Describes a tool for [`Conversation::tools`].
pub fn function_tool(
    name: &str,
    description: Option<&str>,
    parameters: Value,
    strict: Option<bool>,
) -> Value {
    // A tool is not strict by default, and saying so would only lengthen the prompt.
    let strict = strict.filter(|is_strict| *is_strict);
    let mut function =
        json!({ "name": name, "description": description, "parameters": parameters, "strict": strict });
    remove_nulls(&mut function);
    json!({ "type": "function", "function": function })
}

impl Reasoning {
    /// For the dialects in which the effort also turns reasoning on or off.
    pub fn with_effort(effort: Option<Effort>) -> Self {
        Self { is_enabled: effort.map(|effort| effort != Effort::None), effort, budget_tokens: None }
    }

    /// Some templates have no switch, so reasoning that is turned off is also cut short.
    pub fn max_tokens(self) -> Option<usize> {
        if self.is_enabled == Some(false) { Some(0) } else { self.budget_tokens }
    }
}

impl Conversation {
    /// `format` is that of the model's template, if it has one.
    pub fn to_chat(&self, format: Option<&ChatFormat>) -> Chat {
        let Reasoning { is_enabled, effort, .. } = self.reasoning;
        let effort = json!(effort);
        let mut variables =
            format.map(|format| format.controls.variables(is_enabled, effort.as_str())).unwrap_or_default();
        variables.extend(self.variables.clone());
        Chat {
            messages: json!(self.messages),
            tools: if self.tools.is_empty() { Value::Null } else { self.tools.clone().into() },
            generation_prompt: true,
            variables,
        }
    }
}

/// Refuses a list of messages that is empty or too long. `key` is the request's field for it.
pub fn check_message_count(count: usize, key: &str) -> Result<(), Rejection> {
    if (1..=MAX_MESSAGES).contains(&count) {
        return Ok(());
    }
    Err(invalid_field(key, &format!("must hold 1 to {MAX_MESSAGES} messages")))
}

/// Takes `chat_template_kwargs`.
pub fn take_variables(fields: &mut Fields) -> Result<Map<String, Value>, Rejection> {
    let variables: Map<String, Value> = fields.take_optional("chat_template_kwargs")?.unwrap_or_default();
    match RESERVED_VARIABLES.iter().find(|key| variables.contains_key(**key)) {
        Some(key) => Err(invalid_field("chat_template_kwargs", &format!("cannot set `{key}`"))),
        None => Ok(variables),
    }
}
