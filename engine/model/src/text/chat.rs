//! The input of a chat template.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A chat message that holds only text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Message {
    pub role: String,
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.into(), content: content.into(), name: None }
    }
}

/// The date that a template's `strftime_now` gives.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum TemplateDate {
    Today,
    /// The date is always 15 January 2025, so that the prompts of the accuracy gate are the same on every day.
    Fixed,
}

/// What a template is given, in the shapes that `transformers` takes.
#[derive(Default, Serialize, Deserialize)]
pub struct Chat {
    pub messages: Value,
    /// Null, or a list of JSON Schema functions.
    pub tools: Value,
    /// Whether the prompt ends with the start of the assistant's next message.
    pub generation_prompt: bool,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: serde_json::Map<String, Value>,
}

impl Chat {
    /// The same tools and variables, for other messages.
    pub fn with_messages(&self, messages: impl Into<serde_json::Value>) -> Self {
        Self {
            messages: messages.into(),
            tools: self.tools.clone(),
            generation_prompt: self.generation_prompt,
            variables: self.variables.clone(),
        }
    }
}
