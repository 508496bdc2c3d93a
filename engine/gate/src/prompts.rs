//! The user's own prompts, and what the replies to them must hold.

use enginery_model::Problem;
use enginery_model::text::reply::{Call, Tool};
use enginery_model::text::{Message, RenderedPrompt, TemplateDate, TextProcessor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::limits::Limits;

const DEFAULT_MAX_NEW_TOKENS: u32 = 128;

/// A question, and a text or a tool call that the greedy reply must contain.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PromptCheck {
    /// A user's message, sent through the chat template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat: Option<String>,
    /// A plain text to continue, in place of `chat`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    /// What the reply must contain, letter case included.
    #[schemars(length(min = 1))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub contains: Option<String>,
    /// The tools that the model is offered with `chat`.
    #[schemars(length(max = 128))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<PromptTool>,
    /// A call that the reply must have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<ExpectedCall>,
    /// The longest reply, in tokens. Default: 128.
    #[schemars(range(min = 1, max = 32_768))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_new_tokens: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PromptTool {
    /// The name by which the model calls the tool.
    #[schemars(length(min = 1, max = 128))]
    pub name: String,
    /// What the tool does, for the model to read.
    #[serde(default)]
    pub description: String,
    /// The JSON Schema of its arguments.
    #[serde(default)]
    pub parameters: Map<String, Value>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExpectedCall {
    /// One of `tools`.
    pub name: String,
    /// The arguments that the call must have, with these values. It may have others too.
    #[serde(default)]
    pub arguments: Map<String, Value>,
}

impl PromptCheck {
    pub(crate) fn max_reply_tokens(&self) -> u32 {
        self.max_new_tokens.unwrap_or(DEFAULT_MAX_NEW_TOKENS)
    }

    pub(crate) fn question(&self) -> &str {
        self.chat.as_deref().or(self.prompt.as_deref()).unwrap_or_default()
    }

    pub(crate) fn expected_text(&self) -> &str {
        self.contains.as_deref().unwrap_or_default()
    }

    pub(crate) fn callable_tools(&self) -> Vec<Tool> {
        self.tools.iter().map(|tool| Tool::new(&tool.name, tool.parameters.clone().into())).collect()
    }

    /// Renders the question as a chat, as a server would.
    pub(crate) fn render(&self, text: &TextProcessor, limits: &Limits) -> Result<RenderedPrompt, Problem> {
        let tools = self.tools.iter().map(|tool| json!({ "type": "function", "function": tool }));
        let tools = if self.tools.is_empty() { Value::Null } else { tools.collect() };
        let messages = [Message::new("user", self.question())];
        limits.chat_encoder(text)?.render_served(&messages, tools, TemplateDate::Fixed)
    }

    /// Returns the token ids that a server would give the model for this prompt.
    pub fn encode(&self, text: &TextProcessor, limits: &Limits) -> Result<Vec<u32>, Problem> {
        if self.chat.is_none() {
            return text.tokenizer.encode_prompt(self.question());
        }
        Ok(limits.chat_encoder(text)?.encode(&self.render(text, limits)?)?.ids)
    }
}

impl ExpectedCall {
    pub(crate) fn is_met_by(&self, call: &Call) -> bool {
        let has_argument =
            |(key, expected): (&String, &Value)| match (call.arguments.get(key), expected.as_f64()) {
                // YAML and the model may differ in writing 2 or 2.0.
                (Some(found), Some(number)) if found.is_f64() || expected.is_f64() => {
                    found.as_f64() == Some(number)
                }
                (found, _) => found == Some(expected),
            };
        call.name == self.name && call.arguments.is_object() && self.arguments.iter().all(has_argument)
    }
}
