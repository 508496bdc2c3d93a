//! Reads the keys of `generation_config.json` that only a checkpoint sets, and no request.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::config::is_truthy;
use crate::files::{CONFIG, GENERATION_CONFIG};
use crate::{Files, Result};

const MAX_TOKEN_IDS: usize = 1 << 20;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// These keys select ways of decoding that need more than a row of logits, such as further rows, a secret key or a
/// clock. Any value that Python takes as true turns one on.
const UNSUPPORTED: [&str; 6] =
    ["constraints", "dola_layers", "force_words_ids", "max_time", "token_healing", "watermarking_config"];

/// The bias goes to the last token of the sequence.
#[derive(Debug, Clone, PartialEq)]
pub struct SequenceBias {
    pub sequence: Vec<u32>,
    pub bias: f32,
}

/// After `start` tokens of the reply, the end tokens gain by the factor with each further one.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LengthPenalty {
    pub start: usize,
    pub factor: f32,
}

/// A checkpoint's rules for decoding. Each field has the name and the meaning of a key in `transformers`, and its
/// default has no effect.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Decoding {
    pub stop_strings: Vec<String>,
    pub suppress_tokens: Vec<u32>,
    pub begin_suppress_tokens: Vec<u32>,
    pub bad_words_ids: Vec<Vec<u32>>,
    pub sequence_bias: Vec<SequenceBias>,
    /// This wins over `min_length`, which counts the prompt too.
    pub min_new_tokens: Option<usize>,
    pub min_length: usize,
    pub forced_bos_token_id: Option<u32>,
    pub forced_eos_token_id: Vec<u32>,
    pub exponential_decay_length_penalty: Option<LengthPenalty>,
    /// For a model without an encoder, this key and the next are about the tokens of the prompt.
    pub encoder_repetition_penalty: Option<f32>,
    pub encoder_no_repeat_ngram_size: Option<usize>,
    pub cutoffs: Cutoffs,
    /// The keys above that have an effect.
    pub applied: Vec<&'static str>,
    /// Keys that have no effect here, though they should. A plan refuses them. Loading does not, since an engine that
    /// was released with one must keep serving.
    pub unapplied: Vec<UnappliedKey>,
}

/// The rules that drop unlikely tokens. They act on the probabilities, after the temperature.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Cutoffs {
    pub top_h: Option<f32>,
    pub typical_p: Option<f32>,
    pub epsilon: Option<f32>,
    pub eta: Option<f32>,
    /// Whether a beam's score uses probabilities that are normalized over the remaining tokens.
    pub renormalize: bool,
}

/// A key that is set but cannot be followed.
#[derive(Debug, Clone, PartialEq)]
pub struct UnappliedKey {
    pub key: &'static str,
    /// The rest of a sentence that starts with the key, such as "is not supported".
    pub cause: String,
}

/// The generation settings of a checkpoint. As in `transformers`, they come from `config.json` if it has no file for them.
pub fn generation_keys(files: &Files) -> Result<Map<String, Value>> {
    if files.has(GENERATION_CONFIG) {
        return files.object(GENERATION_CONFIG);
    }
    let config = Value::from(files.object(CONFIG)?);
    let mut keys = Map::new();
    for key in IN_MODEL_CONFIG.split_whitespace().chain(UNSUPPORTED) {
        let value = if config[key].is_null() { &config["text_config"][key] } else { &config[key] };
        // Old configs list every default of the library. These two defaults do not suit a server, so they are ignored.
        let is_library_default = (key == "max_length" && *value == 20) || (key == "top_k" && *value == 50);
        if !value.is_null() && !is_library_default {
            keys.insert(key.into(), value.clone());
        }
    }
    Ok(keys)
}

/// The generation keys that are taken from `config.json`. With [`UNSUPPORTED`], they are all keys that change a
/// reply, apart from the end tokens.
const IN_MODEL_CONFIG: &str = "do_sample temperature top_k top_p min_p max_new_tokens max_length repetition_penalty \
    no_repeat_ngram_size num_beams length_penalty early_stopping stop_strings suppress_tokens begin_suppress_tokens \
    bad_words_ids sequence_bias min_new_tokens min_length forced_bos_token_id forced_eos_token_id \
    exponential_decay_length_penalty encoder_repetition_penalty encoder_no_repeat_ngram_size top_h typical_p \
    epsilon_cutoff eta_cutoff renormalize_logits guidance_scale penalty_alpha num_beam_groups";

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one value, or a list of them")]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

/// Reads keys, and records for each whether it is applied.
struct KeyReader<'a> {
    values: &'a Value,
    applied: Vec<&'static str>,
    unapplied: Vec<UnappliedKey>,
}

impl KeyReader<'_> {
    fn refuse(&mut self, key: &'static str, cause: impl Into<String>) {
        self.unapplied.push(UnappliedKey { key, cause: cause.into() });
    }

    /// Returns the key's value if it is valid and `has_effect` holds for it.
    fn read<T: DeserializeOwned>(&mut self, key: &'static str, has_effect: impl Fn(&T) -> bool) -> Option<T> {
        let value = &self.values[key];
        if count_scalars(value) > MAX_TOKEN_IDS {
            self.refuse(key, format!("has more than the limit of {MAX_TOKEN_IDS} values"));
            return None;
        }
        match Option::<T>::deserialize(value) {
            Ok(Some(parsed)) if has_effect(&parsed) => {
                self.applied.push(key);
                Some(parsed)
            }
            Ok(_) => None,
            Err(cause) => {
                self.refuse(key, format!("cannot be read: {:.200}", cause.to_string()));
                None
            }
        }
    }

    fn list<T: DeserializeOwned>(&mut self, key: &'static str) -> Vec<T> {
        self.read(key, |list: &Vec<T>| !list.is_empty()).unwrap_or_default()
    }

    fn one_or_many<T: DeserializeOwned>(&mut self, key: &'static str) -> Vec<T> {
        match self.read(key, |parsed| !matches!(parsed, OneOrMany::Many(items) if items.is_empty())) {
            Some(OneOrMany::One(item)) => vec![item],
            Some(OneOrMany::Many(items)) => items,
            None => Vec::new(),
        }
    }

    /// Reads a number that has an effect only strictly between 0 and 1.
    fn probability(&mut self, key: &'static str) -> Option<f32> {
        self.read(key, |probability| 0.0 < *probability && *probability < 1.0)
    }

    fn stop_strings(&mut self) -> Vec<String> {
        let stops: Vec<String> = self.one_or_many("stop_strings");
        let has_valid_length = |stop: &String| (1..=MAX_STOP_BYTES).contains(&stop.len());
        if stops.len() <= MAX_STOP_STRINGS && stops.iter().all(has_valid_length) {
            return stops;
        }
        // Reading the key has just counted it as applied.
        self.applied.pop();
        let cause = format!("is beyond the limit of {MAX_STOP_STRINGS} texts of 1 to {MAX_STOP_BYTES} bytes");
        self.refuse("stop_strings", cause);
        Vec::new()
    }

    /// A sequence that is listed twice has its last bias, as in a dictionary.
    fn sequence_bias(&mut self) -> Vec<SequenceBias> {
        let listed: Vec<(Vec<u32>, f32)> = self.list("sequence_bias");
        let unique: std::collections::BTreeMap<_, _> = listed.into_iter().collect();
        unique
            .into_iter()
            .map(|(sequence, bias)| SequenceBias { sequence, bias: bias.min(f32::MAX) })
            .collect()
    }

    /// Refuses the keys that select an unsupported kind of search. Some do so only together with other keys.
    fn refuse_other_searches(&mut self) {
        const CAUSE: &str = "is not supported";
        let values = self.values;
        let number = |key: &str, default: f64| values[key].as_f64().unwrap_or(default);
        let has_beams = number("num_beams", 1.0) > 1.0;
        let is_greedy = !has_beams && values["do_sample"] != true;

        if number("guidance_scale", 1.0) != 1.0 {
            self.refuse("guidance_scale", CAUSE);
        }
        let is_contrastive = is_greedy && number("penalty_alpha", 0.0) > 0.0 && number("top_k", 50.0) > 1.0;
        if is_contrastive {
            self.refuse("penalty_alpha", CAUSE);
        }
        if has_beams && number("num_beam_groups", 1.0) > 1.0 {
            self.refuse("num_beam_groups", CAUSE);
        }
        for key in UNSUPPORTED {
            if is_truthy(&values[key]) {
                self.refuse(key, CAUSE);
            }
        }
    }
}

fn count_scalars(value: &Value) -> usize {
    value.as_array().map_or(1, |items| items.iter().map(count_scalars).sum())
}

impl Decoding {
    /// Reads the keys that [`generation_keys`] returns.
    pub fn read(values: &Value) -> Self {
        let mut reader = KeyReader { values, applied: Vec::new(), unapplied: Vec::new() };
        reader.refuse_other_searches();
        let min_length = reader.read("min_length", |length| *length > 0).unwrap_or(0);
        Self {
            stop_strings: reader.stop_strings(),
            suppress_tokens: reader.list("suppress_tokens"),
            begin_suppress_tokens: reader.list("begin_suppress_tokens"),
            bad_words_ids: reader.list("bad_words_ids"),
            sequence_bias: reader.sequence_bias(),
            min_new_tokens: reader.read("min_new_tokens", |count| *count > 0 || min_length > 0),
            min_length,
            forced_bos_token_id: reader.read("forced_bos_token_id", |_| true),
            forced_eos_token_id: reader.one_or_many("forced_eos_token_id"),
            exponential_decay_length_penalty: reader
                .read("exponential_decay_length_penalty", |_| true)
                .map(|(start, factor)| LengthPenalty { start, factor }),
            encoder_repetition_penalty: reader
                .read("encoder_repetition_penalty", |penalty| *penalty > 0.0 && *penalty != 1.0),
            encoder_no_repeat_ngram_size: reader.read("encoder_no_repeat_ngram_size", |size| *size > 0),
            cutoffs: Cutoffs {
                top_h: reader.read("top_h", |probability| *probability > 0.0),
                typical_p: reader.probability("typical_p"),
                epsilon: reader.probability("epsilon_cutoff"),
                eta: reader.probability("eta_cutoff"),
                renormalize: reader.read("renormalize_logits", |is_on| *is_on).unwrap_or(false),
            },
            applied: reader.applied,
            unapplied: reader.unapplied,
        }
    }
}
