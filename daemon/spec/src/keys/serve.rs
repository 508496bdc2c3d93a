//! The keys under `serve`.
//!
//! The doc comments of the keys are the help text that editors show.

use std::collections::BTreeMap;
use std::time::Duration;

use enginery_base::clock;
use enginery_model::ModelKind;
use enginery_runtime::Generation;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::source::CheckpointSource;
use crate::short_forms::ShortOrLong;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Serve {
    /// Further names that requests may give as `model`.
    #[serde(default)]
    #[schemars(length(max = 64))]
    pub aliases: Vec<String>,
    /// Generation settings for requests that leave them out.
    #[serde(default)]
    pub defaults: Generation,
    /// The system message for a chat that has none.
    #[schemars(length(min = 1, max = 30_000))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
    /// Frees the memory after this long without a request, such as `10m`. The next request loads it again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_unload: Option<String>,
    /// Keeps the release loaded when other jobs need the memory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pinned: bool,
    /// Whether attention takes one fused pass. Default: auto, the quicker on this machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Value", extend("enum" = ["auto", true, false]))]
    pub flash_attention: Option<Value>,
    /// `false` computes every token from the whole text again, which checks the KV cache. Default: true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub use_cache: Option<bool>,
    /// Memory for the keys and values of earlier requests, such as `2GiB`, or 0. Default: one sequence's, up to 1GiB.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefix_cache: Option<String>,
    /// Lets replies outgrow `sequence_length`: the context keeps this many of its first tokens, and its latest.
    #[schemars(range(min = 1, max = 1_000_000))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attention_sinks: Option<usize>,
    /// Prompt lookup decoding: takes draft tokens from the earlier text, and verifies several in one step. Default: true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lookup: Option<bool>,
    /// What proposes draft tokens: `mtp`, the model's own prediction layer, or a smaller model such as `{hub: owner/name}`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "ShortOrLong<Mtp, CheckpointSource>")]
    pub draft: Option<Draft>,
    /// LoRA adapters that stay unmerged, such as `{sql: {path: ./sql}}`. A request's `model` is then `JOB:sql`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub adapters: BTreeMap<String, CheckpointSource>,
    /// What becomes of a special token that a message spells out: `text`, or the token with `parse`. Default: text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub special_tokens: Option<SpecialTokens>,
    /// Whose token ids `/v1/embeddings` takes: the `model`'s own, or `openai`'s. Default: ids are refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_ids: Option<TokenIds>,
    /// Cuts the inputs of an embedding model or a reranker to `sequence_length`. Default: a longer one is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub truncate: Option<bool>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Draft {
    PredictionLayer(Mtp),
    Model(CheckpointSource),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mtp {
    Mtp,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SpecialTokens {
    #[default]
    Text,
    Parse,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TokenIds {
    Model,
    Openai,
}

/// How a replica turns a request's input into tokens. No build depends on it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Tokenization {
    pub special_tokens: SpecialTokens,
    pub token_ids: Option<TokenIds>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub truncate: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
}

impl Tokenization {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl Serve {
    /// The keys that take effect in a build, so that the gate's report covers them. The others only need a reload.
    pub const GATED: [&str; 7] =
        ["flash_attention", "use_cache", "prefix_cache", "attention_sinks", "lookup", "draft", "adapters"];

    pub fn tokenization(&self) -> Tokenization {
        Tokenization {
            special_tokens: self.special_tokens.unwrap_or_default(),
            token_ids: self.token_ids,
            truncate: self.truncate == Some(true),
            system: self.system.clone(),
        }
    }

    /// Returns the dotted keys that are set and that this kind of model has no use for, apart from [`Self::GATED`].
    pub fn keys_without_effect(&self, kind: ModelKind) -> Vec<&'static str> {
        let generates_text = kind == ModelKind::Generator;
        let mut keys = Vec::new();
        if self.defaults != Generation::default() && !generates_text {
            keys.push("serve.defaults");
        }
        if self.special_tokens.is_some() && !generates_text {
            keys.push("serve.special_tokens");
        }
        if self.system.is_some() && !generates_text {
            keys.push("serve.system");
        }
        if self.token_ids.is_some() && kind != ModelKind::Embedder {
            keys.push("serve.token_ids");
        }
        if self.truncate.is_some() && generates_text {
            keys.push("serve.truncate");
        }
        keys
    }

    /// Returns where the draft model is stored, if `draft` names one.
    pub(crate) fn draft_source(&self) -> Option<&CheckpointSource> {
        match &self.draft {
            Some(Draft::Model(source)) => Some(source),
            Some(Draft::PredictionLayer(_)) | None => None,
        }
    }

    /// Returns `idle_unload` as a duration.
    pub fn idle_time(&self) -> Option<Duration> {
        clock::parse_duration(self.idle_unload.as_ref()?).ok()
    }

    /// Returns the size of the prefix cache as it was typed, unless the key is unset or turns the cache off.
    pub(crate) fn prefix_cache_size(&self) -> Option<&str> {
        self.prefix_cache.as_deref().filter(|size| size.trim() != "0")
    }

    /// Returns the dotted keys that are set and that work by truncating or saving the KV cache.
    pub fn keys_needing_kv_cache(&self) -> impl Iterator<Item = &'static str> {
        let mut keys = Vec::new();
        if self.prefix_cache_size().is_some() {
            keys.push("serve.prefix_cache");
        }
        if self.attention_sinks.is_some() {
            keys.push("serve.attention_sinks");
        }
        if self.lookup == Some(true) {
            keys.push("serve.lookup");
        }
        if self.draft.is_some() {
            keys.push("serve.draft");
        }
        keys.into_iter()
    }

    /// Returns the keys of [`Self::GATED`] that are set to something other than `auto`.
    pub fn gated_keys(&self) -> Vec<&'static str> {
        let values = json!(self);
        Self::GATED.into_iter().filter(|key| values.get(key).is_some_and(|value| value != "auto")).collect()
    }

    /// Returns the unmerged adapters and then the draft model, each with its dotted key.
    pub(crate) fn sources(&self) -> Vec<(String, &CheckpointSource)> {
        let mut sources = Vec::new();
        for (name, adapter) in &self.adapters {
            sources.push((format!("serve.adapters.{name}"), adapter));
        }
        if let Some(draft) = self.draft_source() {
            sources.push(("serve.draft".into(), draft));
        }
        sources
    }
}
