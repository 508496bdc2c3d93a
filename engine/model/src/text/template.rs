use std::collections::BTreeMap;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Templates, jinja};
use crate::{Files, Problem, Result};

/// The name under which a config may list a second template.
pub(super) const TOOL_USE: &str = "tool_use";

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
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Date {
    Today,
    /// Always 15 January 2025, so that a gate's tokens do not change overnight.
    Fixed,
}

/// What a template is given, in the shapes that `transformers` takes.
#[derive(Default, Serialize, Deserialize)]
pub struct Chat {
    pub messages: Value,
    /// Null, or a list of JSON Schema functions.
    pub tools: Value,
    pub generation_prompt: bool,
    /// Further names for the template, such as `enable_thinking`.
    pub variables: serde_json::Map<String, Value>,
}

/// All that a template is compiled from.
#[derive(Clone, Serialize, Deserialize)]
pub struct Definition {
    pub source: String,
    pub for_tools: Option<String>,
    /// The special tokens that it may write.
    pub named: BTreeMap<String, String>,
}

pub type Render = Box<dyn Fn(&Chat, Date) -> Result<String, Problem> + Send + Sync>;

/// Set by a process that must run no template itself, to what takes the place of [`jinja::compile`].
pub static COMPILER: OnceLock<fn(&Definition) -> Result<Render>> = OnceLock::new();

/// A chat template, set up as `transformers` sets up Jinja.
pub struct Template {
    pub source: String,
    render: Render,
    /// The source for a chat with tools.
    pub tools_source: String,
    /// The special tokens that it may write.
    pub(super) named: BTreeMap<String, String>,
}

impl Template {
    /// `named` are the special tokens that a template may write.
    pub fn load(
        files: &Files,
        replacement: Option<&str>,
        named: &BTreeMap<String, String>,
    ) -> Result<Option<Self>> {
        let templates = match replacement {
            Some(source) => Some(Templates { default: source.into(), for_tools: None }),
            None => Templates::find(files)?,
        };
        templates.map(|templates| Self::new(templates, named)).transpose()
    }

    pub(super) fn new(templates: Templates, named: &BTreeMap<String, String>) -> Result<Self> {
        let definition =
            Definition { source: templates.default, for_tools: templates.for_tools, named: named.clone() };
        let render = match COMPILER.get() {
            Some(compile) => compile(&definition)?,
            None => jinja::compile(&definition)?,
        };
        let Definition { source, for_tools, named } = definition;
        Ok(Self { tools_source: for_tools.unwrap_or_else(|| source.clone()), source, render, named })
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
        (self.render)(chat, date)
    }
}
