//! Anthropic's turns and their blocks, and the messages that they become.

use enginery_base::http::Rejection;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::tools::Tool;
use crate::conversation::{MAX_MESSAGES, Message, Role};
use crate::fields::invalid_field;
use crate::packed_reasoning;

#[derive(Deserialize, JsonSchema)]
pub struct Turn {
    pub role: Speaker,
    pub content: Blocks,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Speaker {
    User,
    Assistant,
    System,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a text, or a list of `text`, `thinking`, `tool_use` and `tool_result` blocks"
)]
pub enum Blocks {
    Text(String),
    List(#[serde(deserialize_with = "crate::fields::deserialize_by_name")] Vec<InputBlock>),
}

/// Unknown fields are ignored, because clients send blocks back with all that their library adds. `cache_control` is
/// among them, since prefixes are cached anyway.
#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(rename = "Given")]
pub enum InputBlock {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
        signature: Option<String>,
    },
    /// Only Anthropic can read this reasoning, so it is left out.
    RedactedThinking,
    ToolUse {
        id: String,
        name: String,
        input: Value,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<Blocks>,
        is_error: Option<bool>,
    },
    /// A search for tools has found this one.
    ToolReference {
        tool_name: String,
    },
    ToolAddition {
        #[serde(deserialize_with = "crate::fields::deserialize_by_name")]
        tool: ChangedTool,
    },
    ToolRemoval {
        #[serde(deserialize_with = "crate::fields::deserialize_by_name")]
        tool: ChangedTool,
    },
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ChangedTool {
    ToolReference { name: String },
    ToolDefinition { definition: Tool },
}

impl ChangedTool {
    pub fn name(&self) -> &str {
        match self {
            Self::ToolReference { name } => name,
            Self::ToolDefinition { definition } => &definition.name,
        }
    }
}

/// Claude Code begins its system prompt with a block for Anthropic's billing, which is not meant for the model. It
/// changes from request to request, so nothing after it could come from the prefix cache.
pub fn is_billing_header(text: &str) -> bool {
    text.starts_with("x-anthropic-billing-header:") && !text.trim_end().contains('\n')
}

impl InputBlock {
    /// Returns `None` for a block that is more than text.
    fn into_text(self) -> Option<String> {
        match self {
            Self::Text { text } => Some(text),
            Self::ToolReference { tool_name } => Some(format!("The tool `{tool_name}` is available.")),
            Self::ToolAddition { tool } => Some(format!("The tool `{}` is available.", tool.name())),
            Self::ToolRemoval { tool } => Some(format!("The tool `{}` is no longer available.", tool.name())),
            _ => None,
        }
    }
}

impl Blocks {
    fn into_list(self) -> Vec<InputBlock> {
        match self {
            Self::Text(text) => vec![InputBlock::Text { text }],
            Self::List(blocks) => blocks,
        }
    }

    pub fn into_text(self, key: &str) -> Result<String, Rejection> {
        let texts: Option<Vec<String>> = self.into_list().into_iter().map(InputBlock::into_text).collect();
        Ok(texts.ok_or_else(|| invalid_field(key, "can only hold text here"))?.join("\n"))
    }
}

impl Turn {
    /// Appends this turn in the format of chat templates, where each result of a tool is a message of its own.
    fn add_to(self, messages: &mut Vec<Message>, key: &str) -> Result<(), Rejection> {
        let role = match self.role {
            Speaker::User => Role::User,
            Speaker::Assistant => Role::Assistant,
            Speaker::System => {
                messages.push(Message::new(Role::System, self.content.into_text(key)?));
                return Ok(());
            }
        };
        let mut message = Message::new(role, "");
        let mut thoughts = Vec::new();
        let mut texts = Vec::new();
        let mut has_tool_results = false;
        for block in self.content.into_list() {
            match (role, block) {
                (Role::Assistant, InputBlock::Thinking { thinking, signature }) if thinking.is_empty() => {
                    thoughts.extend(signature.and_then(|signature| packed_reasoning::unpack(&signature)));
                }
                (Role::Assistant, InputBlock::Thinking { thinking, .. }) => thoughts.push(thinking),
                (Role::Assistant, InputBlock::RedactedThinking) => {}
                (Role::Assistant, InputBlock::ToolUse { id, name, input }) => {
                    message.add_call(&id, &name, input)
                }
                (Role::User, InputBlock::ToolResult { tool_use_id, content, is_error }) => {
                    let text = content.map(|blocks| blocks.into_text(key)).transpose()?.unwrap_or_default();
                    let text = if is_error == Some(true) { format!("Error: {text}") } else { text };
                    messages.push(Message::tool_result(tool_use_id, text));
                    has_tool_results = true;
                }
                (_, block) => match block.into_text() {
                    Some(text) => texts.push(text),
                    None => return Err(invalid_field(key, "holds a block that its role cannot have")),
                },
            }
        }
        if has_tool_results && texts.is_empty() {
            return Ok(());
        }
        message.content = texts.join("\n");
        if !thoughts.is_empty() {
            message.reasoning_content = Some(thoughts.join("\n"));
        }
        messages.push(message);
        Ok(())
    }
}

/// Converts the system prompt and the turns into messages. Consecutive turns of one role are merged.
pub fn to_messages(system: Option<Blocks>, turns: Vec<Turn>) -> Result<Vec<Message>, Rejection> {
    if turns.len() > MAX_MESSAGES || turns.iter().all(|turn| turn.role == Speaker::System) {
        let cause = format!("must hold 1 to {MAX_MESSAGES} messages, with one of the user's");
        return Err(invalid_field("messages", &cause));
    }
    let mut system_blocks = system.map(Blocks::into_list).unwrap_or_default();
    system_blocks.retain(|block| !matches!(block, InputBlock::Text { text } if is_billing_header(text)));
    let mut keyed_turns = Vec::new();
    if !system_blocks.is_empty() {
        let turn = Turn { role: Speaker::System, content: Blocks::List(system_blocks) };
        keyed_turns.push(("system".to_owned(), turn));
    }
    keyed_turns
        .extend(turns.into_iter().enumerate().map(|(index, turn)| (format!("messages[{index}]"), turn)));

    let mut turns = keyed_turns.into_iter().peekable();
    let mut messages = Vec::new();
    while let Some((key, Turn { role, content })) = turns.next() {
        let mut blocks = content.into_list();
        while let Some((_, next)) = turns.next_if(|(_, next)| next.role == role) {
            blocks.extend(next.content.into_list());
        }
        Turn { role, content: Blocks::List(blocks) }.add_to(&mut messages, &key)?;
    }
    Ok(messages)
}
