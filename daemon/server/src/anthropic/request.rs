//! Parses Anthropic's requests.

use std::sync::LazyLock;

use enginery_base::http::Rejection;
use enginery_model::text::Chat;
use enginery_runtime::{Generation, Request};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::cache_salt::SaltField;
use crate::client_request::{ClientRequest, MAX_MESSAGES, PromptInput};
use crate::fields::{Fields, Only, field_names, invalid_field, parse_value, remove_nulls};
use crate::tools::ToolChoice;

#[derive(Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct MessagesRequest {
    model: String,
    /// If the last message is the assistant's, the reply continues it.
    messages: Vec<Turn>,
    /// This is required, except by `count_tokens`.
    max_tokens: Option<u32>,
    system: Option<Blocks>,
    temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    stop_sequences: Option<Vec<String>>,
    #[serde(default)]
    stream: bool,
    #[serde(default)]
    tools: Vec<Tool>,
    tool_choice: Option<ToolChoiceField>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// Its `user_id` is written to the log.
    metadata: Option<Map<String, Value>>,
    /// A secret. Only requests with the same one share the prefix cache.
    cache_salt: Option<SaltField>,
    #[serde(rename = "context_management")]
    _context_management: Option<ContextManagement>,
}

/// Only edits that keep the whole context are accepted.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Management")]
struct ContextManagement {
    #[serde(default, rename = "edits")]
    _edits: Vec<Edit>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", deny_unknown_fields)]
enum Edit {
    #[serde(rename = "clear_thinking_20251015")]
    ClearThinking {
        #[serde(rename = "keep")]
        _keep: Keep,
    },
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Keep {
    All,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Turn {
    role: Speaker,
    content: Blocks,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Speaker {
    User,
    Assistant,
    System,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a text, or a list of `text`, `thinking`, `tool_use` and `tool_result` blocks"
)]
enum Blocks {
    Text(String),
    List(#[serde(deserialize_with = "crate::fields::deserialize_by_name")] Vec<InputBlock>),
}

/// Unknown fields are ignored, because clients send blocks back with all that their library adds. `cache_control` is
/// among them, since prefixes are cached anyway.
#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(rename = "Given")]
enum InputBlock {
    Text { text: String },
    Thinking { thinking: String },
    ToolUse { id: String, name: String, input: Value },
    ToolResult { tool_use_id: String, content: Option<Blocks>, is_error: Option<bool> },
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Tool {
    name: String,
    description: Option<String>,
    input_schema: Map<String, Value>,
    strict: Option<bool>,
    #[serde(rename = "type")]
    _kind: Option<Custom>,
    #[serde(rename = "cache_control")]
    _cache_control: Option<Map<String, Value>>,
    #[serde(rename = "eager_input_streaming")]
    _eager_input_streaming: Option<Only<true>>,
}

/// Only tools that the client runs are accepted.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Custom {
    Custom,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Use")]
struct ToolChoiceField {
    /// `auto`, `any`, `tool` or `none`.
    r#type: String,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
enum Thinking {
    Enabled {
        budget_tokens: usize,
        #[serde(rename = "display")]
        _display: Option<ThinkingDisplay>,
    },
    Adaptive {
        #[serde(rename = "display")]
        _display: Option<ThinkingDisplay>,
    },
    Disabled,
}

/// The reasoning is always returned.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Shown")]
enum ThinkingDisplay {
    Summarized,
}

/// Only Anthropic's default effort is accepted.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Effort {
    High,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Output")]
struct OutputConfig {
    format: Option<OutputFormat>,
    #[serde(rename = "effort")]
    _effort: Option<Effort>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum OutputFormat {
    JsonSchema { schema: Map<String, Value> },
}

impl Blocks {
    fn into_list(self) -> Vec<InputBlock> {
        match self {
            Self::Text(text) => vec![InputBlock::Text { text }],
            Self::List(blocks) => blocks,
        }
    }

    fn into_text(self, key: &str) -> Result<String, Rejection> {
        let texts = self.into_list().into_iter().map(|block| match block {
            InputBlock::Text { text } => Ok(text),
            _ => Err(invalid_field(key, "can only hold text here")),
        });
        Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
    }
}

impl Turn {
    /// Appends this turn in the format of chat templates, where each result of a tool is a message of its own.
    fn add_to(self, messages: &mut Vec<Value>, key: &str) -> Result<(), Rejection> {
        if self.role == Speaker::System {
            messages.push(json!({ "role": "system", "content": self.content.into_text(key)? }));
            return Ok(());
        }
        let mut thoughts = Vec::new();
        let mut texts = Vec::new();
        let mut calls = Vec::new();
        let mut has_tool_results = false;
        let is_user = self.role == Speaker::User;
        for block in self.content.into_list() {
            match block {
                InputBlock::Text { text } => texts.push(text),
                InputBlock::Thinking { thinking } if !is_user => thoughts.push(thinking),
                InputBlock::ToolUse { id, name, input } if !is_user => {
                    calls.push(json!({ "id": id, "type": "function", "function": { "name": name, "arguments": input } }));
                }
                InputBlock::ToolResult { tool_use_id, content, is_error } if is_user => {
                    let text = content.map(|blocks| blocks.into_text(key)).transpose()?.unwrap_or_default();
                    let text = if is_error == Some(true) { format!("Error: {text}") } else { text };
                    messages.push(json!({ "role": "tool", "content": text, "tool_call_id": tool_use_id }));
                    has_tool_results = true;
                }
                _ => return Err(invalid_field(key, "holds a block that its role cannot have")),
            }
        }
        if has_tool_results && texts.is_empty() {
            return Ok(());
        }
        let role = if is_user { "user" } else { "assistant" };
        let mut message = json!({ "role": role, "content": texts.join("\n") });
        if !thoughts.is_empty() {
            message["reasoning_content"] = thoughts.join("\n").into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        messages.push(message);
        Ok(())
    }
}

pub fn parse(body: &[u8]) -> Result<ClientRequest, Rejection> {
    static KEYS: LazyLock<Vec<String>> = LazyLock::new(field_names::<MessagesRequest>);
    let mut fields = Fields::parse(body)?;
    // The field is accepted and ignored, since prefixes are cached anyway.
    fields.0.shift_remove("cache_control");
    let known = fields.take_group(&KEYS)?;
    fields.refuse_remaining(&*KEYS)?;
    let mut request: MessagesRequest = parse_value(known, "")?;
    let prefill_turn = request.messages.pop_if(|last| last.role == Speaker::Assistant);
    let messages = template_messages(request.system, request.messages)?;
    let tool_choice =
        request.tool_choice.as_ref().map_or(Ok(ToolChoice::Auto), ToolChoiceField::to_tool_choice)?;
    let prefill = match prefill_turn {
        Some(turn) => turn.content.into_text("messages")?,
        None => String::new(),
    };
    let mut variables = Map::new();
    if let Some(thinking) = &request.thinking {
        let is_enabled = !matches!(thinking, Thinking::Disabled);
        variables.insert("enable_thinking".into(), is_enabled.into());
    }
    let tools: Vec<Value> = request.tools.into_iter().map(Tool::into_openai_format).collect();
    let chat = Chat {
        messages: messages.into(),
        tools: if tools.is_empty() { Value::Null } else { tools.into() },
        generation_prompt: true,
        variables,
    };
    let settings = Generation {
        temperature: request.temperature,
        top_k: request.top_k,
        top_p: request.top_p,
        max_new_tokens: request.max_tokens,
        stop: request.stop_sequences,
        ..Generation::default()
    };
    let format = request.output_config.and_then(|output| output.format);
    Ok(ClientRequest {
        request: Request {
            settings,
            cache_salt: request.cache_salt.map(|salt| salt.0),
            ..Request::default()
        },
        format: format.map(|OutputFormat::JsonSchema { schema }| schema.into()),
        tool_choice,
        is_one_call: request.tool_choice.is_some_and(|choice| choice.disable_parallel_tool_use == Some(true)),
        reasoning_tokens: match request.thinking {
            Some(Thinking::Enabled { budget_tokens, .. }) => Some(budget_tokens),
            Some(Thinking::Disabled) => Some(0),
            Some(Thinking::Adaptive { .. }) | None => None,
        },
        prefill,
        stream: request.stream,
        user: request.metadata.and_then(|metadata| Some(metadata.get("user_id")?.as_str()?.into())),
        ..ClientRequest::new(request.model, PromptInput::Chat(chat))
    })
}

/// Converts the system prompt and the turns into messages for a chat template. Consecutive turns of one role are merged.
fn template_messages(system: Option<Blocks>, turns: Vec<Turn>) -> Result<Vec<Value>, Rejection> {
    if turns.len() > MAX_MESSAGES || turns.iter().all(|turn| turn.role == Speaker::System) {
        let cause = format!("must hold 1 to {MAX_MESSAGES} messages, with one of the user's");
        return Err(invalid_field("messages", &cause));
    }
    let system = system.map(|content| ("system".to_owned(), Turn { role: Speaker::System, content }));
    let turns = turns.into_iter().enumerate().map(|(index, turn)| (format!("messages[{index}]"), turn));
    let mut turns = system.into_iter().chain(turns).peekable();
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

impl Tool {
    /// Chat templates expect tools in OpenAI's format.
    fn into_openai_format(self) -> Value {
        let Self { name, description, input_schema, strict, .. } = self;
        let mut function =
            json!({ "name": name, "description": description, "parameters": input_schema, "strict": strict });
        remove_nulls(&mut function);
        json!({ "type": "function", "function": function })
    }
}

impl ToolChoiceField {
    fn to_tool_choice(&self) -> Result<ToolChoice, Rejection> {
        match (self.r#type.as_str(), &self.name) {
            ("auto", None) => Ok(ToolChoice::Auto),
            ("none", None) => Ok(ToolChoice::None),
            ("any", None) => Ok(ToolChoice::Required),
            ("tool", Some(name)) => Ok(ToolChoice::Named(name.clone())),
            _ => Err(invalid_field("tool_choice", "must be `auto`, `any`, `none`, or `tool` with a `name`")),
        }
    }
}
