use std::collections::BTreeMap;

use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::python;
use crate::files::{CHAT_TEMPLATE, TOKENIZER_CONFIG};
use crate::{Files, Problem, Result};

/// The name under which a config may list a second template.
const TOOL_USE: &str = "tool_use";
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// Template instructions per rendering; a long chat takes some ten thousand.
const FUEL: u64 = 5_000_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Message {
    pub role: String,
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.into(), content: content.into(), name: None }
    }
}

/// The date that a template's `strftime_now` tells.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Date {
    Today,
    /// Always 15 January 2025, so that a gate's tokens do not change overnight.
    Fixed,
}

/// What a template is given, in the shapes that `transformers` takes.
#[derive(Default)]
pub struct Chat {
    pub messages: Value,
    /// Null, or a list of JSON Schema functions.
    pub tools: Value,
    pub generation_prompt: bool,
    /// Further names for the template, such as `enable_thinking`.
    pub variables: serde_json::Map<String, Value>,
}

/// A chat template, set up as `transformers` sets up Jinja.
pub struct Template {
    pub source: String,
    environment: Environment<'static>,
    tools_fault: Option<Problem>,
    /// The source for a chat with tools.
    pub tools_source: String,
}

impl Template {
    /// `named` are the special tokens that a template may write.
    pub fn load(
        files: &Files,
        replacement: Option<&str>,
        named: &BTreeMap<String, String>,
    ) -> Result<Option<Self>> {
        if let Some(source) = replacement.map(String::from).or(files.text(CHAT_TEMPLATE)?) {
            return Ok(Some(Self::new(source, None, named)?));
        }
        let configured = files.object(TOKENIZER_CONFIG)?.remove("chat_template").unwrap_or_default();
        let listed = |name: &str| {
            configured.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str()
        };
        let source = configured.as_str().or(listed("default"));
        Ok(source.map(|source| Self::new(source.into(), listed(TOOL_USE), named)).transpose()?)
    }

    fn new(
        source: String,
        for_tools: Option<&str>,
        named: &BTreeMap<String, String>,
    ) -> Result<Self, Problem> {
        let unreadable = |cause: &dyn std::fmt::Display| {
            Problem::new(
                format!("the chat template cannot be read: {cause}"),
                "correct it, or name another in the spec's `model.chat_template`",
            )
        };
        if source.len().max(for_tools.map_or(0, str::len)) > MAX_SOURCE_BYTES {
            return Err(unreadable(&"it is larger than the limit of 1 MiB"));
        }
        let mut environment = python::environment().map_err(|cause| unreadable(&cause))?;
        environment.set_fuel(Some(FUEL));
        for (name, token) in named {
            environment.add_global(name.clone(), token.clone());
        }
        environment
            .add_template_owned(CHAT_TEMPLATE, python::source(&source))
            .map_err(|cause| unreadable(&cause))?;
        let tools_source = for_tools.unwrap_or(&source).to_owned();
        // One that cannot be read must not keep a model from chats without tools.
        let for_tools =
            for_tools.map(|source| environment.add_template_owned(TOOL_USE, python::source(source)));
        let tools_fault = for_tools.and_then(Result::err).map(|cause| unreadable(&cause));
        Ok(Self { source, environment, tools_fault, tools_source })
    }

    /// Jinja writes nothing for a misspelt name, and raises no error.
    pub fn drops_messages(&self) -> bool {
        const WORD: &str = "zebrafinch";
        let prompt = self.render(&[Message::new("user", WORD)], true, Date::Fixed);
        prompt.is_ok_and(|prompt| !prompt.to_lowercase().contains(WORD))
    }

    pub fn render(
        &self,
        messages: &[Message],
        generation_prompt: bool,
        date: Date,
    ) -> Result<String, Problem> {
        self.render_chat(&Chat { messages: json!(messages), generation_prompt, ..Chat::default() }, date)
    }

    pub fn render_chat(&self, chat: &Chat, date: Date) -> Result<String, Problem> {
        if let Some(fault) = self.tools_fault.clone().filter(|_| !chat.tools.is_null()) {
            return Err(fault);
        }
        let now = match date {
            Date::Today => jiff::Zoned::now().datetime(),
            Date::Fixed => jiff::civil::date(2025, 1, 15).at(12, 0, 0, 0),
        };
        let mut environment = self.environment.clone();
        environment.add_function("strftime_now", move |format: String| {
            jiff::fmt::strtime::format(format, now)
                .map_err(|cause| minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string()))
        });
        let mut context = json!({
            "messages": chat.messages, "add_generation_prompt": chat.generation_prompt, "tools": chat.tools, "documents": null,
        });
        for (name, value) in &chat.variables {
            context[name] = value.clone();
        }
        let for_tools = environment.get_template(TOOL_USE).ok().filter(|_| !chat.tools.is_null());
        for_tools
            .map_or_else(|| environment.get_template(CHAT_TEMPLATE), Ok)
            .and_then(|template| template.render(Serde(&context)))
            .map_err(|cause| {
                Problem::new(
                    format!("the chat template refused the messages: {cause}"),
                    "check the roles and their order, or name another template in `model.chat_template`",
                )
            })
    }
}
