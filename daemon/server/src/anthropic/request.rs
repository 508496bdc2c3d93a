//! Parses Anthropic's requests.

use enginery_base::http::Rejection;
use enginery_runtime::{Generation, Request};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::tools::{Tool, ToolChoiceField, offered_tools};
use super::turns::{Blocks, Speaker, Turn, to_messages};
use crate::cache_salt::SaltField;
use crate::client_request::{ClientRequest, PromptInput};
use crate::conversation::{Conversation, Effort, Reasoning};
use crate::fields::{FieldDefaults, Fields};
use crate::tools::ToolChoice;

const ADVISORY_FIELDS: &[&str] = &["cache_control", "service_tier", "speed", "inference_geo"];
/// These rest on state that only Anthropic's servers have.
const UNSUPPORTED_FIELDS: &FieldDefaults =
    &[("container", "null"), ("thread", "null"), ("compaction", "null")];

#[derive(Deserialize, JsonSchema)]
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
    #[serde(default)]
    output_config: OutputConfig,
    /// The earlier name of `output_config.format`.
    output_format: Option<OutputFormat>,
    /// Its `user_id` is written to the log.
    metadata: Option<Map<String, Value>>,
    /// A secret. Only requests with the same one share the prefix cache.
    cache_salt: Option<SaltField>,
    #[serde(rename = "context_management")]
    _context_management: Option<ContextManagement>,
}

/// Only edits that keep the whole context are accepted.
#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Management")]
struct ContextManagement {
    #[serde(default, rename = "edits")]
    _edits: Vec<Edit>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type")]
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
#[serde(tag = "type", rename_all = "lowercase")]
enum Thinking {
    Enabled { budget_tokens: usize, display: Option<String> },
    Adaptive { display: Option<String> },
    Disabled,
}

#[derive(Default, Deserialize, JsonSchema)]
#[schemars(rename = "Output")]
struct OutputConfig {
    format: Option<OutputFormat>,
    effort: Option<Effort>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum OutputFormat {
    JsonSchema { schema: Map<String, Value> },
}

pub struct ParsedRequest {
    pub request: ClientRequest,
    /// Whether the client does not want to see the reasoning.
    pub omits_thinking: bool,
}

pub fn parse(fields: &mut Fields) -> Result<ParsedRequest, Rejection> {
    fields.discard(ADVISORY_FIELDS);
    fields.refuse_unless_default(UNSUPPORTED_FIELDS)?;
    let mut request: MessagesRequest = fields.take_all(&["model", "messages"])?;

    let mut reasoning = Reasoning { effort: request.output_config.effort, ..Reasoning::default() };
    reasoning.is_enabled = request.thinking.as_ref().map(|thinking| !matches!(thinking, Thinking::Disabled));
    let display = match request.thinking {
        Some(Thinking::Enabled { budget_tokens, display }) => {
            reasoning.budget_tokens = Some(budget_tokens);
            display
        }
        Some(Thinking::Adaptive { display }) => display,
        Some(Thinking::Disabled) | None => None,
    };
    let prefill = match request.messages.pop_if(|last| last.role == Speaker::Assistant) {
        Some(turn) => turn.content.into_text("messages")?,
        None => String::new(),
    };
    let conversation = Conversation {
        tools: offered_tools(request.tools, &request.messages, &mut fields.ignored)?,
        messages: to_messages(request.system, request.messages)?,
        reasoning,
        variables: Map::new(),
        prefill,
    };

    let settings = Generation {
        temperature: request.temperature,
        top_k: request.top_k,
        top_p: request.top_p,
        max_new_tokens: request.max_tokens,
        stop: request.stop_sequences,
        ..Generation::default()
    };
    let format = request.output_config.format.or(request.output_format);
    let tool_choice = request.tool_choice.as_ref();
    let request = ClientRequest {
        request: Request {
            settings,
            cache_salt: request.cache_salt.map(|salt| salt.0),
            ..Request::default()
        },
        format: format.map(|OutputFormat::JsonSchema { schema }| schema.into()),
        tool_choice: tool_choice.map_or(Ok(ToolChoice::Auto), ToolChoiceField::to_tool_choice)?,
        is_one_call: tool_choice.is_some_and(|choice| choice.disable_parallel_tool_use == Some(true)),
        stream: request.stream,
        user: request.metadata.and_then(|metadata| Some(metadata.get("user_id")?.as_str()?.into())),
        ..ClientRequest::new(request.model, PromptInput::Chat(conversation))
    };
    Ok(ParsedRequest { request, omits_thinking: display.as_deref() == Some("omitted") })
}
