//! Rotary positions, from either spelling of a config.

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::Description;
use crate::config::{Config, suggest};

const ORIGINAL: &str = "original_max_position_embeddings";
const SPELLINGS: [&str; 2] = ["rope_scaling", "rope_parameters"];

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Rope {
    pub base: f64,
    pub scaling: RopeScaling,
    /// How many of a head's features turn, from its first.
    pub features: usize,
    pub pairs: Pairs,
}

/// Which two features turn together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Pairs {
    Halves,
    Neighbours,
}

/// An `attention_factor` multiplies both sine and cosine.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        original_positions: f64,
    },
    Yarn {
        factor: f64,
        original_positions: f64,
        attention_factor: f64,
    },
    LongRope {
        /// For a text within the original positions.
        factors: Vec<f64>,
        /// For every position of a longer text. Absent if the model's positions end at the original ones.
        #[serde(skip_serializing_if = "Option::is_none")]
        long_factors: Option<Vec<f64>>,
        original_positions: f64,
        attention_factor: f64,
    },
}

/// The keys of the scaling, with the config that hears of their faults.
struct Keys<'a> {
    config: &'a mut Config,
    values: Map<String, Value>,
}

impl Description {
    /// The length of the longest text that gets LongRoPE's short factors, if there can be longer ones.
    pub fn short_rope_positions(&self) -> Option<usize> {
        match self.rope.as_ref()?.scaling {
            RopeScaling::LongRope { long_factors: Some(_), original_positions, .. } => {
                Some(original_positions as usize)
            }
            _ => None,
        }
    }

    /// `partial` is the share of a head that turns by default, for a family that can turn a part.
    pub(crate) fn with_rope(self, config: &mut Config, partial: Option<f64>, pairs: Pairs) -> Self {
        refuse_ambiguous_spellings(config, self.gguf.name == "gemma3");
        let mut keys = Keys::new(config);
        let base = keys.setting("rope_theta").unwrap_or(10_000.0);
        let share = keys.setting("partial_rotary_factor").or(partial).unwrap_or(1.0);
        if share > 1.0 || (partial.is_none() && share != 1.0) {
            keys.config.ignored("partial_rotary_factor", &share.into(), &1.into());
        }
        let features = (self.head_size as f64 * share.min(1.0)) as usize;
        let (kind, scaling) = (keys.kind(), keys.scaling(&self, features));
        keys.refuse_idle_overrides(&kind);
        let positions = match &scaling {
            RopeScaling::LongRope { original_positions, .. } if !config.long_context => {
                self.positions.min(*original_positions as usize)
            }
            _ => self.positions,
        };
        if matches!(scaling, RopeScaling::Llama3 { .. } | RopeScaling::LongRope { .. })
            && self.gguf.divisors.is_empty()
        {
            config.ignored("rope_scaling", &kind.into(), &"default".into());
        }
        if features == 0 || !features.is_multiple_of(2) {
            config.refuse(format!("rotary positions need an even head size, not {features}"), "correct it");
        }
        Self { rope: Some(Rope { base, scaling, features, pairs }), positions, ..self }
    }
}

/// Refuses rotary settings of which `transformers` silently drops a part. Nobody can tell which the model was tuned with.
fn refuse_ambiguous_spellings(config: &mut Config, has_layer_types: bool) {
    let [old, new] = SPELLINGS.map(|key| config.peek(key).cloned().unwrap_or_default());
    let is_filled = |value: &Value| value.as_object().is_some_and(|keys| !keys.is_empty());
    let (full, sliding) = (&new["full_attention"], &new["sliding_attention"]);
    if !has_layer_types && !sliding.is_null() && sliding != full {
        config.refuse(
            "`rope_parameters.sliding_attention` differs from `full_attention`, but this family has one setting",
            "give one setting for all layers",
        );
    }
    if SPELLINGS.iter().any(|key| config.is_overridden(key)) {
        return;
    }
    if has_layer_types {
        if is_filled(&new) && full.is_null() && sliding.is_null() {
            config.refuse(
                "`rope_parameters` names no layer type, so `transformers` ignores it",
                "put its keys under `rope_parameters.full_attention`",
            );
        }
        for (name, keys) in [("rope_scaling", &old), ("rope_parameters.sliding_attention", sliding)] {
            if keys["rope_type"].is_null() && keys["type"].as_str().is_some_and(|kind| kind != "default") {
                config.refuse(format!("`{name}.type` is not read for this family"), "spell it `rope_type`");
            }
        }
        return;
    }
    for (key, usual) in [("rope_theta", 10_000.0), ("partial_rotary_factor", 1.0)] {
        let beside = config.peek(key).and_then(Value::as_f64).unwrap_or(usual);
        let is_dropped = is_filled(&old) && old[key].is_null() && !config.is_overridden(key);
        if is_dropped && new[key].as_f64().is_some_and(|nested| nested != beside) {
            config.refuse(
                format!(
                    "`rope_scaling` replaces all of `rope_parameters` in `transformers`, its `{key}` too"
                ),
                "move the keys of `rope_scaling` into `rope_parameters`",
            );
        }
    }
}

impl<'a> Keys<'a> {
    fn new(config: &'a mut Config) -> Self {
        let [old, new] = SPELLINGS.map(|key| {
            let found = config.get(key);
            match found.as_ref().map(|found| found.get("full_attention").unwrap_or(found)) {
                Some(Value::Object(keys)) => Some(keys.clone()),
                None => None,
                Some(_) => {
                    config.malformed(key, "an object", found);
                    None
                }
            }
        });
        // As in transformers, the old spelling wins. An override wins over both.
        let scaling = match SPELLINGS.map(|key| config.is_overridden(key)) {
            [true, _] => old.clone(),
            [false, true] => new.clone(),
            [false, false] => old.clone().filter(|keys| !keys.is_empty()).or(new.clone()),
        };
        let mut values = scaling.unwrap_or_default();
        values.retain(|key, value| !value.is_null() && !config.is_overridden(key));
        for key in ["rope_theta", "partial_rotary_factor"] {
            let nested = || Some(new.as_ref()?.get(key)?.clone());
            let beside = config.get(key);
            let under = if config.is_overridden(key) { beside } else { nested().or(beside) };
            values.extend(under.filter(|_| !values.contains_key(key)).map(|value| (key.into(), value)));
        }
        Self { config, values }
    }

    /// A checkpoint's config may hold anything, but what a spec sets must take effect.
    fn refuse_idle_overrides(&mut self, kind: &str) {
        let own: &[&str] = match kind {
            "default" | "dynamic" => &[],
            "linear" => &["factor"],
            "llama3" => &["factor", ORIGINAL, "low_freq_factor", "high_freq_factor"],
            "yarn" => &[
                "factor",
                ORIGINAL,
                "attention_factor",
                "mscale",
                "mscale_all_dim",
                "beta_fast",
                "beta_slow",
                "truncate",
            ],
            "longrope" => &["factor", ORIGINAL, "attention_factor", "short_factor", "long_factor"],
            _ => return,
        };
        let known = [&["rope_type", "type", "rope_theta", "partial_rotary_factor"], own].concat();
        let config = &mut *self.config;
        let outer: Vec<_> = SPELLINGS.into_iter().filter(|key| config.is_overridden(key)).collect();
        if outer.len() > 1 {
            return config.refuse("`rope_scaling` and `rope_parameters` are one setting", "keep one of them");
        }
        let Some((outer, found)) = outer.first().and_then(|key| Some((key, config.peek(key)?.clone())))
        else {
            return;
        };
        for (key, value) in found.get("full_attention").unwrap_or(&found).as_object().into_iter().flatten() {
            let is_beaten = (key == ORIGINAL || config.is_overridden(key))
                && config.peek(key).is_some_and(|beside| beside.as_f64() != value.as_f64());
            let hint = match known.contains(&key.as_str()) {
                true if is_beaten => format!("the `{key}` beside `{outer}` wins; override that one"),
                true => continue,
                false if kind == "dynamic" => {
                    "it changes nothing within the model's positions; use `yarn` or `linear`".into()
                }
                false => suggest(key, &known),
            };
            config.refuse(format!("`{outer}.{key:.100}` has no effect on {kind} scaling"), hint);
        }
    }

    fn setting(&mut self, key: &str) -> Option<f64> {
        self.values.contains_key(key).then(|| self.number(key))
    }

    fn number(&mut self, key: &str) -> f64 {
        self.config.positive(key, self.values.get(key).cloned())
    }

    fn kind(&self) -> String {
        match self.values.get("rope_type").or(self.values.get("type")) {
            // Early Phi-3 configs have these names for LongRoPE.
            Some(kind) if (kind == "su" || kind == "yarn") && self.values.contains_key("long_factor") => {
                "longrope".into()
            }
            Some(kind) => kind.as_str().map_or(kind.to_string(), str::to_lowercase),
            None if self.values.contains_key("factor") => "null".into(),
            None => "default".into(),
        }
    }

    /// The one beside the scaling wins, as in transformers.
    fn original_positions(&mut self, model: &Description) -> f64 {
        self.config.optional(ORIGINAL).or_else(|| self.setting(ORIGINAL)).unwrap_or(model.positions as f64)
    }

    fn scaling(&mut self, model: &Description, features: usize) -> RopeScaling {
        match self.kind().as_str() {
            // Dynamic NTK changes nothing within the model's positions, and no engine goes beyond them.
            "default" | "dynamic" => RopeScaling::None,
            "linear" => RopeScaling::Linear { factor: self.number("factor") },
            "llama3" => RopeScaling::Llama3 {
                factor: self.number("factor"),
                low: self.number("low_freq_factor"),
                high: self.number("high_freq_factor"),
                original_positions: self.original_positions(model),
            },
            "yarn" => self.yarn(model),
            "longrope" => self.long_rope(model, features),
            kind => {
                self.config.refuse(
                    format!("the rotary scaling \"{kind:.100}\" is not supported"),
                    "the supported kinds are default, linear, llama3, yarn, longrope and dynamic",
                );
                RopeScaling::None
            }
        }
    }

    fn yarn(&mut self, model: &Description) -> RopeScaling {
        for (key, built_in) in [("beta_fast", json!(32)), ("beta_slow", json!(1)), ("truncate", json!(true))]
        {
            let same =
                |found: &Value| found.as_f64() == built_in.as_f64() && found.as_bool() == built_in.as_bool();
            if let Some(found) = self.values.get(key).filter(|found| !same(found)) {
                self.config.ignored(key, found, &built_in);
            }
        }
        let original_positions = self.original_positions(model);
        let factor = self.setting("factor").unwrap_or(model.positions as f64 / original_positions);
        let grown = |scale: f64| 1.0 + 0.1 * scale * factor.max(1.0).ln();
        let scale = |key: &str| self.values.get(key).and_then(Value::as_f64).filter(|scale| *scale > 0.0);
        let usual =
            scale("mscale").zip(scale("mscale_all_dim")).map_or(grown(1.0), |(a, b)| grown(a) / grown(b));
        let attention_factor = self.setting("attention_factor").unwrap_or(usual);
        RopeScaling::Yarn { factor, original_positions, attention_factor }
    }

    fn factors(&mut self, key: &str, features: usize) -> Vec<f64> {
        let found = self.values.get(key).cloned();
        let listed =
            found.as_ref().and_then(Value::as_array).filter(|all| all.len() == features / 2).cloned();
        if listed.is_none() {
            self.config.malformed(key, &format!("a list of {} numbers", features / 2), found);
        }
        listed.into_iter().flatten().map(|one| self.config.positive(key, Some(one))).collect()
    }

    fn long_rope(&mut self, model: &Description, features: usize) -> RopeScaling {
        let factors = self.factors("short_factor", features);
        let long_factors = self.config.long_context.then(|| self.factors("long_factor", features));
        let original_positions = self.original_positions(model).max(2.0);
        let factor = self.setting("factor").unwrap_or(model.positions as f64 / original_positions);
        let usual = (1.0 + factor.max(1.0).ln() / original_positions.ln()).sqrt();
        let attention_factor = self.setting("attention_factor").unwrap_or(usual);
        RopeScaling::LongRope { factors, long_factors, original_positions, attention_factor }
    }
}
