//! Fits a chat in OpenAI's format to the template of a vendor's server.

use enginery_base::http::Rejection;
use enginery_model::exact_json;
use enginery_model::text::Chat;
use serde_json::{Map, Value, json};

use super::body::{RequestBody, messages_of, texts_of};
use crate::fields::invalid_field;
use crate::openai::messages::parse_calls;
use crate::prompt::PromptBuilder;

/// These chats cannot begin the reply for the model.
const NO_PREFILL: &str = "";

/// Checks the chat as the server's template will see it. If the template would leave out or refuse a message, the
/// request's messages are replaced by ones that fit it.
pub fn fit_to_template(request: &mut RequestBody, builder: &PromptBuilder) -> Result<(), Rejection> {
    let mut messages = messages_of(request).to_vec();
    let has_renamed_role = rename_developer_role(&mut messages, builder);
    let chat = Chat {
        messages: to_template_messages(&messages, "\n")?.into(),
        tools: tools_of(request),
        generation_prompt: true,
        variables: template_variables(request),
    };
    // This fails if a message spells a special token.
    let fitted_messages = builder.messages_for_vendor(&chat, NO_PREFILL)?;

    // Some servers hand a message's parts to the template, which may write them with nothing between. Joined like that,
    // they could spell a special token, so that form is checked too.
    let unseparated_chat = chat.with_messages(to_template_messages(&messages, "")?);
    if unseparated_chat.messages != chat.messages {
        builder.messages_for_vendor(&unseparated_chat, NO_PREFILL)?;
    }

    if has_renamed_role || fitted_messages != chat.messages {
        request.insert("messages".into(), with_arguments_as_text(fitted_messages));
    }
    Ok(())
}

/// Turns the role `developer` into `system`, unless the template knows it. Returns whether a message has changed.
fn rename_developer_role(messages: &mut [Value], builder: &PromptBuilder) -> bool {
    // A template that never spells this role cannot treat it specially.
    let template = builder.text.template.as_ref();
    if template.is_some_and(|template| template.source.contains("developer")) {
        return false;
    }
    let mut has_renamed = false;
    for message in messages {
        if message["role"] == "developer" {
            message["role"] = "system".into();
            has_renamed = true;
        }
    }
    has_renamed
}

/// Returns null if the request has no tools, as templates expect.
fn tools_of(request: &RequestBody) -> Value {
    match request.get("tools") {
        Some(tools) if *tools != json!([]) => tools.clone(),
        _ => Value::Null,
    }
}

/// Returns what the server gives to the template besides the messages and the tools.
fn template_variables(request: &RequestBody) -> Map<String, Value> {
    let mut variables = match request.get("chat_template_kwargs") {
        Some(Value::Object(variables)) => variables.clone(),
        _ => Map::new(),
    };
    if let Some(documents) = request.get("documents") {
        variables.insert("documents".into(), documents.clone());
    }
    // The server takes these two from the request's own fields.
    variables.retain(|key, _| key != "messages" && key != "tools");
    variables
}

fn to_template_messages(messages: &[Value], part_separator: &str) -> Result<Vec<Value>, Rejection> {
    messages.iter().map(|message| to_template_message(message, part_separator)).collect()
}

/// Converts a message as the server does for the template: its content becomes one text, and the arguments of its calls
/// become objects.
fn to_template_message(sent: &Value, part_separator: &str) -> Result<Value, Rejection> {
    let Some(mut message) = sent.as_object().cloned() else {
        return Err(invalid_field("messages", "must hold objects"));
    };
    message.retain(|key, value| {
        let is_empty_call_list = key == "tool_calls" && *value == json!([]);
        !value.is_null() && !is_empty_call_list
    });

    let texts = match message.get("content") {
        None => Vec::new(),
        Some(content) => texts_of(content).ok_or_else(|| invalid_field("messages", "can only hold text"))?,
    };
    let content = texts.join(part_separator);
    message.insert("content".into(), content.into());

    if let Some(calls) = message.get_mut("tool_calls") {
        let Ok(call_objects) = serde_json::from_value(calls.take()) else {
            return Err(invalid_field("messages", "must have objects as `tool_calls`"));
        };
        *calls = parse_calls(call_objects).into();
    }
    Ok(message.into())
}

/// Writes each call's arguments as JSON in a string again, as OpenAI's format has them.
fn with_arguments_as_text(mut messages: Value) -> Value {
    for message in messages.as_array_mut().into_iter().flatten() {
        let Some(Value::Array(calls)) = message.get_mut("tool_calls") else { continue };
        for call in calls {
            if let Some(arguments) = call.pointer_mut("/function/arguments")
                && !arguments.is_string()
            {
                *arguments = exact_json::to_string(arguments).into();
            }
        }
    }
    messages
}
