//! Checks a chat before it goes to another runtime's server, which renders and tokenizes the chat by itself.
//!
//! Such a server takes any text that spells a special token for that token, so a chat with such a text is refused. If
//! the template would leave out a message, the chat is rewritten, as for the embedded runtime.

use std::path::Path;
use std::sync::Arc;

use enginery_artifact::LaunchSettings;
use enginery_base::error::Result;
use enginery_base::http::Rejection;
use enginery_model::text::{Chat, TextProcessor};
use enginery_model::{Files, exact_json};
use serde_json::{Map, Value, json};

use crate::anthropic;
use crate::client_request::PromptInput;
use crate::fields::invalid_field;
use crate::openai::messages::parse_calls;
use crate::prompt::PromptBuilder;

type RequestBody = Map<String, Value>;

pub struct VendorChatChecker {
    prompt_builder: PromptBuilder,
}

impl VendorChatChecker {
    /// Loads the export's tokenizer and template, which its server uses too. The call blocks.
    pub fn load(folder: &Path, launch: &LaunchSettings) -> Result<Self> {
        let files = Files::in_folder(folder)?;
        let text = Arc::new(TextProcessor::load(&files, None)?);
        Ok(Self { prompt_builder: PromptBuilder::new(text, launch.tokenization.special_tokens)? })
    }

    /// Checks a chat, and rewrites it if needed, which blocks. Any other request is left for the server to judge.
    pub fn prepare(&self, route: &str, request: &mut RequestBody) -> Result<(), Rejection> {
        if !request.get("messages").is_some_and(Value::is_array) {
            Ok(())
        } else if route.starts_with("/v1/messages") {
            self.add_turn_ends(request, "stop_sequences");
            self.prepare_anthropic(request)
        } else {
            self.add_turn_ends(request, "stop");
            self.prepare_openai(request)
        }
    }

    /// An export's files can name only single tokens as the end of a turn. So a text that ends a turn goes into each
    /// request's stop strings.
    fn add_turn_ends(&self, request: &mut RequestBody, field: &str) {
        let texts = &self.prompt_builder.text.ends.texts;
        if texts.is_empty() || request.get("ignore_eos") == Some(&Value::Bool(true)) {
            return;
        }
        let mut stops = match request.remove(field) {
            None | Some(Value::Null) => Vec::new(),
            Some(Value::Array(stops)) => stops,
            Some(stop) => vec![stop],
        };
        stops.extend(texts.iter().map(|text| json!(text)));
        request.insert(field.into(), stops.into());
    }

    /// Checks an OpenAI chat as the server's template will see it. If the template would leave out or refuse a message,
    /// the request's messages are replaced by ones that fit it.
    fn prepare_openai(&self, request: &mut RequestBody) -> Result<(), Rejection> {
        let sent = request["messages"].as_array().cloned().unwrap_or_default();
        let template = self.prompt_builder.text.template.as_ref();
        // A template that never spells this role cannot treat it specially.
        let knows_developer = template.is_some_and(|template| template.source.contains("developer"));
        let template_messages = |separator| -> Result<Vec<Value>, Rejection> {
            sent.iter().map(|message| as_template_sees(message, separator, knows_developer)).collect()
        };
        let mut variables =
            request.get("chat_template_kwargs").and_then(Value::as_object).cloned().unwrap_or_default();
        if let Some(documents) = request.get("documents") {
            variables.insert("documents".into(), documents.clone());
        }
        // The server takes `messages` and `tools` from the request's own fields.
        variables.retain(|key, _| key != "messages" && key != "tools");
        let tools = request.get("tools").filter(|tools| **tools != json!([])).cloned().unwrap_or_default();
        let chat =
            Chat { messages: template_messages("\n")?.into(), tools, generation_prompt: true, variables };
        // This fails if a message spells a special token. The empty text is the prefill, which these chats do not have.
        let fitted = self.prompt_builder.messages_for_vendor(&chat, "")?;

        // Some servers hand a message's parts to the template, which may write them with nothing between. Joined like
        // that, they could spell a special token, so that form is checked too.
        let unseparated = chat.with_messages(template_messages("")?);
        if unseparated.messages != chat.messages {
            self.prompt_builder.messages_for_vendor(&unseparated, "")?;
        }
        let keeps_roles = knows_developer || sent.iter().all(|message| message["role"] != "developer");
        if fitted != chat.messages || !keeps_roles {
            request.insert("messages".into(), with_arguments_as_text(fitted));
        }
        Ok(())
    }

    /// The server converts Anthropic's messages for the template by itself, so the only possible rewrite is to move the
    /// system messages.
    fn prepare_anthropic(&self, request: &mut RequestBody) -> Result<(), Rejection> {
        if request.get("cache_salt").is_some_and(|salt| !salt.is_null()) {
            let cause = "cannot be sent on this route, where this runtime's server may ignore it";
            return Err(invalid_field("cache_salt", cause).hint("use /v1/chat/completions"));
        }
        if self.is_written_whole(request)? {
            return Ok(());
        }
        move_system_messages_first(request);
        if self.is_written_whole(request)? {
            return Ok(());
        }
        let cause = "has a message that this model's chat template would leave out or refuse";
        Err(invalid_field("messages", cause)
            .hint("use /v1/chat/completions, where the chat is fitted to the template"))
    }

    /// Whether the template renders the chat as it is, without leaving out a message. It fails for a malformed request,
    /// and for one that spells a special token.
    fn is_written_whole(&self, request: &RequestBody) -> Result<bool, Rejection> {
        // Only the fields that make up the prompt are parsed, since the server may know others that our parser refuses.
        let mut prompt_fields = request.clone();
        prompt_fields.retain(|key, _| ["model", "system", "messages", "tools"].contains(&key.as_str()));
        let parsed = anthropic::request::parse(exact_json::to_string(&prompt_fields.into()).as_bytes())?;
        let PromptInput::Chat(chat) = &parsed.input else { return Ok(true) };
        Ok(self.prompt_builder.messages_for_vendor(chat, &parsed.prefill)? == chat.messages)
    }
}

/// Converts a message as the server does for the template, with `separator` between its parts. Unlike the embedded
/// runtime's parser, this keeps all fields, because the server may know more of them.
fn as_template_sees(sent: &Value, separator: &str, knows_developer: bool) -> Result<Value, Rejection> {
    let mut message =
        sent.as_object().cloned().ok_or_else(|| invalid_field("messages", "must hold objects"))?;
    message.retain(|key, value| !(value.is_null() || (key == "tool_calls" && *value == json!([]))));
    if sent["role"] == "developer" && !knows_developer {
        message.insert("role".into(), "system".into());
    }
    let content = match &sent["content"] {
        Value::Null => String::new(),
        content => {
            texts_of(content).ok_or_else(|| invalid_field("messages", "can only hold text"))?.join(separator)
        }
    };
    message.insert("content".into(), content.into());
    if let Some(calls) = message.get_mut("tool_calls") {
        let objects = serde_json::from_value(calls.take());
        *calls =
            parse_calls(objects.map_err(|_| invalid_field("messages", "must have objects as `tool_calls`"))?);
    }
    Ok(message.into())
}

/// The texts of a message's content, or `None` unless that is a text or a list of text parts.
fn texts_of(content: &Value) -> Option<Vec<&str>> {
    match content {
        Value::String(text) => Some(vec![text]),
        Value::Array(parts) => parts.iter().map(|part| part.get("text").unwrap_or(part).as_str()).collect(),
        _ => None,
    }
}

/// Writes each call's arguments as JSON in a string again, as OpenAI's format has them.
fn with_arguments_as_text(mut messages: Value) -> Value {
    for message in messages.as_array_mut().into_iter().flatten() {
        for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some(arguments) = call.pointer_mut("/function/arguments")
                && !arguments.is_string()
            {
                *arguments = exact_json::to_string(arguments).into();
            }
        }
    }
    messages
}

fn move_system_messages_first(request: &mut RequestBody) {
    let turns = request["messages"].as_array().cloned().unwrap_or_default();
    let (system, others): (Vec<Value>, Vec<Value>) =
        turns.into_iter().partition(|turn| turn["role"] == "system");
    let contents = request.get("system").into_iter().chain(system.iter().map(|turn| &turn["content"]));
    let texts: Vec<&str> = contents.filter_map(texts_of).flatten().collect();
    if !texts.is_empty() {
        let joined = texts.join("\n");
        request.insert("system".into(), joined.into());
    }
    request.insert("messages".into(), others.into());
}
