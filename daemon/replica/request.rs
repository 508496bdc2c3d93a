//! OpenAI's requests. A field takes effect or is refused.

use enginery_model::text;
use enginery_runtime::Generation;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::tools::Tools;
use crate::error::nearest;
use crate::http::Rejection;

const MAX_MESSAGES: usize = 4096;

pub struct Parsed<T> {
    pub model: String,
    pub input: Input,
    pub options: T,
}

pub enum Input {
    Chat(text::Chat),
    Text(String),
}

#[derive(Deserialize, JsonSchema)]
pub struct Message {
    role: Role,
    content: Content,
    /// Passed to the chat template.
    name: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Role {
    System,
    Developer,
    User,
    Assistant,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text, or a list of parts whose `type` is `text`")]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
enum Part {
    Text { text: String },
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text, or a list that holds one text")]
pub enum Prompt {
    Text(String),
    List([String; 1]),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text, or a list of texts")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize, JsonSchema)]
pub struct Options {
    /// 0 is greedy.
    #[schemars(range(min = 0, max = 100))]
    temperature: Option<f32>,
    /// 0 and -1 are off.
    #[schemars(range(min = -1))]
    top_k: Option<i32>,
    #[schemars(range(min = 0, max = 1))]
    top_p: Option<f32>,
    seed: Option<i64>,
    /// The longest reply. Without it, the reply may fill the context.
    #[schemars(range(min = 1))]
    max_tokens: Option<u32>,
    /// Another name for `max_tokens`.
    #[schemars(range(min = 1))]
    max_completion_tokens: Option<u32>,
    /// Another name for `max_tokens`.
    #[schemars(range(min = 1))]
    max_new_tokens: Option<u32>,
    /// Up to 16 texts that end the reply, and are left out of it.
    stop: Option<Stop>,
    /// Tokens that end the reply, besides the model's own end tokens.
    stop_token_ids: Option<Vec<u32>>,
    /// Goes on past the model's own end tokens.
    #[serde(default)]
    pub ignore_eos: bool,
    /// Sends the reply as server-sent events.
    #[serde(default)]
    pub stream: bool,
    stream_options: Option<StreamOptions>,
    /// Written to the server's log, with the reply's id.
    pub user: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct StreamOptions {
    /// Adds a last chunk with the token counts.
    include_usage: Option<bool>,
}

/// Fields that are not supported, each with the value at which it asks for nothing.
pub fn idle_fields() -> Map<String, Value> {
    let Value::Object(fields) = json!({
        "n": 1, "best_of": 1, "num_beams": 1, "echo": false, "suffix": "", "logprobs": false, "top_logprobs": 0,
        "logit_bias": {}, "frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0,
        "tools": [], "tool_choice": "none", "parallel_tool_calls": false, "response_format": { "type": "text" }, "store": false,
    }) else {
        unreachable!("it is written as an object");
    };
    fields
}

impl Options {
    pub fn generation(&self) -> Result<Generation, Rejection> {
        let mut lengths =
            [self.max_tokens, self.max_completion_tokens, self.max_new_tokens].into_iter().flatten();
        let max_new_tokens = lengths.next();
        if lengths.any(|other| Some(other) != max_new_tokens) {
            let message =
                "`max_tokens`, `max_completion_tokens` and `max_new_tokens` mean the same, but differ";
            return Err(Rejection::invalid(message).param("max_tokens"));
        }
        if self.top_k.is_some_and(|k| k < -1) {
            return Err(Rejection::invalid("`top_k` must be at least -1").param("top_k"));
        }
        if self.stream_options.is_some() && !self.stream {
            return Err(Rejection::invalid("`stream_options` needs `stream: true`").param("stream_options"));
        }
        Ok(Generation {
            temperature: self.temperature,
            top_k: self.top_k.map(|k| k.max(0) as u32),
            top_p: self.top_p,
            seed: self.seed,
            max_new_tokens,
            stop: self.stop.as_ref().map(|stop| match stop {
                Stop::One(text) => vec![text.clone()],
                Stop::Many(texts) => texts.clone(),
            }),
            stop_token_ids: self.stop_token_ids.clone(),
        })
    }

    pub fn includes_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }
}

pub fn chat(body: &[u8]) -> Result<Parsed<Options>, Rejection> {
    let mut fields = Fields::parse(body)?;
    Ok(Parsed {
        model: fields.take("model")?,
        input: Input::Chat(fields.messages()?),
        options: fields.options()?,
    })
}

pub fn completion(body: &[u8]) -> Result<Parsed<Options>, Rejection> {
    let mut fields = Fields::parse(body)?;
    Ok(Parsed { model: fields.take("model")?, input: fields.prompt()?, options: fields.options()? })
}

pub fn tokenize(body: &[u8]) -> Result<Parsed<()>, Rejection> {
    let mut fields = Fields::parse(body)?;
    let model = fields.take("model")?;
    let input = if fields.0.contains_key("messages") {
        let tools = Tools::take(&mut fields.0)?;
        Input::Chat(tools.restore(fields.messages()?))
    } else {
        fields.prompt()?
    };
    fields.0.retain(|key, value| {
        !(key == "add_generation_prompt" && *value == true && matches!(input, Input::Chat(_)))
    });
    match fields.0.keys().next() {
        Some(key) => Err(unsupported(key, "", &[]).hint("send `model`, and either `prompt` or `messages`")),
        None => Ok(Parsed { model, input, options: () }),
    }
}

pub(super) struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self, Rejection> {
        let mut fields: Map<String, Value> = serde_json::from_slice(body)
            .map_err(|cause| Rejection::invalid(format!("the body is not a JSON object: {cause}")))?;
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<T, Rejection> {
        let missing = || Rejection::invalid(format!("`{key}` is missing")).param(key);
        typed(self.0.shift_remove(key).ok_or_else(missing)?, key)
    }

    fn prompt(&mut self) -> Result<Input, Rejection> {
        let (Prompt::Text(text) | Prompt::List([text])) = self.take("prompt")?;
        Ok(Input::Text(text))
    }

    fn messages(&mut self) -> Result<text::Chat, Rejection> {
        let all: Vec<Map<String, Value>> = self.take("messages")?;
        if !(1..=MAX_MESSAGES).contains(&all.len()) {
            return Err(Rejection::invalid(format!("`messages` must hold 1 to {MAX_MESSAGES} messages"))
                .param("messages"));
        }
        let messages = all.into_iter().enumerate().map(|(index, mut fields)| {
            // Clients send a reply back as they got it, with their library's empty fields.
            fields.retain(|key, value| key == "content" || !(value.is_null() || *value == json!([])));
            let (path, known) = (format!("messages[{index}]"), ["role", "content", "name"]);
            if let Some(key) = fields.keys().find(|key| !known.contains(&key.as_str())) {
                return Err(unsupported(key, &format!("{path}."), &known));
            }
            let Message { role, content, name } = typed(fields.into(), &path)?;
            let role = match role {
                Role::System | Role::Developer => "system",
                Role::User => "user",
                Role::Assistant => "assistant",
            };
            let content = match content {
                Content::Text(text) => text,
                Content::Parts(parts) => {
                    parts.into_iter().map(|Part::Text { text }| text).collect::<Vec<_>>().join("\n")
                }
            };
            Ok(text::Message { role: role.into(), content, name })
        });
        Ok(text::Chat {
            messages: json!(messages.collect::<Result<Vec<_>, _>>()?),
            tools: Value::Null,
            generation_prompt: true,
        })
    }

    fn options(mut self) -> Result<Options, Rejection> {
        static SCHEMA: std::sync::LazyLock<Value> =
            std::sync::LazyLock::new(|| schemars::schema_for!(Options).to_value());
        // Tools are refused, and without any these two choose nothing.
        self.0.retain(|key, value| {
            !(key == "parallel_tool_calls" && value.is_boolean() || key == "tool_choice" && *value == "auto")
        });
        for (key, idle) in idle_fields() {
            let Some(value) = self.0.shift_remove(&key) else { continue };
            if value != idle && (idle.as_f64().is_none() || value.as_f64() != idle.as_f64()) {
                let rejection =
                    Rejection::invalid(format!("`{key}` is not supported, so it can only be {idle}"));
                return Err(rejection.param(key).code("unsupported_value").hint("leave it out"));
            }
        }
        let known: Vec<&str> =
            SCHEMA["properties"].as_object().into_iter().flat_map(Map::keys).map(String::as_str).collect();
        match self.0.keys().find(|key| !known.contains(&key.as_str())) {
            Some(key) => Err(unsupported(key, "", &known)),
            None => typed(self.0.into(), ""),
        }
    }
}

pub(super) fn unsupported(key: &str, within: &str, known: &[&str]) -> Rejection {
    let hint = nearest(key, known.iter().copied())
        .map_or("leave it out".into(), |word| format!("did you mean `{word}`?"));
    let path = format!("{within}{}", &key[..key.floor_char_boundary(100)]);
    Rejection::invalid(format!("the field `{path}` is not supported"))
        .param(path)
        .code("unsupported_parameter")
        .hint(hint)
}

pub(super) fn typed<T: DeserializeOwned>(value: Value, within: &str) -> Result<T, Rejection> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = format!("{within}.{}", error.path()).replace(".[", "[").trim_matches('.').to_owned();
        let cause = error.inner().to_string();
        Rejection::invalid(format!("`{path}`: {}", &cause[..cause.floor_char_boundary(300)])).param(path)
    })
}
