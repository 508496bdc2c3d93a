//! The fields that Ollama's two routes for text share.

use enginery_base::http::Rejection;
use enginery_runtime::{Generation, Request};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::cache_salt::SaltField;
use crate::client_request::{ClientRequest, PromptInput};
use crate::conversation::{Effort, Reasoning};
use crate::fields::invalid_field;

#[derive(Default, Deserialize, JsonSchema)]
pub struct SharedFields {
    model: String,
    #[serde(default)]
    options: Options,
    format: Option<Format>,
    think: Option<Think>,
    /// Default: true.
    stream: Option<bool>,
    /// A secret. Only requests with the same one share the prefix cache.
    cache_salt: Option<SaltField>,
}

/// The options for loading a model, such as `num_ctx`, are ignored. The spec has those.
#[derive(Default, Deserialize, JsonSchema)]
#[schemars(rename = "OllamaOptions")]
struct Options {
    /// The longest reply. A negative number sets no limit.
    num_predict: Option<i32>,
    temperature: Option<f32>,
    top_k: Option<i32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    /// -1 stands for a random one.
    seed: Option<i64>,
    stop: Option<Vec<String>>,
    repeat_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    typical_p: Option<f32>,
    mirostat: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected `json`, or a JSON Schema")]
#[schemars(rename = "OllamaFormat")]
enum Format {
    Name(String),
    Schema(Map<String, Value>),
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, false, or an effort such as `high`")]
enum Think {
    Switch(bool),
    Effort(Effort),
}

impl Options {
    fn into_settings(self) -> Result<Generation, Rejection> {
        if self.typical_p.is_some_and(|share| share != 1.0) {
            return Err(invalid_field("options.typical_p", "can only be 1 here").hint("leave it out"));
        }
        if self.mirostat.is_some_and(|version| version != 0) {
            return Err(invalid_field("options.mirostat", "can only be 0 here").hint("leave it out"));
        }
        Ok(Generation {
            max_new_tokens: self.num_predict.filter(|count| *count > 0).map(|count| count as u32),
            temperature: self.temperature,
            top_k: self.top_k.map(|k| k.max(0) as u32),
            top_p: self.top_p,
            min_p: self.min_p,
            seed: self.seed.filter(|seed| *seed != -1),
            stop: self.stop,
            repetition_penalty: self.repeat_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            ..Generation::default()
        })
    }
}

impl SharedFields {
    pub fn reasoning(&self) -> Reasoning {
        match self.think {
            None => Reasoning::default(),
            Some(Think::Switch(is_on)) => Reasoning { is_enabled: Some(is_on), ..Reasoning::default() },
            Some(Think::Effort(effort)) => Reasoning::with_effort(Some(effort)),
        }
    }

    pub fn into_request(self, input: PromptInput) -> Result<ClientRequest, Rejection> {
        let format = match self.format {
            None => None,
            Some(Format::Schema(schema)) => Some(schema.into()),
            Some(Format::Name(name)) => match name.as_str() {
                "" => None,
                "json" => Some(json!({ "type": "object" })),
                _ => return Err(invalid_field("format", "must be `json`, or a JSON Schema")),
            },
        };
        let settings = self.options.into_settings()?;
        Ok(ClientRequest {
            request: Request {
                settings,
                cache_salt: self.cache_salt.map(|salt| salt.0),
                ..Request::default()
            },
            format,
            stream: self.stream != Some(false),
            ..ClientRequest::new(self.model, input)
        })
    }
}
