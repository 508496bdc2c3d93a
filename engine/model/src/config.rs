//! Reads `config.json` under a spec's overrides, and gathers every problem rather than the first.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use crate::files::CONFIG;
use crate::{Problem, nearest};

/// Limits that keep every product of sizes far from overflow.
pub const MAX_WIDTH: usize = 1 << 21;
pub const MAX_COUNT: usize = 512;
pub const MAX_POSITIONS: usize = 1 << 26;

const OVERRIDES: &str = "`model.overrides`";
/// What `transformers` reads at the top level of a config that has a `text_config`.
const OUTER_KEYS: [&str; 4] = ["model_type", "architectures", "auto_map", "tie_word_embeddings"];

/// A getter that meets a bad value records it and returns a harmless one.
pub struct Config {
    values: Map<String, Value>,
    overridden: BTreeSet<String>,
    read: BTreeSet<String>,
    /// Whether LongRoPE's long factors are wanted.
    pub long_context: bool,
    pub problems: Vec<Problem>,
}

impl Config {
    pub fn new(values: Map<String, Value>, overrides: &Map<String, Value>, long_context: bool) -> Self {
        let mut values = language_model_keys(values);
        values.extend(overrides.clone());
        let overridden = overrides.keys().cloned().collect();
        Self { values, overridden, read: BTreeSet::new(), long_context, problems: Vec::new() }
    }

    /// For keys that are absent. A null stays, as it turns a feature off.
    pub fn defaults(&mut self, defaults: Value) {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.values.entry(key).or_insert(value.clone());
        }
    }

    /// Each pair is Llama's name of a key and this family's. An override may use either.
    pub fn aliases(&mut self, pairs: &[(&str, &str)]) {
        for (usual, own) in pairs {
            match self.get(own) {
                Some(value) if !self.is_overridden(usual) => _ = self.values.insert((*usual).into(), value),
                _ => {}
            }
            if self.is_overridden(own) {
                self.overridden.insert((*usual).into());
            }
        }
    }

    /// Like [`Self::aliases`], for keys that `transformers` reads under both names. Llama's name wins there.
    pub fn synonyms(&mut self, pairs: &[(&str, &str)]) {
        for (usual, own) in pairs {
            if !self.is_overridden(own)
                && let Some(value) = self.peek(usual).cloned()
            {
                self.values.insert((*own).into(), value);
            }
        }
        self.aliases(pairs);
    }

    /// Forgets keys of other families, which `transformers` does not read in this one. An override may still set them.
    pub fn discard(&mut self, keys: &[&str]) {
        for key in keys {
            if !self.is_overridden(key) {
                self.values.remove(*key);
            }
        }
    }

    /// Does not count as a use of an override.
    pub fn peek(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    pub fn get(&mut self, key: &str) -> Option<Value> {
        self.read.insert(key.into());
        self.peek(key).cloned()
    }

    pub fn is_overridden(&self, key: &str) -> bool {
        self.overridden.contains(key)
    }

    /// What messages call the config as a whole.
    pub fn name(&self) -> String {
        if self.overridden.is_empty() { CONFIG.into() } else { format!("{CONFIG} with {OVERRIDES}") }
    }

    pub fn refuse(&mut self, cause: impl std::fmt::Display, hint: impl Into<String>) {
        self.problems.push(Problem::new(format!("{}: {cause}", self.name()), hint));
    }

    pub fn malformed(&mut self, key: &str, expected: &str, found: Option<Value>) {
        let found = found.map_or("it is missing".into(), |value| format!("it is {:.100}", value.to_string()));
        let cause = format!("`{key}` must be {expected}, but {found}");
        self.problems.push(match self.is_overridden(key) {
            true => Problem::new(format!("{OVERRIDES}: {cause}"), "correct it, or remove the key"),
            false => Problem::malformed(&self.name(), cause),
        });
    }

    pub fn size(&mut self, key: &str, default: Option<usize>, limit: usize) -> usize {
        let found = self.get(key);
        let size = found.as_ref().map_or(default, |value| value.as_u64().map(|size| size as usize));
        size.filter(|size| (1..=limit).contains(size)).unwrap_or_else(|| {
            self.malformed(key, &format!("a whole number from 1 to {limit}"), found);
            2
        })
    }

    pub fn number(&mut self, key: &str, default: f64) -> f64 {
        self.optional(key).unwrap_or(default)
    }

    pub fn optional(&mut self, key: &str) -> Option<f64> {
        self.get(key).map(|found| self.positive(key, Some(found)))
    }

    pub fn positive(&mut self, key: &str, found: Option<Value>) -> f64 {
        let number = found.as_ref().and_then(Value::as_f64);
        number.filter(|number| *number > 0.0 && (*number as f32).is_normal()).unwrap_or_else(|| {
            self.malformed(key, "a positive number", found);
            1.0
        })
    }

    pub fn flag(&mut self, key: &str) -> bool {
        match self.get(key) {
            None => false,
            Some(Value::Bool(flag)) => flag,
            found => {
                self.malformed(key, "true or false", found);
                false
            }
        }
    }

    /// Refuses a setting that the runtime would ignore, unless it has a value that is built in.
    pub fn require(&mut self, key: &str, allowed: Value) {
        let allowed = allowed.as_array().cloned().unwrap_or(vec![allowed]);
        let equals = |a: &Value, b: &Value| a == b || (a.is_number() && a.as_f64() == b.as_f64());
        if let Some(found) = self.get(key).filter(|found| !allowed.iter().any(|value| equals(value, found))) {
            self.ignored(key, &found, &allowed[0]);
        }
    }

    /// Refuses a switch that is off. Python takes a null for false.
    pub fn require_on(&mut self, key: &str) {
        if self.values.get(key).is_some_and(Value::is_null) {
            self.ignored(key, &Value::Null, &true.into());
        }
        self.require(key, true.into());
    }

    pub fn ignored(&mut self, key: &str, found: &Value, built_in: &Value) {
        let (file, hint) = match self.is_overridden(key) {
            true => (OVERRIDES.into(), "remove the key"),
            false => (self.name(), "this variant of the architecture cannot be served faithfully"),
        };
        let cause =
            format!("`{key}` is {:.100}, but the runtime would compute with {built_in}", found.to_string());
        self.problems.push(Problem::new(format!("{file}: {cause}"), hint));
    }

    /// For when the family has read all that it needs.
    pub fn refuse_unread(&mut self, family: &str) {
        let known = self.read.iter().map(String::as_str).collect::<Vec<_>>();
        for key in self.overridden.difference(&self.read) {
            let message = format!("{OVERRIDES}: `{key:.100}` has no effect on a {family} model");
            self.problems.push(Problem::new(message, suggest(key, &known)));
        }
    }
}

/// Gemma 3 also sees images, and keeps its language model's keys apart. No other family reads a `text_config`.
fn language_model_keys(mut outer: Map<String, Value>) -> Map<String, Value> {
    let is_composite = outer.get("model_type").is_some_and(|name| name == "gemma3");
    match outer.remove("text_config") {
        Some(Value::Object(mut text)) if is_composite => {
            for key in OUTER_KEYS {
                text.remove(key);
                text.extend(outer.remove_entry(key));
            }
            text
        }
        _ => outer,
    }
}

/// Whether Python takes the value as true. Libraries save the options that are off too.
pub fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}

/// A hint for a key that is not among the `known`.
pub fn suggest(key: &str, known: &[&str]) -> String {
    match nearest(key, known.iter().copied()) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None => format!("the keys that it reads are {}", known.join(", ")),
    }
}
