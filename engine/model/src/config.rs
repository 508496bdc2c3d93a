//! Reads `config.json` under a spec's overrides, and gathers every problem rather than only the first.

use std::collections::BTreeSet;
use std::fmt::Display;

use serde_json::{Map, Value};

use crate::files::CONFIG;
use crate::{Problem, nearest};

// These limits keep every product of sizes far from overflow.
/// The limit for a matrix's rows or columns.
pub const MAX_WIDTH: usize = 1 << 21;
/// The limit for the number of layers, heads or experts.
pub const MAX_COUNT: usize = 512;
pub const MAX_POSITIONS: usize = 1 << 26;

const OVERRIDES: &str = "`model.overrides`";
/// The keys that `transformers` reads at the top level of a config that has a `text_config`.
const OUTER_KEYS: [&str; 4] = ["model_type", "architectures", "auto_map", "tie_word_embeddings"];
/// The key under which a multimodal config gives the `model_type` of its language model.
pub const TEXT_MODEL_TYPE: &str = "text_model_type";

/// A model's config. A getter that meets a bad value records a problem and returns a harmless stand-in, so that
/// reading can go on. All families read their sizes under Llama's names for the keys.
pub struct Config {
    values: Map<String, Value>,
    overridden_keys: BTreeSet<String>,
    /// The keys that were asked for. An override of any other key has no effect.
    read_keys: BTreeSet<String>,
    /// Whether the positions that only LongRoPE's long factors or YaRN's factor give are needed.
    pub long_context: bool,
    pub problems: Vec<Problem>,
}

impl Config {
    pub fn new(mut values: Map<String, Value>, overrides: &Map<String, Value>, long_context: bool) -> Self {
        values.extend(overrides.clone());
        let overridden_keys = overrides.keys().cloned().collect();
        Self { values, overridden_keys, read_keys: BTreeSet::new(), long_context, problems: Vec::new() }
    }

    /// Replaces the keys of a multimodal model with those of its language model, which are in `text_config`.
    pub fn enter_text_config(&mut self) {
        let Some(Value::Object(mut text_config)) = self.values.remove("text_config") else { return };
        if let Some(model_type) = text_config.remove("model_type") {
            text_config.insert(TEXT_MODEL_TYPE.into(), model_type);
        }
        for key in OUTER_KEYS.into_iter().chain(self.overridden_keys.iter().map(String::as_str)) {
            if let Some(value) = self.values.get(key) {
                text_config.insert(key.into(), value.clone());
            } else {
                text_config.remove(key);
            }
        }
        self.values = text_config;
    }

    /// The keys as they are now, with the defaults and aliases of the family that has read them.
    pub fn into_values(self) -> Map<String, Value> {
        self.values
    }

    /// Fills in the keys that are absent. A null stays, since it turns a feature off.
    pub fn set_defaults(&mut self, defaults: Value) {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.values.entry(key).or_insert(value.clone());
        }
    }

    /// Makes the value of this family's key readable under Llama's name for it. An override may use either name.
    pub fn alias(&mut self, llama_key: &str, family_key: &str) {
        if let Some(value) = self.get(family_key)
            && !self.is_overridden(llama_key)
        {
            self.values.insert(llama_key.into(), value);
        }
        if self.is_overridden(family_key) {
            self.overridden_keys.insert(llama_key.into());
        }
    }

    /// Like [`Self::alias`], for a key that `transformers` reads under both names. If a config has both, Llama's name
    /// wins.
    pub fn synonym(&mut self, llama_key: &str, family_key: &str) {
        if !self.is_overridden(family_key)
            && let Some(value) = self.peek(llama_key).cloned()
        {
            self.values.insert(family_key.into(), value);
        }
        self.alias(llama_key, family_key);
    }

    /// Forgets keys of other families, which `transformers` does not read in this one. An override may still set them.
    pub fn discard(&mut self, keys: &[&str]) {
        for key in keys {
            if !self.is_overridden(key) {
                self.values.remove(*key);
            }
        }
    }

    /// Like [`Self::get`], but an override of the key does not count as used.
    pub fn peek(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    /// The value of a key, unless it is absent or null.
    pub fn get(&mut self, key: &str) -> Option<Value> {
        self.read_keys.insert(key.into());
        self.peek(key).cloned()
    }

    /// Reads a key that most families refuse, and removes it so that this one does not. A null is returned as it is.
    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.read_keys.insert(key.into());
        self.values.remove(key)
    }

    pub fn is_overridden(&self, key: &str) -> bool {
        self.overridden_keys.contains(key)
    }

    /// What messages call the config as a whole.
    pub fn display_name(&self) -> String {
        if self.overridden_keys.is_empty() { CONFIG.into() } else { format!("{CONFIG} with {OVERRIDES}") }
    }

    /// Reads a whole number from 1 to `limit`. Without a `default`, the key is required.
    pub fn size(&mut self, key: &str, default: Option<usize>, limit: usize) -> usize {
        let value = self.get(key);
        let size = match &value {
            Some(value) => value.as_u64().map(|size| size as usize),
            None => default,
        };
        match size {
            Some(size) if (1..=limit).contains(&size) => size,
            _ => {
                self.refuse_malformed(key, &format!("a whole number from 1 to {limit}"), value);
                // This stand-in is even and not zero, so it causes few further problems.
                2
            }
        }
    }

    /// Reads a positive number, if the key is set.
    pub fn number(&mut self, key: &str) -> Option<f64> {
        let value = self.get(key)?;
        Some(self.require_positive(key, Some(value)))
    }

    /// Checks that `value`, which belongs to `key`, is a positive number within the range of an f32.
    pub fn require_positive(&mut self, key: &str, value: Option<Value>) -> f64 {
        match value.as_ref().and_then(Value::as_f64) {
            Some(number) if number > 0.0 && (number as f32).is_normal() => number,
            _ => {
                self.refuse_malformed(key, "a positive number", value);
                1.0
            }
        }
    }

    /// Reads a boolean, which is false if the key is not set.
    pub fn flag(&mut self, key: &str) -> bool {
        match self.get(key) {
            None => false,
            Some(Value::Bool(flag)) => flag,
            value => {
                self.refuse_malformed(key, "true or false", value);
                false
            }
        }
    }

    /// Refuses a key that the runtime would ignore, unless it is unset or has the value that the runtime computes with.
    /// `built_in` is that value, or a list of values that mean the same.
    pub fn require(&mut self, key: &str, built_in: Value) {
        let accepted = built_in.as_array().cloned().unwrap_or(vec![built_in]);
        let Some(value) = self.get(key) else { return };
        // 1 and 1.0 are the same number.
        let equals_value =
            |known: &Value| *known == value || (known.is_number() && known.as_f64() == value.as_f64());
        if !accepted.iter().any(equals_value) {
            self.refuse_ignored(key, &value, &accepted[0]);
        }
    }

    /// Refuses a switch that is off. That includes a null, which Python takes for false.
    pub fn require_on(&mut self, key: &str) {
        if self.values.get(key).is_some_and(Value::is_null) {
            self.refuse_ignored(key, &Value::Null, &true.into());
        }
        self.require(key, true.into());
    }

    /// Records a problem with the config.
    pub fn refuse(&mut self, cause: impl Display, hint: impl Into<String>) {
        self.problems.push(Problem::new(format!("{}: {cause}", self.display_name()), hint));
    }

    /// Records that a key is missing, or has a value that is not what `expected` describes.
    pub fn refuse_malformed(&mut self, key: &str, expected: &str, value: Option<Value>) {
        let cause = match value {
            Some(value) => format!("`{key}` must be {expected}, but it is {:.100}", value.to_string()),
            None => format!("`{key}` must be {expected}, but it is missing"),
        };
        let problem = if self.is_overridden(key) {
            Problem::new(format!("{OVERRIDES}: {cause}"), "correct it, or remove the key")
        } else {
            Problem::malformed(&self.display_name(), cause)
        };
        self.problems.push(problem);
    }

    /// Records that the runtime would ignore a key's value, and compute with `built_in`.
    pub fn refuse_ignored(&mut self, key: &str, value: &Value, built_in: &Value) {
        let cause =
            format!("`{key}` is {:.100}, but the runtime would compute with {built_in}", value.to_string());
        if self.is_overridden(key) {
            self.problems.push(Problem::new(format!("{OVERRIDES}: {cause}"), "remove the key"));
        } else {
            self.refuse(cause, "this variant of the architecture cannot be served faithfully");
        }
    }

    /// Records a problem for each override that nothing has read. Call it once the family has read all that it needs.
    pub fn refuse_unread_overrides(&mut self, family: &str) {
        let known_keys = self.read_keys.iter().map(String::as_str).collect::<Vec<_>>();
        for key in self.overridden_keys.difference(&self.read_keys) {
            let message = format!("{OVERRIDES}: `{key:.100}` has no effect on a {family} model");
            self.problems.push(Problem::new(message, unknown_key_hint(key, &known_keys)));
        }
    }
}

/// Whether Python takes the value as true. Libraries also save the options that are off, so a key's presence alone
/// means nothing.
pub fn is_truthy(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}

pub fn unknown_key_hint(key: &str, known_keys: &[&str]) -> String {
    match nearest(key, known_keys.iter().copied()) {
        Some(suggestion) => format!("did you mean `{suggestion}`?"),
        None => format!("the keys that it reads are {}", known_keys.join(", ")),
    }
}
