//! Parses OpenAI's requests.

use std::sync::LazyLock;

use enginery_base::http::Rejection;
use enginery_runtime::{Generation, Request};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{ADVISORY_FIELDS, messages, unsupported};
use crate::cache_salt::SaltField;
use crate::client_request::{ClientRequest, PromptInput, RawPrompt};
use crate::fields::{Fields, field_names, invalid_field};
use crate::tools::ToolChoice;

const MAX_TOP_LOGPROBS: usize = 20;
/// The limit for the number of prompts times `n`.
const MAX_CHOICES: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Endpoint {
    /// The route is `/v1/chat/completions`.
    Chat,
    /// The route is `/v1/completions`.
    Plain,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text or token ids, or a list of either")]
pub enum PromptField {
    Text(String),
    /// An empty list is read as this, and is refused as an empty prompt.
    Ids(Vec<u32>),
    Texts(Vec<String>),
    Lists(Vec<Vec<u32>>),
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
#[serde(tag = "type", rename_all = "snake_case")]
enum Format {
    Text,
    JsonObject,
    JsonSchema { json_schema: Schema },
}

/// A schema for the answer. It is always enforced, whatever `strict` says.
#[derive(Deserialize, JsonSchema)]
struct Schema {
    schema: Map<String, Value>,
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
    /// No end token comes before this many tokens.
    min_tokens: Option<u32>,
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
struct StreamOptions {
    /// Adds a last chunk with the token counts.
    include_usage: Option<bool>,
    /// With `include_usage`, every chunk has the counts so far.
    continuous_usage_stats: Option<bool>,
    #[serde(rename = "include_obfuscation")]
    _include_obfuscation: Option<bool>,
}

/// Which chunks of a stream have the usage.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StreamUsage {
    Never,
    AtEnd,
    InEveryChunk,
}

pub(crate) struct CompletionRequest {
    pub request: ClientRequest,
    pub stream_usage: StreamUsage,
}

pub(crate) fn parse_completion(
    fields: &mut Fields,
    endpoint: Endpoint,
) -> Result<CompletionRequest, Rejection> {
    static OPTION_KEYS: LazyLock<Vec<String>> = LazyLock::new(field_names::<Options>);
    static GENERATION_KEYS: LazyLock<Vec<String>> = LazyLock::new(field_names::<Generation>);
    let model = fields.take_required("model")?;
    let input = take_input(fields, endpoint)?;
    fields.discard(ADVISORY_FIELDS);
    // On these routes, it only offers the reply to OpenAI's tools for evaluation.
    fields.discard(&["store"]);
    fields.refuse_unless_default(unsupported::ON_BOTH_ROUTES)?;
    // Some clients have no integers, and send `2.0` for a count.
    for key in ["n", "num_beams", "top_logprobs"] {
        if let Some(value) = fields.values.get_mut(key)
            && let Some(number) = value.as_f64()
            && number.fract() == 0.0
        {
            *value = json!(number as i64);
        }
    }
    let options: Options = fields.take_group(&OPTION_KEYS)?;
    let settings: Generation = fields.take_group(&GENERATION_KEYS)?;
    if let PromptInput::Raw(prompts) = &input {
        options.check_prompts(prompts)?;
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
    let stream_usage = match options.stream_options {
        Some(StreamOptions { include_usage: Some(true), continuous_usage_stats: Some(true), .. }) => {
            StreamUsage::InEveryChunk
        }
        Some(StreamOptions { include_usage: Some(true), .. }) => StreamUsage::AtEnd,
        _ => StreamUsage::Never,
    };
    Ok(CompletionRequest { request, stream_usage })
}

pub(crate) fn parse_tokenize(fields: &mut Fields) -> Result<ClientRequest, Rejection> {
    let model = fields.take_required("model")?;
    let endpoint = if fields.values.contains_key("messages") { Endpoint::Chat } else { Endpoint::Plain };
    let input = take_input(fields, endpoint)?;
    if fields.values.contains_key("prompt") {
        return Err(invalid_field("prompt", "cannot be sent with `messages`").hint("send only one of them"));
    }
    // Nothing is cached here, but a client may add its salt to every request.
    fields.take_optional::<SaltField>("cache_salt")?;
    Ok(ClientRequest::new(model, input))
}

fn take_input(fields: &mut Fields, endpoint: Endpoint) -> Result<PromptInput, Rejection> {
    if endpoint == Endpoint::Chat {
        fields.refuse_unless_default(unsupported::IN_CHATS)?;
        return Ok(PromptInput::Chat(messages::take_conversation(fields)?));
    }
    fields.refuse_unless_default(unsupported::IN_PLAIN)?;
    let suffix: String = fields.take_optional("suffix")?.unwrap_or_default();
    let prompts = match fields.take_required("prompt")? {
        PromptField::Text(text) => vec![RawPrompt::with_suffix(text, &suffix)],
        PromptField::Texts(mut texts) if texts.len() == 1 => {
            vec![RawPrompt::with_suffix(texts.remove(0), &suffix)]
        }
        _ if !suffix.is_empty() => return Err(invalid_field("suffix", "needs a `prompt` that is one text")),
        PromptField::Texts(texts) => texts.into_iter().map(RawPrompt::Text).collect(),
        PromptField::Ids(ids) => vec![RawPrompt::Ids(ids)],
        PromptField::Lists(lists) => lists.into_iter().map(RawPrompt::Ids).collect(),
    };
    Ok(PromptInput::Raw(prompts))
}

impl Options {
    fn check_prompts(&self, prompts: &[RawPrompt]) -> Result<(), Rejection> {
        if prompts.len() > 1 && prompts.len().saturating_mul(self.n.unwrap_or(1)) > MAX_CHOICES {
            let cause = format!("may hold so many prompts that they have up to {MAX_CHOICES} replies in all");
            return Err(invalid_field("prompt", &cause).hint("send fewer at a time"));
        }
        if self.echo && matches!(prompts, [RawPrompt::Infill { .. }]) {
            return Err(invalid_field("echo", "cannot be used with `suffix`"));
        }
        Ok(())
    }

    fn runtime_request(&self, settings: Generation) -> Result<Request, Rejection> {
        let mut lengths =
            [self.max_tokens, self.max_completion_tokens, self.max_new_tokens].into_iter().flatten();
        let max_new_tokens = lengths.next();
        if lengths.any(|length| Some(length) != max_new_tokens) {
            let message =
                "`max_tokens`, `max_completion_tokens` and `max_new_tokens` mean the same, but differ";
            return Err(Rejection::invalid(message).param("max_tokens"));
        }
        if self.min_tokens.zip(max_new_tokens).is_some_and(|(min, max)| min > max) {
            return Err(invalid_field("min_tokens", "must not be above `max_tokens`"));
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
            min_new_tokens: self.min_tokens.map(|count| count as usize),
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
        let parsed = match choice["function"]["name"].as_str() {
            Some(name) => Some(ToolChoice::Named(name.into())),
            None => choice.as_str().and_then(ToolChoice::from_mode),
        };
        parsed.ok_or_else(|| {
            invalid_field("tool_choice", "must be `none`, `auto`, `required`, or name a function")
        })
    }
}
