//! Reads `config.json`, and gathers every problem rather than the first.

use serde_json::{Map, Value};

use crate::files::CONFIG;
use crate::{Problem, Rope, RopeScaling};

/// Limits that keep every product of sizes far from overflow.
pub const MAX_WIDTH: usize = 1 << 21;
pub const MAX_COUNT: usize = 512;
pub const MAX_POSITIONS: usize = 1 << 26;

/// A getter that meets a bad value records it and returns a harmless one.
pub struct Config {
    values: Map<String, Value>,
    pub problems: Vec<Problem>,
}

impl Config {
    pub fn new(mut values: Map<String, Value>) -> Self {
        values.retain(|_, value| !value.is_null());
        Self { values, problems: Vec::new() }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key)
    }

    pub fn refuse(&mut self, cause: impl std::fmt::Display, hint: impl Into<String>) {
        self.problems.push(Problem::new(format!("{CONFIG}: {cause}"), hint));
    }

    fn malformed(&mut self, key: &str, expected: &str, found: Option<Value>) {
        let found = found.map_or("it is missing".into(), |value| format!("it is {value}"));
        self.problems.push(Problem::malformed(CONFIG, format!("`{key}` must be {expected}, but {found}")));
    }

    pub fn size(&mut self, key: &str, default: Option<usize>, limit: usize) -> usize {
        let found = self.get(key).cloned();
        let size = found.as_ref().map_or(default, |value| value.as_u64().map(|size| size as usize));
        size.filter(|size| (1..=limit).contains(size)).unwrap_or_else(|| {
            self.malformed(key, &format!("a whole number from 1 to {limit}"), found);
            2
        })
    }

    pub fn number(&mut self, key: &str, default: f64) -> f64 {
        self.positive(key, self.get(key).cloned().or(Some(default.into())))
    }

    fn positive(&mut self, key: &str, found: Option<Value>) -> f64 {
        let number = found.as_ref().and_then(Value::as_f64);
        number.filter(|number| *number > 0.0 && (*number as f32).is_normal()).unwrap_or_else(|| {
            self.malformed(key, "a positive number", found);
            1.0
        })
    }

    pub fn flag(&mut self, key: &str) -> bool {
        match self.get(key).cloned() {
            None => false,
            Some(Value::Bool(flag)) => flag,
            found => {
                self.malformed(key, "true or false", found);
                false
            }
        }
    }

    /// Refuses a setting that the runtime would ignore, unless it has the value that is built in.
    pub fn require(&mut self, key: &str, allowed: &[Value]) {
        if let Some(found) = self.get(key).filter(|found| !allowed.contains(found)) {
            self.refuse(
                format!("`{key}` is {found}, but the runtime would compute with {}", allowed[0]),
                "this variant of the architecture cannot be served faithfully",
            );
        }
    }

    /// Reads both spellings: `rope_theta` beside `rope_scaling`, and `rope_parameters`.
    pub fn rope(&mut self) -> Rope {
        let mut keys = Map::new();
        // As in transformers, `rope_scaling` wins, and values inside it win over those beside it.
        match self.get("rope_scaling").or(self.get("rope_parameters")).cloned() {
            Some(Value::Object(found)) => {
                keys.extend(found.into_iter().filter(|(_, value)| !value.is_null()))
            }
            None => {}
            found => self.malformed("rope_scaling", "an object", found),
        }
        let nested_base = self.get("rope_parameters").and_then(|rope| rope.get("rope_theta"));
        let base = keys.get("rope_theta").or(self.get("rope_theta")).or(nested_base).cloned();
        let base = self.positive("rope_theta", base.or(Some(10_000.into())));
        if let Some(factor) = keys.get("partial_rotary_factor") {
            self.values.insert("partial_rotary_factor".into(), factor.clone());
        }
        self.require("partial_rotary_factor", &[1.0.into(), 1.into()]);

        let kind = keys.get("rope_type").or(keys.get("type"));
        let mut number = |key: &str| self.positive(key, keys.get(key).cloned());
        let scaling = match kind.map(|kind| kind.as_str().unwrap_or_default()) {
            Some("default") => RopeScaling::None,
            None if !keys.contains_key("factor") => RopeScaling::None,
            Some("linear") => RopeScaling::Linear { factor: number("factor") },
            Some("llama3") => RopeScaling::Llama3 {
                factor: number("factor"),
                low: number("low_freq_factor"),
                high: number("high_freq_factor"),
                original_positions: number("original_max_position_embeddings"),
            },
            _ => {
                self.refuse(
                    format!("the rotary scaling {} is not supported", kind.unwrap_or(&Value::Null)),
                    "the supported kinds are default, linear and llama3",
                );
                RopeScaling::None
            }
        };
        Rope { base, scaling }
    }
}
