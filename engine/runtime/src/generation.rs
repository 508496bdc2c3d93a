//! The settings for generating a reply, their defaults and their valid ranges.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use enginery_model::decoding::Cutoffs;
use enginery_model::text::GenerationConfig;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_BIASES: usize = 4096;
const MAX_STOP_STRINGS: usize = 16;
const MAX_STOP_CHARACTERS: usize = 256;
const MAX_STOP_TOKENS: usize = 256;

/// The settings for generating a reply. In a spec, they are the defaults for requests.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Generation {
    /// Divides the logits before sampling; 0 is greedy.
    #[schemars(range(min = 0, max = 100))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f32>,
    /// Samples among this many of the likeliest tokens; 0 is off.
    #[schemars(range(max = 1_000_000_000))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_k: Option<u32>,
    /// Samples among the likeliest tokens that reach this probability together; 1 is off.
    #[schemars(range(min = 0, max = 1))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_p: Option<f32>,
    /// Makes sampling repeatable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<i64>,
    /// The longest reply, in tokens.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_new_tokens: Option<u32>,
    /// Texts that end a reply, and are left out of it.
    #[schemars(length(max = 16), inner(length(min = 1, max = 256)))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop: Option<Vec<String>>,
    /// Tokens that end a reply, besides the model's own end tokens.
    #[schemars(length(max = 256), inner(range(max = 1_000_000_000)))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_token_ids: Option<Vec<u32>>,
    /// Whether to sample. A temperature of 0 is greedy all the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub do_sample: Option<bool>,
    /// Samples among the tokens that have this share of the likeliest one's probability; 0 is off.
    #[schemars(range(min = 0, max = 1))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_p: Option<f32>,
    /// The most tokens of prompt plus reply, unless `max_new_tokens` is set.
    #[schemars(range(min = 2, max = 1_000_000_000))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_length: Option<u32>,
    /// Divides the logits of tokens that occur in the prompt or the reply; 1 is off.
    #[schemars(range(min = 0.01, max = 100))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repetition_penalty: Option<f32>,
    /// This is subtracted from the logits of tokens that occur in the reply.
    #[schemars(range(min = -2, max = 2))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub presence_penalty: Option<f32>,
    /// This is subtracted from a token's logit once for each time that it occurs in the reply.
    #[schemars(range(min = -2, max = 2))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frequency_penalty: Option<f32>,
    /// No n-gram of this many tokens occurs twice; 0 is off.
    #[schemars(range(max = 1_000_000_000))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_repeat_ngram_size: Option<u32>,
    /// Maps token ids to a number from -100 to 100 that is added to their logits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logit_bias: Option<BTreeMap<String, f32>>,
    /// Searches with this many beams; 1 is off.
    #[schemars(range(min = 1, max = 16))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub num_beams: Option<u32>,
    /// A beam's log-probability is divided by its length to this power.
    #[schemars(range(min = -10, max = 10))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub length_penalty: Option<f32>,
    /// When a beam search ends. `true`: once there are `num_beams` replies. `false`: once a better one is unlikely. `never`: once there can be none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "serde_json::Value", extend("enum" = [true, false, "never"]))]
    pub early_stopping: Option<EarlyStopping>,
    /// The rarer sampling settings, which only a checkpoint sets.
    #[serde(skip)]
    pub cutoffs: Cutoffs,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", expecting = "expected true, false or \"never\"")]
pub enum EarlyStopping {
    Never,
    #[serde(untagged)]
    Early(bool),
}

impl Generation {
    pub const MAX_BEAMS: usize = 16;

    /// These settings, with the unset ones taken from `defaults`.
    pub fn with_defaults(self, defaults: &Self) -> Self {
        // A positive temperature asks for sampling, so a default of `do_sample: false` must not cancel it.
        let has_temperature = self.temperature.is_some_and(|temperature| temperature > 0.0);
        let default_do_sample = if has_temperature { None } else { defaults.do_sample };
        Self {
            do_sample: self.do_sample.or(default_do_sample),
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            seed: self.seed.or(defaults.seed),
            max_new_tokens: self.max_new_tokens.or(defaults.max_new_tokens),
            min_p: self.min_p.or(defaults.min_p),
            max_length: self.max_length.or(defaults.max_length),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty.or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(defaults.frequency_penalty),
            no_repeat_ngram_size: self.no_repeat_ngram_size.or(defaults.no_repeat_ngram_size),
            num_beams: self.num_beams.or(defaults.num_beams),
            length_penalty: self.length_penalty.or(defaults.length_penalty),
            early_stopping: self.early_stopping.or(defaults.early_stopping),
            stop: self.stop.or_else(|| defaults.stop.clone()),
            stop_token_ids: self.stop_token_ids.or_else(|| defaults.stop_token_ids.clone()),
            logit_bias: self.logit_bias.or_else(|| defaults.logit_bias.clone()),
            cutoffs: defaults.cutoffs,
        }
    }

    /// Takes the settings that are still unset from the checkpoint. As in `transformers`, replies are greedy unless
    /// something asks for sampling. In the result, a temperature of 0 means greedy, whatever `do_sample` says.
    pub(crate) fn with_checkpoint_defaults(self, config: &GenerationConfig) -> Self {
        let has_sampling_setting = self.temperature.is_some()
            || self.top_k.is_some()
            || self.top_p.is_some()
            || self.min_p.is_some_and(|min_p| min_p > 0.0)
            || self.seed.is_some();
        let samples = self.do_sample.unwrap_or(has_sampling_setting || config.do_sample == Some(true));
        let temperature = if samples { self.temperature.or(config.temperature).unwrap_or(1.0) } else { 0.0 };
        let defaults = Self {
            top_k: config.top_k.and_then(|k| k.try_into().ok()),
            top_p: config.top_p,
            min_p: config.min_p,
            max_new_tokens: config.max_new_tokens.filter(|count| *count > 0),
            repetition_penalty: config.repetition_penalty.filter(|penalty| *penalty > 0.0),
            no_repeat_ngram_size: config.no_repeat_ngram_size,
            length_penalty: config.length_penalty,
            early_stopping: EarlyStopping::deserialize(&config.early_stopping).ok(),
            cutoffs: config.decoding.cutoffs,
            ..Self::default()
        };
        Self { temperature: Some(temperature), ..self }.with_defaults(&defaults)
    }

    pub fn beams(&self) -> usize {
        self.num_beams.unwrap_or(1).max(1) as usize
    }

    /// The token ids and biases of `logit_bias`.
    pub(crate) fn biases(&self) -> impl Iterator<Item = (usize, f32)> {
        self.logit_bias.iter().flatten().map(|(key, bias)| (parse_token_id(key), *bias))
    }

    /// Finds the first setting that is out of range.
    pub fn find_invalid_setting(&self, vocabulary_size: usize) -> Option<InvalidSetting> {
        let invalid = |key, range| Some(InvalidSetting { key, range });
        let ranges: [(&str, Option<f32>, RangeInclusive<f32>); 8] = [
            ("temperature", self.temperature, 0.0..=100.0),
            ("top_p", self.top_p, 0.0..=1.0),
            ("min_p", self.min_p, 0.0..=1.0),
            ("repetition_penalty", self.repetition_penalty, 0.01..=100.0),
            ("presence_penalty", self.presence_penalty, -2.0..=2.0),
            ("frequency_penalty", self.frequency_penalty, -2.0..=2.0),
            ("length_penalty", self.length_penalty, -10.0..=10.0),
            ("num_beams", self.num_beams.map(|count| count as f32), 1.0..=Self::MAX_BEAMS as f32),
        ];
        for (name, value, range) in ranges {
            if value.is_some_and(|value| !range.contains(&value)) {
                return invalid(name, format!("from {} to {}", range.start(), range.end()));
            }
        }
        if self.max_new_tokens == Some(0) {
            return invalid("max_tokens", "at least 1".into());
        }
        let stop_strings = self.stop.as_deref().unwrap_or_default();
        let has_valid_length = |text: &String| (1..=MAX_STOP_CHARACTERS).contains(&text.chars().count());
        if stop_strings.len() > MAX_STOP_STRINGS || !stop_strings.iter().all(has_valid_length) {
            let range = format!("at most {MAX_STOP_STRINGS} texts of 1 to {MAX_STOP_CHARACTERS} characters");
            return invalid("stop", range);
        }
        let stop_tokens = self.stop_token_ids.as_deref().unwrap_or_default();
        if stop_tokens.len() > MAX_STOP_TOKENS || stop_tokens.iter().any(|id| *id as usize >= vocabulary_size)
        {
            return invalid(
                "stop_token_ids",
                format!("at most {MAX_STOP_TOKENS} ids below {vocabulary_size}"),
            );
        }
        if self.biases().count() > MAX_BIASES {
            return invalid("logit_bias", format!("at most {MAX_BIASES} ids"));
        }
        for (key, bias) in self.logit_bias.iter().flatten() {
            if parse_token_id(key) >= vocabulary_size || !(-100.0..=100.0).contains(bias) {
                let range =
                    format!("ids below {vocabulary_size}, each with -100 to 100, not `{key:.20}: {bias}`");
                return invalid("logit_bias", range);
            }
        }
        None
    }
}

/// A generation setting that is out of range.
pub struct InvalidSetting {
    pub key: &'static str,
    /// The valid values, in words that can follow "must be".
    pub range: String,
}

/// Parses a key of `logit_bias`. A key that is not a number gives an id that no vocabulary has.
fn parse_token_id(key: &str) -> usize {
    key.parse().unwrap_or(usize::MAX)
}
