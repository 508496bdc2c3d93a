//! Parses OpenAI's requests.

use std::sync::LazyLock;

use enginery_base::http::Rejection;
use enginery_runtime::{Generation, Request};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::messages;
use crate::cache_salt::SaltField;
use crate::client_request::{ClientRequest, PromptInput};
use crate::fields::{Fields, Only, field_names, invalid_field, unsupported_field};
use crate::tools::ToolChoice;

const MAX_TOP_LOGPROBS: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Endpoint {
    /// The route is `/v1/chat/completions`.
    Chat,
    /// The route is `/v1/completions`.
    Plain,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text or token ids, or a list that holds one of them")]
pub enum PromptField {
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

/// A schema for the answer. `name` and `description` are only labels, and the schema is always enforced.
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

/// The fields that [`Generation`] lacks, and those of its fields that a request may write in other ways too.
#[derive(Deserialize, JsonSchema)]
pub struct Options {
    /// Samples among this many of the likeliest tokens; 0 and -1 are off.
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
    /// How many replies to return. A beam search returns its best ones.
    #[schemars(range(min = 1, max = 128))]
    n: Option<usize>,
    /// Asks for each token's log-probability. A count also asks for that many of the likeliest tokens at its position.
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
    /// This is written to the server's log, with the reply's id.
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

/// The fields that a route accepts only at their default values, with those values.
pub fn default_only_fields(is_chat: bool) -> Vec<(&'static str, Value)> {
    let route_specific = if is_chat { ("echo", json!(false)) } else { ("tools", json!([])) };
    vec![("best_of", json!(1)), ("suffix", json!("")), ("store", json!(false)), route_specific]
}

pub(crate) struct CompletionRequest {
    pub request: ClientRequest,
    /// Whether a stream is to end with the usage.
    pub include_usage: bool,
}

pub(crate) fn parse_completion(body: &[u8], endpoint: Endpoint) -> Result<CompletionRequest, Rejection> {
    static OPTION_KEYS: LazyLock<Vec<String>> = LazyLock::new(field_names::<Options>);
    static GENERATION_KEYS: LazyLock<Vec<String>> = LazyLock::new(field_names::<Generation>);
    let mut fields = Fields::parse(body)?;
    let model = fields.take_required("model")?;
    let input = take_input(&mut fields, endpoint)?;
    // Some clients have no integers, and send `2.0` for a count.
    for key in ["n", "best_of", "num_beams", "top_logprobs"] {
        if let Some(value) = fields.0.get_mut(key)
            && let Some(number) = value.as_f64()
            && number.fract() == 0.0
        {
            *value = json!(number as i64);
        }
    }
    for (key, default) in default_only_fields(endpoint == Endpoint::Chat) {
        if fields.0.shift_remove(key).is_some_and(|value| value != default) {
            let cause = format!("is not supported here, so it can only be {default}");
            return Err(invalid_field(key, &cause).code("unsupported_value").hint("leave it out"));
        }
    }
    let options: Options = fields.take_group(&OPTION_KEYS)?;
    let settings: Generation = fields.take_group(&GENERATION_KEYS)?;
    fields.refuse_remaining(OPTION_KEYS.iter().chain(GENERATION_KEYS.iter()))?;
    if options.stream_options.is_some() && !options.stream {
        return Err(invalid_field("stream_options", "needs `stream: true`"));
    }
    let request = ClientRequest {
        request: options.runtime_request(settings)?,
        tool_choice: options.tool_choice()?,
        format: match options.response_format {
            None | Some(Format::Text) => None,
            Some(Format::JsonObject) => Some(json!({ "type": "object" })),
            Some(Format::JsonSchema { json_schema }) => Some(json_schema.schema.into()),
        },
        is_one_call: options.parallel_tool_calls == Some(false),
        stream: options.stream,
        user: options.user,
        ..ClientRequest::new(model, input)
    };
    let include_usage = options.stream_options.is_some_and(|options| options.include_usage == Some(true));
    Ok(CompletionRequest { request, include_usage })
}

pub(crate) fn parse_tokenize(body: &[u8]) -> Result<ClientRequest, Rejection> {
    let mut fields = Fields::parse(body)?;
    let model = fields.take_required("model")?;
    let endpoint = if fields.0.contains_key("messages") { Endpoint::Chat } else { Endpoint::Plain };
    let input = take_input(&mut fields, endpoint)?;
    // Nothing is cached here, but a client may add its salt to every request.
    fields.take_optional::<SaltField>("cache_salt")?;
    if endpoint == Endpoint::Chat && fields.0.get("add_generation_prompt") == Some(&Value::Bool(true)) {
        fields.0.shift_remove("add_generation_prompt");
    }
    match fields.0.keys().next() {
        Some(key) => {
            Err(unsupported_field(key, "", &[]).hint("send `model`, and either `prompt` or `messages`"))
        }
        None => Ok(ClientRequest::new(model, input)),
    }
}

fn take_input(fields: &mut Fields, endpoint: Endpoint) -> Result<PromptInput, Rejection> {
    if endpoint == Endpoint::Chat {
        return Ok(PromptInput::Chat(messages::take_chat(fields)?));
    }
    Ok(match fields.take_required("prompt")? {
        PromptField::Text(text) | PromptField::Texts([text]) => PromptInput::Text(text),
        PromptField::Ids(ids) | PromptField::Lists([ids]) => PromptInput::Ids(ids),
    })
}

impl Options {
    fn runtime_request(&self, settings: Generation) -> Result<Request, Rejection> {
        let mut lengths =
            [self.max_tokens, self.max_completion_tokens, self.max_new_tokens].into_iter().flatten();
        let max_new_tokens = lengths.next();
        if lengths.any(|length| Some(length) != max_new_tokens) {
            let message =
                "`max_tokens`, `max_completion_tokens` and `max_new_tokens` mean the same, but differ";
            return Err(Rejection::invalid(message).param("max_tokens"));
        }
        if self.top_k.is_some_and(|k| k < -1) {
            return Err(invalid_field("top_k", "must be at least -1"));
        }
        let logprobs = self.top_logprob_count()?;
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

    /// How many of the likeliest tokens to list, or `None` if the request asks for no log-probabilities.
    fn top_logprob_count(&self) -> Result<Option<usize>, Rejection> {
        let top_logprobs = self.top_logprobs.unwrap_or(0);
        let (key, count) = match self.logprobs {
            Some(Logprobs::Wanted(true)) => ("top_logprobs", top_logprobs),
            _ if top_logprobs > 0 => return Err(invalid_field("top_logprobs", "needs `logprobs: true`")),
            Some(Logprobs::Likeliest(count)) => ("logprobs", count),
            Some(Logprobs::Wanted(false)) | None => return Ok(None),
        };
        if count > MAX_TOP_LOGPROBS {
            return Err(invalid_field(key, &format!("must be at most {MAX_TOP_LOGPROBS}")));
        }
        Ok(Some(count))
    }

    fn tool_choice(&self) -> Result<ToolChoice, Rejection> {
        let Some(choice) = &self.tool_choice else { return Ok(ToolChoice::Auto) };
        match (choice.as_str(), choice["function"]["name"].as_str()) {
            (Some("none"), _) => Ok(ToolChoice::None),
            (Some("auto"), _) => Ok(ToolChoice::Auto),
            (Some("required"), _) => Ok(ToolChoice::Required),
            (_, Some(name)) => Ok(ToolChoice::Named(name.into())),
            _ => Err(invalid_field("tool_choice", "must be `none`, `auto`, `required`, or name a function")),
        }
    }
}
