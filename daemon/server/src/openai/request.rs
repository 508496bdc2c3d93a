//! OpenAI's requests.

use std::sync::LazyLock;

use enginery_base::http::Rejection;
use enginery_runtime::{Generation, Request};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::messages;
use crate::ask::{Ask, Input, ToolChoice};
use crate::cache_salt::SaltField;
use crate::fields::{Fields, Only, invalid, keys_of, unsupported};

const MAX_TOP_LOGPROBS: usize = 20;

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text or token ids, or a list that holds one of them")]
pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
    Texts([String; 1]),
    Lists([Vec<u32>; 1]),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text, or a list of texts")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, false or a count")]
enum Logprobs {
    Wanted(bool),
    Likeliest(usize),
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Format {
    Text,
    JsonObject,
    JsonSchema { json_schema: Schema },
}

/// Its `name` and `description` only label it, and it is always `strict`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Schema {
    schema: Map<String, Value>,
    #[serde(rename = "name")]
    _name: Option<String>,
    #[serde(rename = "description")]
    _description: Option<String>,
    #[serde(rename = "strict")]
    _strict: Option<bool>,
}

/// The fields besides those of [`Generation`], and those of them that a request may write in further ways.
#[derive(Deserialize, JsonSchema)]
pub struct Options {
    /// 0 and -1 are off.
    #[schemars(range(min = -1))]
    top_k: Option<i32>,
    /// The longest reply. Without it, the reply may fill the context. With `echo` it may be 0.
    max_tokens: Option<u32>,
    /// Another name for `max_tokens`.
    max_completion_tokens: Option<u32>,
    /// Another name for `max_tokens`.
    max_new_tokens: Option<u32>,
    /// Up to 16 texts that end the reply, and are left out of it.
    stop: Option<Stop>,
    /// Goes on past the model's own end tokens.
    #[serde(default)]
    ignore_eos: bool,
    /// How many replies. Of a beam search, the best.
    #[schemars(range(min = 1, max = 128))]
    n: Option<usize>,
    /// Asks for each token's log-probability. A count also asks for so many of the likeliest in its place.
    logprobs: Option<Logprobs>,
    #[schemars(range(max = 20))]
    top_logprobs: Option<usize>,
    /// Puts the prompt before a plain completion.
    #[serde(default)]
    echo: bool,
    response_format: Option<Format>,
    /// `none`, `auto`, `required`, or `{"type": "function", "function": {"name": NAME}}`.
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    /// Sends the reply as server-sent events.
    #[serde(default)]
    stream: bool,
    stream_options: Option<StreamOptions>,
    /// Written to the server's log, with the reply's id.
    user: Option<String>,
    /// A secret. Only requests with the same one share the prefix cache.
    cache_salt: Option<SaltField>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct StreamOptions {
    /// Adds a last chunk with the token counts.
    include_usage: Option<bool>,
    #[serde(rename = "include_obfuscation")]
    _include_obfuscation: Option<Only<false>>,
}

/// Fields that a route does not support, each with the value at which it asks for nothing.
pub fn idle_fields(is_chat: bool) -> Vec<(&'static str, Value)> {
    let own = if is_chat { ("echo", json!(false)) } else { ("tools", json!([])) };
    vec![("best_of", json!(1)), ("suffix", json!("")), ("store", json!(false)), own]
}

/// Also tells whether a stream is to end with the usage.
pub fn generation(body: &[u8], is_chat: bool) -> Result<(Ask, bool), Rejection> {
    static KEYS: LazyLock<[Vec<String>; 2]> =
        LazyLock::new(|| [keys_of::<Options>(), keys_of::<Generation>()]);
    let mut fields = Fields::parse(body)?;
    let model = fields.take("model")?;
    let input = if is_chat { Input::Chat(messages::chat(&mut fields)?) } else { prompt(&mut fields)? };
    // Some clients have no integers.
    for (_, value) in fields
        .0
        .iter_mut()
        .filter(|(key, _)| ["n", "best_of", "num_beams", "top_logprobs"].contains(&key.as_str()))
    {
        *value = value
            .as_f64()
            .filter(|number| number.fract() == 0.0)
            .map_or(value.take(), |number| json!(number as i64));
    }
    for (key, idle) in idle_fields(is_chat) {
        if fields.0.shift_remove(key).is_some_and(|value| value != idle) {
            let cause = format!("is not supported here, so it can only be {idle}");
            return Err(invalid(key, &cause).code("unsupported_value").hint("leave it out"));
        }
    }
    let (options, settings): (Options, _) = (fields.part(&KEYS[0])?, fields.part(&KEYS[1])?);
    fields.finish(KEYS.iter().flatten())?;
    if options.stream_options.is_some() && !options.stream {
        return Err(invalid("stream_options", "needs `stream: true`"));
    }
    let ask = Ask {
        request: options.request(settings)?,
        tool_choice: options.tool_choice()?,
        format: match options.response_format {
            None | Some(Format::Text) => None,
            Some(Format::JsonObject) => Some(json!({ "type": "object" })),
            Some(Format::JsonSchema { json_schema }) => Some(json_schema.schema.into()),
        },
        is_one_call: options.parallel_tool_calls == Some(false),
        stream: options.stream,
        user: options.user,
        ..Ask::new(model, input)
    };
    Ok((ask, options.stream_options.is_some_and(|options| options.include_usage == Some(true))))
}

pub fn tokenize(body: &[u8]) -> Result<Ask, Rejection> {
    let mut fields = Fields::parse(body)?;
    let (model, is_chat) = (fields.take("model")?, fields.0.contains_key("messages"));
    let input = if is_chat { Input::Chat(messages::chat(&mut fields)?) } else { prompt(&mut fields)? };
    // Nothing is cached here, but a client may add its salt to every request.
    fields.optional::<SaltField>("cache_salt")?;
    fields.0.retain(|key, value| !(key == "add_generation_prompt" && *value == true && is_chat));
    match fields.0.keys().next() {
        Some(key) => Err(unsupported(key, "", &[]).hint("send `model`, and either `prompt` or `messages`")),
        None => Ok(Ask::new(model, input)),
    }
}

fn prompt(fields: &mut Fields) -> Result<Input, Rejection> {
    Ok(match fields.take("prompt")? {
        Prompt::Text(text) | Prompt::Texts([text]) => Input::Text(text),
        Prompt::Ids(ids) | Prompt::Lists([ids]) => Input::Ids(ids),
    })
}

impl Options {
    fn request(&self, settings: Generation) -> Result<Request, Rejection> {
        let mut lengths =
            [self.max_tokens, self.max_completion_tokens, self.max_new_tokens].into_iter().flatten();
        let max_new_tokens = lengths.next();
        if lengths.any(|other| Some(other) != max_new_tokens) {
            let message =
                "`max_tokens`, `max_completion_tokens` and `max_new_tokens` mean the same, but differ";
            return Err(Rejection::invalid(message).param("max_tokens"));
        }
        if self.top_k.is_some_and(|k| k < -1) {
            return Err(invalid("top_k", "must be at least -1"));
        }
        let (key, logprobs) = match (&self.logprobs, self.top_logprobs.unwrap_or(0)) {
            (Some(Logprobs::Wanted(true)), count) => ("top_logprobs", Some(count)),
            (Some(Logprobs::Likeliest(count)), 0) => ("logprobs", Some(*count)),
            (_, 0) => ("", None),
            _ => return Err(invalid("top_logprobs", "needs `logprobs: true`")),
        };
        if logprobs > Some(MAX_TOP_LOGPROBS) {
            return Err(invalid(key, &format!("must be at most {MAX_TOP_LOGPROBS}")));
        }
        let stop = self.stop.as_ref().map(|stop| match stop {
            Stop::One(text) => vec![text.clone()],
            Stop::Many(texts) => texts.clone(),
        });
        Ok(Request {
            settings: Generation {
                top_k: self.top_k.map(|k| k.max(0) as u32),
                max_new_tokens,
                stop,
                ..settings
            },
            ignore_eos: self.ignore_eos,
            choices: self.n,
            echo: self.echo,
            logprobs,
            cache_salt: self.cache_salt.as_ref().map(|salt| salt.0.clone()),
            ..Request::default()
        })
    }

    fn tool_choice(&self) -> Result<ToolChoice, Rejection> {
        let Some(choice) = &self.tool_choice else { return Ok(ToolChoice::Auto) };
        match (choice.as_str(), choice["function"]["name"].as_str()) {
            (Some("none"), _) => Ok(ToolChoice::None),
            (Some("auto"), _) => Ok(ToolChoice::Auto),
            (Some("required"), _) => Ok(ToolChoice::Required),
            (_, Some(name)) => Ok(ToolChoice::Named(name.into())),
            _ => Err(invalid("tool_choice", "must be `none`, `auto`, `required`, or name a function")),
        }
    }
}
