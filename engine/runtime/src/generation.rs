use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use enginery_model::decoding::Cutoffs;
use enginery_model::text::GenerationConfig;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_BIASES: usize = 4096;

/// How replies are generated where a request does not say.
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
    /// Divides the logits of tokens that the prompt or the reply has; 1 is off.
    #[schemars(range(min = 0.01, max = 100))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repetition_penalty: Option<f32>,
    /// Is taken from the logits of tokens that the reply has.
    #[schemars(range(min = -2, max = 2))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub presence_penalty: Option<f32>,
    /// Is taken from a logit each time that the reply has the token.
    #[schemars(range(min = -2, max = 2))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frequency_penalty: Option<f32>,
    /// No run of this many tokens comes twice; 0 is off.
    #[schemars(range(max = 1_000_000_000))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_repeat_ngram_size: Option<u32>,
    /// For token ids, what is added to their logits, from -100 to 100.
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
    /// Only a checkpoint sets these.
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

    /// These settings, with the gaps filled from `under`.
    pub fn over(self, under: &Self) -> Self {
        let warms = self.temperature.is_some_and(|temperature| temperature > 0.0);
        Self {
            do_sample: self.do_sample.or(under.do_sample.filter(|_| !warms)),
            temperature: self.temperature.or(under.temperature),
            top_k: self.top_k.or(under.top_k),
            top_p: self.top_p.or(under.top_p),
            seed: self.seed.or(under.seed),
            max_new_tokens: self.max_new_tokens.or(under.max_new_tokens),
            min_p: self.min_p.or(under.min_p),
            max_length: self.max_length.or(under.max_length),
            repetition_penalty: self.repetition_penalty.or(under.repetition_penalty),
            presence_penalty: self.presence_penalty.or(under.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(under.frequency_penalty),
            no_repeat_ngram_size: self.no_repeat_ngram_size.or(under.no_repeat_ngram_size),
            num_beams: self.num_beams.or(under.num_beams),
            length_penalty: self.length_penalty.or(under.length_penalty),
            early_stopping: self.early_stopping.or(under.early_stopping),
            stop: self.stop.or_else(|| under.stop.clone()),
            stop_token_ids: self.stop_token_ids.or_else(|| under.stop_token_ids.clone()),
            logit_bias: self.logit_bias.or_else(|| under.logit_bias.clone()),
            cutoffs: under.cutoffs,
        }
    }

    /// Fills the last gaps from the checkpoint. As in `transformers`, replies are greedy unless
    /// something asks for sampling. Afterwards the temperature alone tells.
    pub(crate) fn over_checkpoint(self, config: &GenerationConfig) -> Self {
        let asked = self.temperature.is_some() || self.top_k.is_some() || self.top_p.is_some();
        let asked = asked || self.min_p > Some(0.0) || self.seed.is_some();
        let samples = self.do_sample.unwrap_or(asked || config.do_sample == Some(true));
        let temperature = if samples { self.temperature.or(config.temperature).unwrap_or(1.0) } else { 0.0 };
        Self { temperature: Some(temperature), ..self }.over(&Self {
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
        })
    }

    pub fn beams(&self) -> usize {
        self.num_beams.unwrap_or(1).max(1) as usize
    }

    /// A key that is no id counts as one that no vocabulary has.
    pub(crate) fn biases(&self) -> impl Iterator<Item = (usize, f32)> {
        self.logit_bias.iter().flatten().map(|(id, bias)| (id.parse().unwrap_or(usize::MAX), *bias))
    }

    /// The first setting that is out of range, and its range.
    pub fn fault(&self, vocabulary: usize) -> Option<(&'static str, String)> {
        let ranges: [(_, _, RangeInclusive<f32>); 8] = [
            ("temperature", self.temperature, 0.0..=100.0),
            ("top_p", self.top_p, 0.0..=1.0),
            ("min_p", self.min_p, 0.0..=1.0),
            ("repetition_penalty", self.repetition_penalty, 0.01..=100.0),
            ("presence_penalty", self.presence_penalty, -2.0..=2.0),
            ("frequency_penalty", self.frequency_penalty, -2.0..=2.0),
            ("length_penalty", self.length_penalty, -10.0..=10.0),
            ("num_beams", self.num_beams.map(|count| count as f32), 1.0..=Self::MAX_BEAMS as f32),
        ];
        let outside =
            ranges.iter().find(|(_, value, range)| value.is_some_and(|value| !range.contains(&value)));
        let stop = self.stop.as_deref().unwrap_or_default();
        let ids = self.stop_token_ids.as_deref().unwrap_or_default();
        if let Some((key, _, range)) = outside {
            Some((key, format!("from {} to {}", range.start(), range.end())))
        } else if self.max_new_tokens == Some(0) {
            Some(("max_tokens", "at least 1".into()))
        } else if stop.len() > 16 || stop.iter().any(|text| !(1..=256).contains(&text.chars().count())) {
            Some(("stop", "at most 16 texts of 1 to 256 characters".into()))
        } else if ids.len() > 256 || ids.iter().any(|id| *id as usize >= vocabulary) {
            Some(("stop_token_ids", format!("at most 256 ids below {vocabulary}")))
        } else if self.biases().count() > MAX_BIASES {
            Some(("logit_bias", format!("at most {MAX_BIASES} ids")))
        } else {
            let ((key, bias), _) = (self.logit_bias.iter().flatten().zip(self.biases()))
                .find(|(_, (id, bias))| *id >= vocabulary || !(-100.0..=100.0).contains(bias))?;
            Some((
                "logit_bias",
                format!("ids below {vocabulary}, each with -100 to 100, not `{key:.20}: {bias}`"),
            ))
        }
    }
}
