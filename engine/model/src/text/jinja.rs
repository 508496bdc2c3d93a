//! Compiles and runs a chat template in this process.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::LazyLock;

use minijinja::Environment;
use serde::{Deserialize, Serialize};

use super::chat::{Chat, TemplateDate};
use super::python::{self, MAX_TEXT_BYTES, Operators};
use super::template_files::TOOL_USE;
use crate::Problem;
use crate::files::CHAT_TEMPLATE;

/// The hint for an error that lies in the template itself.
pub const HINT: &str = "correct it, or name another in the spec's `model.chat_template`";
const MAX_SOURCE_BYTES: usize = 1 << 20;

/// All that a template is compiled from.
#[derive(Clone, Serialize, Deserialize)]
pub struct TemplateDefinition {
    pub source: String,
    /// The source of a separate template for chats with tools.
    pub for_tools: Option<String>,
    /// The special tokens that the template may write, by names such as `bos_token`.
    pub named: BTreeMap<String, String>,
}

/// A compiled template.
pub type RenderFn = Box<dyn Fn(&Chat, TemplateDate) -> Result<String, Problem> + Send + Sync>;

/// A definition's templates, ready to run.
struct Compiled {
    environment: Environment<'static>,
    /// Why the template for tools cannot be read. That must not keep a model from chats without tools.
    tools_error: Option<Problem>,
}

pub fn compile(definition: &TemplateDefinition) -> Result<RenderFn, Problem> {
    let TemplateDefinition { source, for_tools, .. } = definition;
    if source.len().max(for_tools.as_ref().map_or(0, String::len)) > MAX_SOURCE_BYTES {
        return Err(unreadable("it is larger than the limit of 1 MiB"));
    }
    let native = Compiled::new(definition, Operators::Native)?;
    // Only a request with an integer past 128 bits needs exact operators, so they are compiled on first use.
    let definition = definition.clone();
    let exact = LazyLock::new(move || Compiled::new(&definition, Operators::Exact));
    Ok(Box::new(move |chat, date| {
        let mut inputs = [&chat.messages, &chat.tools].into_iter().chain(chat.variables.values());
        if inputs.any(python::has_big_integer) {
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
    fn new(definition: &TemplateDefinition, operators: Operators) -> Result<Self, Problem> {
        let mut environment = python::environment().map_err(unreadable)?;
        for (name, token) in &definition.named {
            environment.add_global(name.clone(), token.clone());
        }
        let mut add = |name: &'static str, source: &str| {
            let source = python::rewrite_source(source, operators).map_err(unreadable)?;
            environment.add_template_owned(name, source).map_err(unreadable)
        };
        add(CHAT_TEMPLATE, &definition.source)?;
        let tools_error = definition.for_tools.as_ref().and_then(|source| add(TOOL_USE, source).err());
        Ok(Self { environment, tools_error })
    }

    fn render(&self, chat: &Chat, date: TemplateDate) -> Result<String, Problem> {
        if let Some(error) = &self.tools_error
            && !chat.tools.is_null()
        {
            return Err(error.clone());
        }
        render(self.environment.clone(), chat, date).map_err(|cause| {
            Problem::new(
                format!("the chat template refused the messages: {cause}"),
                "check the roles and their order, or name another template in `model.chat_template`",
            )
        })
    }
}

fn render(mut environment: Environment, chat: &Chat, date: TemplateDate) -> Result<String, minijinja::Error> {
    let now = match date {
        TemplateDate::Today => jiff::Zoned::now().datetime(),
        TemplateDate::Fixed => jiff::civil::date(2025, 1, 15).at(12, 0, 0, 0),
    };
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, now).map_err(|cause| python::invalid(cause.to_string()))
    });
    let mut context = BTreeMap::from([
        ("messages", python::template_value(&chat.messages)?),
        ("add_generation_prompt", chat.generation_prompt.into()),
        ("tools", python::template_value(&chat.tools)?),
        ("documents", python::template_value(&serde_json::Value::Null)?),
    ]);
    for (name, value) in &chat.variables {
        context.insert(name, python::template_value(value)?);
    }
    let template = match environment.get_template(TOOL_USE) {
        Ok(template) if !chat.tools.is_null() => template,
        _ => environment.get_template(CHAT_TEMPLATE)?,
    };
    let text = template.render(minijinja::Value::from_pairs(context))?;
    if text.len() > MAX_TEXT_BYTES { Err(python::too_long()) } else { Ok(text) }
}
