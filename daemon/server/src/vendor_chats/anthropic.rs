//! Fits a chat in Anthropic's format to the template of a vendor's server.
//!
//! The server converts these messages for the template by itself, so the only possible rewrite is to move the system
//! messages.

use enginery_base::http::Rejection;
use serde_json::Value;

use super::body::{RequestBody, messages_of, texts_of};
use crate::anthropic;
use crate::client_request::PromptInput;
use crate::fields::{Fields, invalid_field};
use crate::prompt::PromptBuilder;

/// The fields that make up the prompt. The server may know others that our parser refuses.
const PROMPT_FIELDS: [&str; 4] = ["model", "system", "messages", "tools"];

pub fn fit_to_template(request: &mut RequestBody, builder: &PromptBuilder) -> Result<(), Rejection> {
    if request.get("cache_salt").is_some_and(|salt| !salt.is_null()) {
        let cause = "cannot be sent on this route, where this runtime's server may ignore it";
        return Err(invalid_field("cache_salt", cause).hint("use /v1/chat/completions"));
    }
    if messages_of(request).iter().any(changes_tools) {
        let cause = "adds or removes a tool, which a model on another runtime cannot follow";
        return Err(invalid_field("messages", cause).hint("list the tools in `tools`"));
    }
    remove_billing_header(request);
    if fits_template(request, builder)? {
        return Ok(());
    }
    move_system_messages_first(request);
    if fits_template(request, builder)? {
        return Ok(());
    }
    let cause = "has a message that this model's chat template would leave out or refuse";
    let hint = "use /v1/chat/completions, where the chat is fitted to the template";
    Err(invalid_field("messages", cause).hint(hint))
}

fn changes_tools(message: &Value) -> bool {
    let mut blocks = message["content"].as_array().into_iter().flatten();
    blocks.any(|block| block["type"] == "tool_addition" || block["type"] == "tool_removal")
}

/// Our parser skips this block, so the server must not get it unchecked.
fn remove_billing_header(request: &mut RequestBody) {
    match request.get_mut("system") {
        Some(Value::Array(blocks)) => {
            blocks.retain(|block| !block["text"].as_str().is_some_and(anthropic::is_billing_header));
        }
        Some(Value::String(text)) if anthropic::is_billing_header(text) => text.clear(),
        _ => {}
    }
}

/// Whether the template renders the chat as it is, without leaving out a message. It fails for a malformed request, and
/// for one that spells a special token.
fn fits_template(request: &RequestBody, builder: &PromptBuilder) -> Result<bool, Rejection> {
    let mut prompt_fields = request.clone();
    prompt_fields.retain(|key, _| PROMPT_FIELDS.contains(&key.as_str()));
    let mut fields = Fields::new(prompt_fields);
    let parsed = anthropic::request::parse(&mut fields)?.request;
    // The server might give the template what our parser has left out, and so has not checked.
    if let Some(name) = fields.ignored.first() {
        let message = format!("`{name}` is not supported for a model on another runtime");
        return Err(Rejection::invalid(message).hint("leave it out"));
    }
    let PromptInput::Chat(conversation) = &parsed.input else { return Ok(true) };
    let chat = conversation.to_chat(builder.text.format());
    let fitted_messages = builder.messages_for_vendor(&chat, &conversation.prefill)?;
    Ok(fitted_messages == chat.messages)
}

/// Takes the system messages out of `messages`, and appends their texts to the field `system`.
fn move_system_messages_first(request: &mut RequestBody) {
    let mut system_texts = request.get("system").and_then(texts_of).unwrap_or_default();
    let mut other_messages = Vec::new();
    for message in messages_of(request) {
        if message["role"] == "system" {
            system_texts.extend(texts_of(&message["content"]).unwrap_or_default());
        } else {
            other_messages.push(message.clone());
        }
    }
    if !system_texts.is_empty() {
        let system = system_texts.join("\n");
        request.insert("system".into(), system.into());
    }
    request.insert("messages".into(), other_messages.into());
}
