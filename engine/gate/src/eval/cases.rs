//! The inputs of the check `eval`: the user's cases, how they are scored, and the release to compare with.

use std::path::PathBuf;

use enginery_model::Problem;
use enginery_model::text::{ChatEncoder, Message, TemplateDate, TextProcessor};
use enginery_runtime::KvCache;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Metric {
    Loss,
    Exact,
    Contains,
}

/// One line of `validate.eval.file`. It has one of `chat`, `messages` and `prompt`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    pub id: String,
    pub chat: Option<String>,
    pub messages: Option<Vec<Message>>,
    pub prompt: Option<String>,
    pub expected: String,
}

impl Case {
    /// Returns the ids of the prompt, and those of `expected`. The second are empty unless the metric is the loss.
    pub fn encode(
        &self,
        encoder: &ChatEncoder<&TextProcessor>,
        metric: Metric,
    ) -> Result<(Vec<u32>, Vec<u32>), Problem> {
        let tokenizer = &encoder.text().tokenizer;
        let prompt = if let Some(question) = &self.chat {
            encoder.served_ids(&[Message::new("user", question)], TemplateDate::Fixed)?
        } else if let Some(messages) = &self.messages {
            encoder.served_ids(messages, TemplateDate::Fixed)?
        } else {
            tokenizer.encode_prompt(self.prompt.as_deref().unwrap_or_default())?
        };
        let expected = if metric == Metric::Loss { tokenizer.encode(&self.expected)? } else { Vec::new() };
        Ok((prompt, expected))
    }
}

/// The spec's `validate.eval`, with its cases read.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Eval {
    pub cases: Vec<Case>,
    pub metric: Metric,
    pub max_regression: f64,
    pub max_new_tokens: u32,
    /// Without a baseline, the cases are only scored.
    pub baseline: Option<Baseline>,
}

/// The current release, which the new engine would replace.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Baseline {
    /// The id of the release's engine.
    pub engine: String,
    pub sha256: String,
    pub folder: PathBuf,
    pub kv_cache: KvCache,
}
