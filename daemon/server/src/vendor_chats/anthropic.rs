//! Fits a chat in Anthropic's format to the template of a vendor's server.
//!
//! The server converts these messages for the template by itself, so the only possible rewrite is to move the system
//! messages.

use enginery_base::http::Rejection;
use enginery_model::exact_json;

use super::body::{RequestBody, messages_of, texts_of};
use crate::anthropic;
use crate::client_request::PromptInput;
use crate::fields::invalid_field;
use crate::prompt::PromptBuilder;

/// The fields that make up the prompt. The server may know others that our parser refuses.
const PROMPT_FIELDS: [&str; 4] = ["model", "system", "messages", "tools"];

pub fn fit_to_template(request: &mut RequestBody, builder: &PromptBuilder) -> Result<(), Rejection> {
    if request.get("cache_salt").is_some_and(|salt| !salt.is_null()) {
        let cause = "cannot be sent on this route, where this runtime's server may ignore it";
        return Err(invalid_field("cache_salt", cause).hint("use /v1/chat/completions"));
    }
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

/// Whether the template renders the chat as it is, without leaving out a message. It fails for a malformed request, and
/// for one that spells a special token.
fn fits_template(request: &RequestBody, builder: &PromptBuilder) -> Result<bool, Rejection> {
    let mut prompt_fields = request.clone();
    prompt_fields.retain(|key, _| PROMPT_FIELDS.contains(&key.as_str()));
    let body = exact_json::to_string(&prompt_fields.into());
    let parsed = anthropic::request::parse(body.as_bytes())?;
    let PromptInput::Chat(chat) = &parsed.input else { return Ok(true) };
    let fitted_messages = builder.messages_for_vendor(chat, &parsed.prefill)?;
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
