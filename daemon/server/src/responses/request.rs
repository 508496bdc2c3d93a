//! Parses the requests of `/v1/responses`.

use std::collections::HashMap;

use enginery_base::http::Rejection;
use enginery_runtime::{Generation, Request};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::items::add_items;
use super::tools::{ToolOrigin, Tools};
use crate::cache_salt::SaltField;
use crate::client_request::{ClientRequest, PromptInput};
use crate::conversation::{
    Conversation, Effort, Message, Reasoning, Role, check_message_count, take_variables,
};
use crate::fields::{FieldDefaults, Fields, invalid_field};
use crate::openai::ADVISORY_FIELDS;
use crate::tools::ToolChoice;

/// A prompt that is too long is refused whatever `truncation` says, and `max_tool_calls` counts only hosted tools.
const MORE_ADVISORY_FIELDS: &[&str] = &["client_metadata", "stream_options", "truncation", "max_tool_calls"];
const UNSUPPORTED_FIELDS: &FieldDefaults = &[
    ("background", "false"),
    ("conversation", "null"),
    ("prompt", "null"),
    ("context_management", "[]"),
    ("moderation", "null"),
    ("top_logprobs", "0"),
];
/// A response repeats these fields of its request, which otherwise have these values.
const ECHOED_FIELDS: &FieldDefaults = &[
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("previous_response_id", "null"),
    ("reasoning", "null"),
    ("store", "true"),
    ("temperature", "null"),
    ("text", r#"{"format": {"type": "text"}}"#),
    ("tool_choice", r#""auto""#),
    ("tools", "[]"),
    ("top_p", "null"),
];

#[derive(Deserialize, JsonSchema)]
pub struct ResponsesRequest {
    model: String,
    input: Option<Input>,
    /// A system message for this request alone. `previous_response_id` does not carry it over.
    instructions: Option<String>,
    /// The input and the output of this stored response come before `input`.
    #[serde(rename = "previous_response_id")]
    _previous_response_id: Option<String>,
    /// Whether the response is kept for later requests. Default: true.
    #[serde(rename = "store")]
    _store: Option<bool>,
    max_output_tokens: Option<u32>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<u32>,
    seed: Option<i64>,
    /// Tools of the types `function`, `custom` and `namespace`. Any other is left out.
    #[serde(default)]
    tools: Vec<Map<String, Value>>,
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    #[serde(default)]
    reasoning: ReasoningOptions,
    #[serde(default)]
    text: TextOptions,
    #[serde(default)]
    include: Vec<String>,
    #[serde(default)]
    stream: bool,
    /// This is written to the server's log, with the reply's id.
    user: Option<String>,
    /// A secret. Only requests with the same one share the prefix cache.
    cache_salt: Option<SaltField>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text, or a list of items")]
enum Input {
    Text(String),
    Items(Vec<Map<String, Value>>),
}

#[derive(Default, Deserialize, JsonSchema)]
struct ReasoningOptions {
    effort: Option<Effort>,
    /// The reasoning is returned whole, and has no summary.
    #[serde(rename = "summary")]
    _summary: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct TextOptions {
    format: Option<TextFormat>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum TextFormat {
    Text,
    JsonObject,
    JsonSchema { schema: Map<String, Value> },
}

pub struct ParsedRequest {
    pub request: ClientRequest,
    pub output: OutputOptions,
}

/// What the response depends on, besides the model's reply.
pub struct OutputOptions {
    pub echoed_fields: Map<String, Value>,
    /// The keys are the names under which the model calls the tools.
    pub tool_origins: HashMap<String, ToolOrigin>,
    /// Whether a reasoning item also has its text in `encrypted_content`.
    pub packs_reasoning: bool,
}

pub fn parse(fields: &mut Fields) -> Result<ParsedRequest, Rejection> {
    let echoed_fields = fields.copies_or_defaults(ECHOED_FIELDS);
    fields.discard(ADVISORY_FIELDS);
    fields.discard(MORE_ADVISORY_FIELDS);
    fields.refuse_unless_default(UNSUPPORTED_FIELDS)?;
    let variables = take_variables(fields)?;
    let request: ResponsesRequest = fields.take_all(&["model"])?;
    let includes = |name: &str| request.include.iter().any(|included| included == name);
    if includes("message.output_text.logprobs") {
        let cause = "asks for log-probabilities, which this route does not give";
        return Err(invalid_field("include", cause).hint("use /v1/chat/completions"));
    }
    let packs_reasoning = includes("reasoning.encrypted_content");

    let mut messages = Vec::from_iter(request.instructions.map(|text| Message::new(Role::System, text)));
    match request.input {
        Some(Input::Text(text)) => messages.push(Message::new(Role::User, text)),
        Some(Input::Items(items)) => add_items(items, &mut messages, fields)?,
        None => return Err(invalid_field("input", "is missing")),
    }
    check_message_count(messages.len(), "input")?;
    let mut tools = Tools::default();
    tools.add_all(request.tools, None, "tools", fields)?;
    let tool_choice = match &request.tool_choice {
        Some(choice) => tools.apply_choice(choice)?,
        None => ToolChoice::Auto,
    };
    let conversation = Conversation {
        messages,
        tools: tools.functions,
        reasoning: Reasoning::with_effort(request.reasoning.effort),
        variables,
        prefill: String::new(),
    };

    let settings = Generation {
        max_new_tokens: request.max_output_tokens,
        temperature: request.temperature,
        top_p: request.top_p,
        top_k: request.top_k,
        seed: request.seed,
        ..Generation::default()
    };
    let request = ClientRequest {
        request: Request {
            settings,
            cache_salt: request.cache_salt.map(|salt| salt.0),
            ..Request::default()
        },
        format: match request.text.format {
            None | Some(TextFormat::Text) => None,
            Some(TextFormat::JsonObject) => Some(json!({ "type": "object" })),
            Some(TextFormat::JsonSchema { schema }) => Some(schema.into()),
        },
        tool_choice,
        is_one_call: request.parallel_tool_calls == Some(false),
        stream: request.stream,
        user: request.user,
        ..ClientRequest::new(request.model, PromptInput::Chat(conversation))
    };
    let output = OutputOptions { echoed_fields, tool_origins: tools.origins, packs_reasoning };
    Ok(ParsedRequest { request, output })
}
