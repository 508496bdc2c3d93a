//! Compiles and runs a chat template in this process.

use minijinja::Environment;
use serde_json::json;

use super::python::{self, MAX_TEXT_BYTES};
use super::template::{Chat, Date, Definition, Render, TOOL_USE};
use crate::Problem;
use crate::files::CHAT_TEMPLATE;

/// For a template that is at fault.
pub const HINT: &str = "correct it, or name another in the spec's `model.chat_template`";
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// Template instructions per rendering; a long chat takes some ten thousand.
const FUEL: u64 = 5_000_000;

pub fn compile(Definition { source, for_tools, named }: &Definition) -> Result<Render, Problem> {
    let unreadable = |cause: &dyn std::fmt::Display| {
        Problem::new(format!("the chat template cannot be read: {cause}"), HINT)
    };
    if source.len().max(for_tools.as_ref().map_or(0, String::len)) > MAX_SOURCE_BYTES {
        return Err(unreadable(&"it is larger than the limit of 1 MiB"));
    }
    let mut environment = python::environment().map_err(|cause| unreadable(&cause))?;
    environment.set_fuel(Some(FUEL));
    for (name, token) in named {
        environment.add_global(name.clone(), token.clone());
    }
    environment
        .add_template_owned(CHAT_TEMPLATE, python::source(source))
        .map_err(|cause| unreadable(&cause))?;
    // One that cannot be read must not keep a model from chats without tools.
    let for_tools =
        for_tools.as_ref().map(|source| environment.add_template_owned(TOOL_USE, python::source(source)));
    let tools_fault = for_tools.and_then(Result::err).map(|cause| unreadable(&cause));
    Ok(Box::new(move |chat, date| match tools_fault.clone().filter(|_| !chat.tools.is_null()) {
        Some(fault) => Err(fault),
        None => render(environment.clone(), chat, date).map_err(|cause| {
            Problem::new(
                format!("the chat template refused the messages: {cause}"),
                "check the roles and their order, or name another template in `model.chat_template`",
            )
        }),
    }))
}

fn render(mut environment: Environment, chat: &Chat, date: Date) -> Result<String, minijinja::Error> {
    let now = match date {
        Date::Today => jiff::Zoned::now().datetime(),
        Date::Fixed => jiff::civil::date(2025, 1, 15).at(12, 0, 0, 0),
    };
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, now).map_err(|cause| python::invalid(cause.to_string()))
    });
    let mut context = json!({
        "messages": chat.messages, "add_generation_prompt": chat.generation_prompt, "tools": chat.tools, "documents": null,
    });
    for (name, value) in &chat.variables {
        context[name] = value.clone();
    }
    let for_tools = environment.get_template(TOOL_USE).ok().filter(|_| !chat.tools.is_null());
    let text = for_tools
        .map_or_else(|| environment.get_template(CHAT_TEMPLATE), Ok)?
        .render(python::numbers::template_value(&context))?;
    if text.len() > MAX_TEXT_BYTES { Err(python::too_long()) } else { Ok(text) }
}
