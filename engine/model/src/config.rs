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
    pub fn new(mut values: Map<String, Value>, overrides: &Map<String, Value>, long_context: bool) -> Self {
        // A model that also sees images keeps its language model's keys apart.
        if let Some(Value::Object(mut text)) = values.remove("text_config") {
            text.remove("model_type");
            values.extend(text);
        }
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

/// A hint for a key that is not among the `known`.
pub fn suggest(key: &str, known: &[&str]) -> String {
    match nearest(key, known.iter().copied()) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None => format!("the keys that it reads are {}", known.join(", ")),
    }
}
