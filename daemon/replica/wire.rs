//! OpenAI's replies.

use enginery_runtime::Load;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::http::Rejection;

#[derive(Clone, Serialize, JsonSchema)]
pub struct Health {
    status: &'static str,
}

impl Health {
    pub const OK: Self = Self { status: "ok" };
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Models {
    object: String,
    pub data: Vec<Model>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Model {
    /// A job's name or alias.
    pub id: String,
    /// The job's name.
    pub root: String,
    object: String,
    /// When the engine passed the gate, in seconds since 1970.
    created: u64,
    owned_by: String,
    engine: String,
    /// The most tokens of prompt plus reply.
    max_model_len: usize,
}

impl Model {
    pub fn new(name: &str, job: &str, engine: &str, load: Load, gated_at: Option<&str>) -> Self {
        let gated = gated_at
            .and_then(|at| humantime::parse_rfc3339(at).ok()?.duration_since(std::time::UNIX_EPOCH).ok());
        Self {
            id: name.into(),
            root: job.into(),
            object: "model".into(),
            created: gated.unwrap_or_default().as_secs(),
            owned_by: "enginery".into(),
            engine: engine.into(),
            max_model_len: load.sequence_length,
        }
    }
}

impl Models {
    pub fn new(data: Vec<Model>) -> Self {
        Self { object: "list".into(), data }
    }

    pub fn named(&self, name: &str) -> Result<Model, Rejection> {
        self.data.iter().find(|model| model.id == name).cloned().ok_or_else(|| {
            let names: Vec<String> = self.data.iter().map(|model| model.id.clone()).collect();
            Rejection::unknown("model", name, &names).param("model")
        })
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Tokens {
    pub tokens: Vec<u32>,
    pub count: usize,
    pub max_model_len: usize,
}

/// A whole reply, or one chunk of a stream.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Completion {
    pub id: String,
    pub object: String,
    pub created: i64,
    pub model: String,
    /// The id of the engine that replied.
    pub system_fingerprint: String,
    pub choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Choice {
    pub index: usize,
    #[serde(flatten)]
    pub said: Said,
    /// Always null.
    pub logprobs: Option<()>,
    /// `stop` or `length`; null in all but a stream's last choice.
    pub finish_reason: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Said {
    /// In a plain completion.
    Text(String),
    /// In a whole chat reply.
    Message(Words),
    /// In a streamed chat reply.
    Delta(Words),
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Words {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub total_tokens: usize,
}
