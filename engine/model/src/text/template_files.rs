//! Finds a model's chat templates among its files, and decides how an engine stores them.

use serde_json::{Value, json};

use crate::files::{
    CHAT_TEMPLATE, DEFAULT_TEMPLATE, FOLDED_TEMPLATES, PROCESSOR_TEMPLATES, TOKENIZER_CONFIG, TOOLS_TEMPLATE,
};
use crate::{Files, Result};

const KEY: &str = "chat_template";
/// The names under which a config lists its templates.
const DEFAULT: &str = "default";
pub(super) const TOOL_USE: &str = "tool_use";

/// The sources of the templates that a request can reach. `transformers` uses others only if they are asked for by
/// name.
#[derive(Debug, Clone, PartialEq)]
pub struct TemplateSources {
    pub default: String,
    pub for_tools: Option<String>,
}

impl TemplateSources {
    /// The tokenizer's templates, or else the processor's.
    pub fn find(files: &Files) -> Result<Option<Self>> {
        if let Some(templates) = Self::in_tokenizer_files(files)? {
            return Ok(Some(templates));
        }
        for name in PROCESSOR_TEMPLATES {
            if let Some(templates) = Self::in_json(files, name)? {
                return Ok(Some(templates));
            }
        }
        Ok(None)
    }

    pub(crate) fn in_tokenizer_files(files: &Files) -> Result<Option<Self>> {
        let for_tools = files.text(TOOLS_TEMPLATE)?;
        // Templates in separate files replace all of the config's templates.
        if let Some(default) = files.text(DEFAULT_TEMPLATE)?.or(files.text(CHAT_TEMPLATE)?) {
            return Ok(Some(Self { default, for_tools }));
        }
        let configured = Self::in_json(files, TOKENIZER_CONFIG)?;
        Ok(configured.map(|configured| Self { for_tools: for_tools.or(configured.for_tools), ..configured }))
    }

    /// Reads the key `chat_template`, which is a text, a list of named templates or a map of them.
    pub(crate) fn in_json(files: &Files, name: &str) -> Result<Option<Self>> {
        let value = files.object(name)?.remove(KEY).unwrap_or_default();
        let named = |name: &str| match &value {
            Value::Array(list) => list.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
            map => map[name].as_str(),
        };
        let for_tools = named(TOOL_USE).map(String::from);
        Ok(value.as_str().or(named(DEFAULT)).map(|default| Self { default: default.into(), for_tools }))
    }

    /// Reads the templates in a GGUF's header, whose strings `get` looks up.
    pub fn from_gguf(get: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let default = get("tokenizer.chat_template")?;
        Some(Self { default, for_tools: get("tokenizer.chat_template.tool_use") })
    }
}

/// How an engine stores its templates. An engine has no folder of templates and no processor files, so what those hold
/// goes into its other files.
pub enum StoredTemplates {
    /// The engine's `tokenizer_config.json` already says all that there is.
    Unchanged,
    /// The contents of `chat_template.jinja`.
    File(String),
    /// The value of `chat_template` in `tokenizer_config.json`. A `chat_template.jinja` would hide it.
    Listed(Value),
}

impl StoredTemplates {
    /// `replacement` takes the place of all the templates among `files`.
    pub fn new(files: &Files, replacement: Option<&str>) -> Result<Self> {
        if let Some(source) = replacement {
            return Ok(Self::File(source.into()));
        }
        if !FOLDED_TEMPLATES.iter().any(|name| files.has(name)) {
            return Ok(files.text(CHAT_TEMPLATE)?.map_or(Self::Unchanged, Self::File));
        }
        Ok(match TemplateSources::find(files)? {
            None => Self::Unchanged,
            Some(TemplateSources { default, for_tools: None }) => Self::File(default),
            Some(TemplateSources { default, for_tools: Some(for_tools) }) => Self::Listed(json!([
                { "name": DEFAULT, "template": default },
                { "name": TOOL_USE, "template": for_tools },
            ])),
        })
    }

    /// The contents of `chat_template.jinja`, if the engine is to have one.
    pub fn file(&self) -> Option<String> {
        match self {
            Self::File(source) => Some(source.clone()),
            Self::Unchanged | Self::Listed(_) => None,
        }
    }
}
