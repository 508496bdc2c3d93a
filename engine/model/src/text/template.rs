use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Tokenizer;
use crate::files::{CHAT_TEMPLATE, TOKENIZER_CONFIG};
use crate::{Files, Problem, Result};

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

/// A chat template, set up as `transformers` sets up Jinja.
pub struct Template {
    pub source: String,
    environment: Environment<'static>,
}

impl Template {
    pub(super) fn load(
        files: &Files,
        replacement: Option<&str>,
        tokenizer: &Tokenizer,
    ) -> Result<Option<Self>> {
        let source = match replacement.map(String::from).or(files.text(CHAT_TEMPLATE)?) {
            Some(source) => Some(source),
            None => configured(files.object(TOKENIZER_CONFIG)?.get("chat_template")),
        };
        Ok(source.map(|source| Self::new(source, tokenizer)).transpose()?)
    }

    fn new(source: String, tokenizer: &Tokenizer) -> Result<Self, Problem> {
        let unreadable = |cause: &dyn std::fmt::Display| {
            Problem::new(
                format!("the chat template cannot be read: {cause}"),
                "correct it, or name another in the spec's `model.chat_template`",
            )
        };
        if source.len() > MAX_SOURCE_BYTES {
            return Err(unreadable(&"it is larger than the limit of 1 MiB"));
        }
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(|cause| unreadable(&cause))?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| -> Result<String, minijinja::Error> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_filter("tojson", super::tojson::tojson);
        for (name, token) in &tokenizer.named {
            environment.add_global(name.clone(), token.clone());
        }
        // Jinja reads every kind of line end as a newline.
        let unix_source = source.replace("\r\n", "\n");
        environment.add_template_owned(CHAT_TEMPLATE, unix_source).map_err(|cause| unreadable(&cause))?;
        Ok(Self { source, environment })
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
        let now = match date {
            Date::Today => jiff::Zoned::now().datetime(),
            Date::Fixed => jiff::civil::date(2025, 1, 15).at(12, 0, 0, 0),
        };
        let mut environment = self.environment.clone();
        environment.add_function("strftime_now", move |format: String| {
            jiff::fmt::strtime::format(format, now)
                .map_err(|cause| minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string()))
        });
        let context = json!({
            "messages": messages, "add_generation_prompt": generation_prompt, "tools": null, "documents": null,
        });
        environment.get_template(CHAT_TEMPLATE).and_then(|template| template.render(Serde(&context))).map_err(
            |cause| {
                Problem::new(
                    format!("the chat template refused the messages: {cause}"),
                    "check the roles and their order, or name another template in `model.chat_template`",
                )
            },
        )
    }
}

/// One template, or the one named `default` in a list.
fn configured(value: Option<&Value>) -> Option<String> {
    let template = match value? {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == "default")?["template"],
        single => single,
    };
    template.as_str().map(String::from)
}
