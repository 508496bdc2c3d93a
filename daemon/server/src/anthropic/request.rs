//! Anthropic's requests.

use std::sync::LazyLock;

use enginery_base::http::Rejection;
use enginery_model::text::Chat;
use enginery_runtime::{Generation, Request};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::ask::{Ask, Input, MAX_MESSAGES, ToolChoice};
use crate::cache_salt::SaltField;
use crate::fields::{Fields, Only, invalid, keys_of, typed};

#[derive(Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct MessagesRequest {
    model: String,
    /// If the last is the assistant's, the reply goes on with it.
    messages: Vec<Turn>,
    /// Only `count_tokens` does without it.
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
    tool_choice: Option<Use>,
    thinking: Option<Thinking>,
    output_config: Option<Output>,
    /// Its `user_id` is written to the log.
    metadata: Option<Map<String, Value>>,
    /// A secret. Only requests with the same one share the prefix cache.
    cache_salt: Option<SaltField>,
    #[serde(rename = "context_management")]
    _context_management: Option<Management>,
}

/// Only edits that keep everything.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Management {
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
    List(#[serde(deserialize_with = "crate::fields::by_name")] Vec<Given>),
}

/// Clients send blocks back with all that their library adds. `cache_control` asks for what is done anyway.
#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Given {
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

/// The client runs the tool.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Custom {
    Custom,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Use {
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
        _display: Option<Shown>,
    },
    Adaptive {
        #[serde(rename = "display")]
        _display: Option<Shown>,
    },
    Disabled,
}

/// The reasoning is always returned.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Shown {
    Summarized,
}

/// Anthropic's default, which asks for nothing.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Effort {
    High,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Output {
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
    fn list(self) -> Vec<Given> {
        match self {
            Self::Text(text) => vec![Given::Text { text }],
            Self::List(blocks) => blocks,
        }
    }

    fn text(self, key: &str) -> Result<String, Rejection> {
        let texts = self.list().into_iter().map(|block| match block {
            Given::Text { text } => Ok(text),
            _ => Err(invalid(key, "can only hold text here")),
        });
        Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
    }
}

impl Turn {
    /// Each result of a tool is a message of its own for a template.
    fn add_to(self, messages: &mut Vec<Value>, key: &str) -> Result<(), Rejection> {
        if self.role == Speaker::System {
            messages.push(json!({ "role": "system", "content": self.content.text(key)? }));
            return Ok(());
        }
        let mut thoughts = Vec::new();
        let (mut texts, mut calls, is_user) = (Vec::new(), Vec::new(), self.role == Speaker::User);
        let (mut message, before) =
            (json!({ "role": if is_user { "user" } else { "assistant" } }), messages.len());
        for block in self.content.list() {
            match block {
                Given::Text { text } => texts.push(text),
                Given::Thinking { thinking } if !is_user => thoughts.push(thinking),
                Given::ToolUse { id, name, input } if !is_user => {
                    calls.push(json!({ "id": id, "type": "function", "function": { "name": name, "arguments": input } }));
                }
                Given::ToolResult { tool_use_id, content, is_error } if is_user => {
                    let text = content.map(|blocks| blocks.text(key)).transpose()?.unwrap_or_default();
                    let text = if is_error == Some(true) { format!("Error: {text}") } else { text };
                    messages.push(json!({ "role": "tool", "content": text, "tool_call_id": tool_use_id }));
                }
                _ => return Err(invalid(key, "holds a block that its role cannot have")),
            }
        }
        message["content"] = texts.join("\n").into();
        if !thoughts.is_empty() {
            message["reasoning_content"] = thoughts.join("\n").into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        messages.extend((!texts.is_empty() || messages.len() == before).then_some(message));
        Ok(())
    }
}

pub fn parse(body: &[u8]) -> Result<Ask, Rejection> {
    static KEYS: LazyLock<Vec<String>> = LazyLock::new(keys_of::<MessagesRequest>);
    let mut fields = Fields::parse(body)?;
    fields.0.shift_remove("cache_control");
    let known = fields.part(&KEYS)?;
    fields.finish(&*KEYS)?;
    let mut own: MessagesRequest = typed(known, "")?;
    let opening =
        own.messages.pop_if(|last| last.role == Speaker::Assistant).map(|last| last.content.text("messages"));
    if own.messages.len() > MAX_MESSAGES || own.messages.iter().all(|turn| turn.role == Speaker::System) {
        return Err(invalid(
            "messages",
            &format!("must hold 1 to {MAX_MESSAGES} messages, with one of the user's"),
        ));
    }
    let system = own.system.map(|content| ("system".to_owned(), Turn { role: Speaker::System, content }));
    let turns =
        own.messages.into_iter().enumerate().map(|(index, turn)| (format!("messages[{index}]"), turn));
    let mut turns = system.into_iter().chain(turns).peekable();
    let mut messages = Vec::new();
    while let Some((key, Turn { role, content })) = turns.next() {
        // Turns of one role in a row count as one.
        let more = std::iter::from_fn(|| turns.next_if(|(_, next)| next.role == role));
        let blocks = content.list().into_iter().chain(more.flat_map(|(_, next)| next.content.list()));
        Turn { role, content: Blocks::List(blocks.collect()) }.add_to(&mut messages, &key)?;
    }
    let tools = own.tools.into_iter().map(|Tool { name, description, input_schema, strict, .. }| {
        let mut function =
            json!({ "name": name, "description": description, "parameters": input_schema, "strict": strict });
        function.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        json!({ "type": "function", "function": function })
    });
    let thinks = own
        .thinking
        .as_ref()
        .map(|own| ("enable_thinking".into(), (!matches!(own, Thinking::Disabled)).into()));
    let chat = Chat {
        messages: messages.into(),
        tools: if tools.len() == 0 { Value::Null } else { tools.collect() },
        generation_prompt: true,
        variables: thinks.into_iter().collect(),
    };
    let settings = Generation {
        temperature: own.temperature,
        top_k: own.top_k,
        top_p: own.top_p,
        max_new_tokens: own.max_tokens,
        stop: own.stop_sequences,
        ..Generation::default()
    };
    Ok(Ask {
        request: Request { settings, cache_salt: own.cache_salt.map(|salt| salt.0), ..Request::default() },
        format: own
            .output_config
            .and_then(|output| output.format)
            .map(|OutputFormat::JsonSchema { schema }| schema.into()),
        tool_choice: match own.tool_choice.as_ref().map(|choice| (choice.r#type.as_str(), &choice.name)) {
            None | Some(("auto", None)) => ToolChoice::Auto,
            Some(("none", None)) => ToolChoice::None,
            Some(("any", None)) => ToolChoice::Required,
            Some(("tool", Some(name))) => ToolChoice::Named(name.clone()),
            _ => {
                return Err(invalid("tool_choice", "must be `auto`, `any`, `none`, or `tool` with a `name`"));
            }
        },
        is_one_call: own.tool_choice.is_some_and(|choice| choice.disable_parallel_tool_use == Some(true)),
        budget: match own.thinking {
            Some(Thinking::Enabled { budget_tokens, .. }) => Some(budget_tokens),
            Some(Thinking::Disabled) => Some(0),
            Some(Thinking::Adaptive { .. }) | None => None,
        },
        opening: opening.transpose()?.unwrap_or_default(),
        stream: own.stream,
        user: own.metadata.and_then(|metadata| Some(metadata.get("user_id")?.as_str()?.into())),
        ..Ask::new(own.model, Input::Chat(chat))
    })
}
