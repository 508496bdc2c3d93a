//! A model's chat template, compiled and ready to render.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use serde_json::json;

use super::chat::{Chat, Message, TemplateDate};
use super::jinja::{self, RenderFn, TemplateDefinition};
use super::template_files::TemplateSources;
use crate::{Files, Problem, Result};

/// A process that must not run templates itself sets this to a replacement for [`jinja::compile`].
pub static COMPILER: OnceLock<fn(&TemplateDefinition) -> Result<RenderFn>> = OnceLock::new();

/// A chat template, set up as `transformers` sets up Jinja.
pub struct Template {
    pub source: String,
    render: RenderFn,
    /// The source for a chat with tools. Most often it equals `source`.
    pub tools_source: String,
    /// The special tokens that the template may write.
    pub(super) named: BTreeMap<String, String>,
}

impl Template {
    /// Compiles `replacement`, or else the templates among `files`. `named` are the special tokens that a template
    /// may write.
    pub fn load(
        files: &Files,
        replacement: Option<&str>,
        named: &BTreeMap<String, String>,
    ) -> Result<Option<Self>> {
        let templates = match replacement {
            Some(source) => Some(TemplateSources { default: source.into(), for_tools: None }),
            None => TemplateSources::find(files)?,
        };
        templates.map(|templates| Self::new(templates, named)).transpose()
    }

    pub(super) fn new(templates: TemplateSources, named: &BTreeMap<String, String>) -> Result<Self> {
        let definition = TemplateDefinition {
            source: templates.default,
            for_tools: templates.for_tools,
            named: named.clone(),
        };
        let render = match COMPILER.get() {
            Some(compile) => compile(&definition)?,
            None => jinja::compile(&definition)?,
        };
        let TemplateDefinition { source, for_tools, named } = definition;
        Ok(Self { tools_source: for_tools.unwrap_or_else(|| source.clone()), source, render, named })
    }

    /// Whether a user's message does not reach the prompt. Jinja writes nothing for a misspelt name, and raises no
    /// error.
    pub fn drops_messages(&self) -> bool {
        const RARE_WORD: &str = "zebrafinch";
        let prompt = self.render(&[Message::new("user", RARE_WORD)], true, TemplateDate::Fixed);
        prompt.is_ok_and(|prompt| !prompt.to_lowercase().contains(RARE_WORD))
    }

    pub fn render(
        &self,
        messages: &[Message],
        generation_prompt: bool,
        date: TemplateDate,
    ) -> Result<String, Problem> {
        self.render_chat(&Chat { messages: json!(messages), generation_prompt, ..Chat::default() }, date)
    }

    pub fn render_chat(&self, chat: &Chat, date: TemplateDate) -> Result<String, Problem> {
        (self.render)(chat, date)
    }
}
