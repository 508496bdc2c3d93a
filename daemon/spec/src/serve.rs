//! The keys under `serve`.

use std::collections::BTreeMap;
use std::time::Duration;

use enginery_base::clock;
use enginery_runtime::Generation;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Spec;
use crate::check::excerpt;
use crate::keys::Source;
use crate::quantization::size;
use crate::rules::{NAME_RULE, is_name};

const MAX_ADAPTERS: usize = 64;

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
    /// Guesses that a reply goes on as the text did before, and checks several guesses in one step. Default: true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lookup: Option<bool>,
    /// A smaller model with the same vocabulary that makes such guesses, such as `{hub: owner/name}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft: Option<Source>,
    /// LoRA adapters that stay unmerged, such as `{sql: {path: ./sql}}`. A request's `model` is then `JOB:sql`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub adapters: BTreeMap<String, Source>,
    /// What becomes of a special token that a message spells out: `text`, or the token with `parse`. Default: text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub special_tokens: Option<SpecialTokens>,
    /// Whose token ids `/v1/embeddings` takes: the `model`'s own, or `openai`'s. Default: ids are refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_ids: Option<TokenIds>,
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
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Tokenization {
    pub special_tokens: SpecialTokens,
    pub token_ids: Option<TokenIds>,
}

impl Tokenization {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

fn is_off(room: &str) -> bool {
    room.trim() == "0"
}

impl Serve {
    /// The keys that a build settles, so that the report has them.
    pub const GATED: [&str; 7] =
        ["flash_attention", "use_cache", "prefix_cache", "attention_sinks", "lookup", "draft", "adapters"];

    pub fn tokenization(&self) -> Tokenization {
        Tokenization { special_tokens: self.special_tokens.unwrap_or_default(), token_ids: self.token_ids }
    }

    pub fn idle_time(&self) -> Option<Duration> {
        clock::duration(self.idle_unload.as_ref()?).ok()
    }

    /// The keys that are set, and work by cutting or saving the KV cache.
    pub fn cached_keys(&self) -> impl Iterator<Item = &'static str> {
        let keys = [
            ("serve.prefix_cache", self.prefix_cache.as_deref().is_some_and(|room| !is_off(room))),
            ("serve.attention_sinks", self.attention_sinks.is_some()),
            ("serve.lookup", self.lookup == Some(true)),
            ("serve.draft", self.draft.is_some()),
        ];
        keys.into_iter().filter_map(|(key, is_set)| is_set.then_some(key))
    }

    /// Those of [`Self::GATED`] that are set.
    pub fn gated_keys(&self) -> Vec<&'static str> {
        let all = json!(self);
        Self::GATED.into_iter().filter(|key| all.get(key).is_some_and(|value| value != "auto")).collect()
    }

    /// Each with its key.
    pub(super) fn sources(&self) -> impl Iterator<Item = (String, &Source)> {
        let adapters = self.adapters.iter().map(|(name, source)| (format!("serve.adapters.{name}"), source));
        adapters.chain(self.draft.iter().map(|source| ("serve.draft".into(), source)))
    }
}

pub(super) fn faults(spec: &Spec, refuse: &mut impl FnMut(&str, String, &str)) {
    let Some(serve) = &spec.serve else {
        if spec.parallelism.data > Some(1) {
            refuse(
                "parallelism.data",
                "`parallelism.data` has no effect with `serve: false`".into(),
                "remove it",
            );
        }
        return;
    };
    if let Some(room) = serve.prefix_cache.as_deref().filter(|room| !is_off(room) && size(room).is_none()) {
        let message = format!("`serve.prefix_cache` must be a size, but it is `{}`", excerpt(room));
        refuse("serve.prefix_cache", message, "write it as 512MiB or 2GB, or as 0");
    }
    for key in serve.cached_keys().filter(|_| serve.use_cache == Some(false)) {
        refuse(
            key,
            format!("`{key}` needs the KV cache, and `serve.use_cache` is false"),
            "remove one of the two",
        );
    }
    if serve.adapters.len() > MAX_ADAPTERS {
        refuse(
            "serve.adapters",
            format!("`serve.adapters` has more than the limit of {MAX_ADAPTERS}"),
            "remove some",
        );
    }
    for name in serve.adapters.keys().filter(|name| !is_name(name)) {
        refuse(
            &format!("serve.adapters.{name}"),
            format!("`{}` cannot be an adapter's name", excerpt(name)),
            NAME_RULE,
        );
    }
}
