//! Compiles and runs a chat template in this process.

use std::fmt::Display;
use std::sync::LazyLock;

use minijinja::Environment;
use serde_json::json;

use super::python::{self, MAX_TEXT_BYTES, Operators, integers};
use super::template::{Chat, Date, Definition, Render, TOOL_USE};
use crate::Problem;
use crate::files::CHAT_TEMPLATE;

/// For a template that is at fault.
pub const HINT: &str = "correct it, or name another in the spec's `model.chat_template`";
const MAX_SOURCE_BYTES: usize = 1 << 20;

/// A definition's templates, ready to run.
struct Compiled {
    environment: Environment<'static>,
    /// Why the template for tools cannot be read. That must not keep a model from chats without tools.
    tools_fault: Option<Problem>,
}

pub fn compile(definition: &Definition) -> Result<Render, Problem> {
    let Definition { source, for_tools, .. } = definition;
    if source.len().max(for_tools.as_ref().map_or(0, String::len)) > MAX_SOURCE_BYTES {
        return Err(unreadable("it is larger than the limit of 1 MiB"));
    }
    let native = Compiled::new(definition, Operators::Native)?;
    // Hardly any request needs this one.
    let definition = definition.clone();
    let exact = LazyLock::new(move || Compiled::new(&definition, Operators::Exact));
    Ok(Box::new(move |chat, date| {
        let mut inputs = [&chat.messages, &chat.tools].into_iter().chain(chat.variables.values());
        if inputs.any(integers::has_long) {
            exact.as_ref().map_err(Problem::clone)?.render(chat, date)
        } else {
            native.render(chat, date)
        }
    }))
}

fn unreadable(cause: impl Display) -> Problem {
    Problem::new(format!("the chat template cannot be read: {cause}"), HINT)
}

impl Compiled {
    fn new(definition: &Definition, operators: Operators) -> Result<Self, Problem> {
        let mut environment = python::environment().map_err(unreadable)?;
        for (name, token) in &definition.named {
            environment.add_global(name.clone(), token.clone());
        }
        let mut add = |name: &'static str, source: &str| {
            let source = python::source(source, operators).map_err(unreadable)?;
            environment.add_template_owned(name, source).map_err(unreadable)
        };
        add(CHAT_TEMPLATE, &definition.source)?;
        let tools_fault = definition.for_tools.as_ref().and_then(|source| add(TOOL_USE, source).err());
        Ok(Self { environment, tools_fault })
    }

    fn render(&self, chat: &Chat, date: Date) -> Result<String, Problem> {
        if let Some(fault) = &self.tools_fault
            && !chat.tools.is_null()
        {
            return Err(fault.clone());
        }
        render(self.environment.clone(), chat, date).map_err(|cause| {
            Problem::new(
                format!("the chat template refused the messages: {cause}"),
                "check the roles and their order, or name another template in `model.chat_template`",
            )
        })
    }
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
        .render(python::numbers::template_value(&context)?)?;
    if text.len() > MAX_TEXT_BYTES { Err(python::too_long()) } else { Ok(text) }
}
