//! Parses the requests of `/api/chat` and `/api/generate`.

use std::collections::VecDeque;
use std::sync::LazyLock;

use enginery_base::http::Rejection;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::ADVISORY_FIELDS;
use super::options::SharedFields;
use crate::client_request::{ClientRequest, PromptInput, RawPrompt};
use crate::conversation::{Conversation, Message, Role, check_message_count};
use crate::fields::{FieldDefaults, Fields, field_names, invalid_field};

const UNSUPPORTED_FIELDS: &FieldDefaults =
    &[("template", r#""""#), ("images", "[]"), ("logprobs", "false"), ("top_logprobs", "0")];

#[derive(Deserialize, JsonSchema)]
pub struct ChatRequest {
    /// Without any, the request only loads the model. If the last is the assistant's, the reply continues it.
    #[serde(default)]
    messages: Vec<OllamaMessage>,
    #[serde(default)]
    tools: Vec<Map<String, Value>>,
    // These are parsed apart, since `flatten` would hide the names of unknown fields and of wrong ones.
    #[serde(skip)]
    #[schemars(!skip, flatten)]
    shared: SharedFields,
}

#[derive(Deserialize, JsonSchema)]
pub struct GenerateRequest {
    /// Without it or a suffix, the request only loads the model.
    #[serde(default)]
    prompt: String,
    /// Asks for the text between the prompt and this.
    #[serde(default)]
    suffix: String,
    #[serde(default)]
    system: String,
    /// Whether the prompt goes to the model without the chat template.
    #[serde(default)]
    raw: bool,
    /// The `context` of an earlier reply, which this request continues.
    #[serde(default)]
    context: Vec<u32>,
    #[serde(skip)]
    #[schemars(!skip, flatten)]
    shared: SharedFields,
}

#[derive(Deserialize, JsonSchema)]
struct OllamaMessage {
    role: Role,
    content: Option<String>,
    thinking: Option<String>,
    images: Option<Vec<Value>>,
    tool_calls: Option<Vec<OllamaCall>>,
    tool_name: Option<String>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct OllamaCall {
    id: Option<String>,
    #[serde(rename = "type")]
    _kind: Option<String>,
    #[serde(rename = "index")]
    _index: Option<usize>,
    function: OllamaFunction,
}

#[derive(Deserialize, JsonSchema)]
struct OllamaFunction {
    #[serde(rename = "index")]
    _index: Option<usize>,
    name: String,
    arguments: Option<Map<String, Value>>,
}

/// A call whose result has not come yet.
struct OpenCall {
    id: String,
    name: String,
}

fn take_shared(fields: &mut Fields) -> Result<SharedFields, Rejection> {
    static KEYS: LazyLock<Vec<String>> = LazyLock::new(field_names::<SharedFields>);
    fields.discard(ADVISORY_FIELDS);
    fields.refuse_unless_default(UNSUPPORTED_FIELDS)?;
    fields.require(&["model"])?;
    fields.take_group(&KEYS)
}

/// A request that only loads the model has no prompts.
pub fn parse_chat(fields: &mut Fields) -> Result<ClientRequest, Rejection> {
    let shared = take_shared(fields)?;
    let request = ChatRequest { shared, ..fields.take_all(&[])? };
    if request.messages.is_empty() {
        return request.shared.into_request(PromptInput::Raw(Vec::new()));
    }
    let mut messages = to_messages(request.messages)?;
    let is_prefill = |last: &mut Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    let prefill = messages.pop_if(is_prefill).map(|last| last.content).unwrap_or_default();
    check_message_count(messages.len(), "messages")?;
    let conversation = Conversation {
        messages,
        tools: request.tools.into_iter().map(Value::from).collect(),
        reasoning: request.shared.reasoning(),
        variables: Map::new(),
        prefill,
    };
    request.shared.into_request(PromptInput::Chat(conversation))
}

/// A request that only loads the model has no prompts. As in Ollama, a model without a template gets the bare prompt.
pub fn parse_generate(fields: &mut Fields, has_template: bool) -> Result<ClientRequest, Rejection> {
    let shared = take_shared(fields)?;
    let GenerateRequest { prompt, suffix, system, raw, context, shared } =
        GenerateRequest { shared, ..fields.take_all(&[])? };
    if prompt.is_empty() && suffix.is_empty() {
        return shared.into_request(PromptInput::Raw(Vec::new()));
    }
    if raw || !suffix.is_empty() || !has_template {
        if !system.is_empty() || !context.is_empty() {
            let message = "`system` and `context` have no place in a prompt that no chat template renders";
            return Err(Rejection::invalid(message).hint("put their text into `prompt`"));
        }
        return shared.into_request(PromptInput::Raw(vec![RawPrompt::with_suffix(prompt, &suffix)]));
    }

    let mut messages = unpack_context(&context)?;
    if !system.is_empty() {
        messages.retain(|message| message.role != Role::System);
        messages.insert(0, Message::new(Role::System, system));
    }
    messages.push(Message::new(Role::User, prompt));
    check_message_count(messages.len(), "context")?;
    let conversation = Conversation { messages, reasoning: shared.reasoning(), ..Conversation::default() };
    shared.into_request(PromptInput::Chat(conversation))
}

/// Ollama's `context` is a list of numbers that clients send back unread. Ours are the bytes of the messages' JSON,
/// which unlike token ids stay right when a release changes the tokenizer, and cannot hold special tokens.
pub fn pack_context(messages: &[Message]) -> Value {
    json!(json!(messages).to_string().into_bytes())
}

fn unpack_context(context: &[u32]) -> Result<Vec<Message>, Rejection> {
    if context.is_empty() {
        return Ok(Vec::new());
    }
    let bytes: Option<Vec<u8>> = context.iter().map(|number| u8::try_from(*number).ok()).collect();
    let messages = bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok());
    messages
        .ok_or_else(|| invalid_field("context", "is not from a reply of this server").hint("use /api/chat"))
}

/// Ollama's calls need no ids, but many templates do. So each call gets one, and each result that of its call.
fn to_messages(sent: Vec<OllamaMessage>) -> Result<Vec<Message>, Rejection> {
    check_message_count(sent.len(), "messages")?;
    let mut messages = Vec::new();
    let mut open_calls = VecDeque::new();
    for (index, sent) in sent.into_iter().enumerate() {
        if sent.images.is_some_and(|images| !images.is_empty()) {
            let cause = "cannot be read, as messages hold text only";
            return Err(invalid_field(&format!("messages[{index}].images"), cause).hint("leave them out"));
        }
        let mut message = Message::new(sent.role, sent.content.unwrap_or_default());
        message.reasoning_content = sent.thinking.filter(|text| !text.is_empty());
        if sent.role == Role::Tool {
            let is_answered = |call: &OpenCall| match (&sent.tool_call_id, &sent.tool_name) {
                (Some(id), _) => call.id == *id,
                (None, Some(name)) => call.name == *name,
                (None, None) => true,
            };
            let call = open_calls.iter().position(is_answered).and_then(|at| open_calls.remove(at));
            message.tool_call_id = call.map(|call| call.id).or(sent.tool_call_id);
            message.name = sent.tool_name;
        } else {
            open_calls.clear();
        }
        for (number, call) in sent.tool_calls.into_iter().flatten().enumerate() {
            let id = call.id.unwrap_or_else(|| format!("call_{index}_{number}"));
            message.add_call(&id, &call.function.name, call.function.arguments.unwrap_or_default().into());
            open_calls.push_back(OpenCall { id, name: call.function.name });
        }
        messages.push(message);
    }
    Ok(messages)
}
