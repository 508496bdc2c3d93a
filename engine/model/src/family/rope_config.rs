//! Reads rotary positions from a config. `transformers` 4 calls their settings `rope_scaling`, and version 5 calls them
//! `rope_parameters`.

use serde_json::{Map, Value, json};

use super::Transformer;
use crate::config::{Config, MAX_POSITIONS, is_truthy, unknown_key_hint};
use crate::{Description, Rope, RopePairing, RopeScaling, YarnRamp};

const OLD_KEY: &str = "rope_scaling";
const NEW_KEY: &str = "rope_parameters";
const BASE: &str = "rope_theta";
const ROTATED_SHARE: &str = "partial_rotary_factor";
const ORIGINAL_POSITIONS: &str = "original_max_position_embeddings";
const DEFAULT_BASE: f64 = 10_000.0;

/// How much of each head a family rotates.
#[derive(Clone, Copy)]
pub enum RotatedShare {
    /// It always rotates the whole head.
    Whole,
    /// It follows `partial_rotary_factor`.
    Configurable { default: f64 },
}

/// Adds rotary positions to a model that has its sizes.
pub fn with_rope(
    mut transformer: Transformer,
    config: &mut Config,
    rotated: RotatedShare,
    pairs: RopePairing,
) -> Transformer {
    let model = &mut transformer.model;
    if matches!(model.gguf.name, "gemma3" | "modern-bert") {
        refuse_unread_layer_settings(config);
    } else {
        refuse_ambiguous_settings(config);
    }
    let mut settings = RopeSettings::new(config);
    let base = settings.optional_number(BASE).unwrap_or(DEFAULT_BASE);
    let features = settings.rotated_features(transformer.attention.head_size, rotated);
    let scaling_type = settings.scaling_type();
    let scaling = settings.scaling(model, features);
    // Ministral 3 keeps the strength of its query temperature among these settings.
    let family_keys: &[&str] = if model.gguf.name == "mistral3" { &["llama_4_scaling_beta"] } else { &[] };
    refuse_ineffective_overrides(config, &scaling_type, family_keys);

    if let RopeScaling::LongRope { original_positions, .. } = scaling
        && !config.long_context
    {
        model.positions = model.positions.min(original_positions as usize);
    }
    // Model cards add YaRN to a config whose `max_position_embeddings` stays the length before scaling.
    if let RopeScaling::Yarn { factor, original_positions, .. } = scaling
        && config.long_context
    {
        let scaled_positions = ((factor * original_positions) as usize).min(MAX_POSITIONS);
        model.positions = model.positions.max(scaled_positions);
    }
    let needs_divisors = matches!(scaling, RopeScaling::Llama3 { .. } | RopeScaling::LongRope { .. });
    if needs_divisors && model.gguf.divisors.is_empty() {
        config.refuse_ignored(OLD_KEY, &scaling_type.into(), &"default".into());
    }
    if features == 0 || !features.is_multiple_of(2) {
        config.refuse(format!("rotary positions need an even head size, not {features}"), "correct it");
    }
    model.rope = Some(Rope { base, scaling, features, pairs });
    transformer
}

/// The factor that YaRN's `mscale_all_dim` gives the scores of latent attention. llama.cpp derives it from the keys of
/// any scaling, so others than YaRN are refused.
pub fn yarn_score_factor(config: &mut Config, model: &Description) -> f64 {
    let settings = RopeSettings::new(config);
    let mscale = settings.values.get("mscale_all_dim").and_then(Value::as_f64).unwrap_or(0.0);
    let scaling_type = settings.scaling_type();
    match model.rope.as_ref().map(|rope| &rope.scaling) {
        Some(&RopeScaling::Yarn { factor, .. }) if factor > 1.0 => (1.0 + 0.1 * mscale * factor.ln()).powi(2),
        _ if scaling_type == "default" => 1.0,
        _ => {
            let cause = format!(
                "this `{OLD_KEY}` of the type \"{scaling_type:.100}\" does not go with latent attention"
            );
            config.refuse(cause, "use `yarn` with a factor above 1, or no scaling");
            1.0
        }
    }
}

fn has_keys(value: &Value) -> bool {
    value.as_object().is_some_and(|keys| !keys.is_empty())
}

/// The settings of the layers without a sliding window, whether or not the object lists them by layer type.
fn full_attention_settings(settings: &Value) -> &Value {
    settings.get("full_attention").unwrap_or(settings)
}

/// For a family with one setting for all layers: refuses configs of which `transformers` silently drops a part.
/// Nobody can tell which part the model was tuned with.
fn refuse_ambiguous_settings(config: &mut Config) {
    let old = config.peek(OLD_KEY).cloned().unwrap_or_default();
    let new = config.peek(NEW_KEY).cloned().unwrap_or_default();
    if !new["sliding_attention"].is_null() && new["sliding_attention"] != new["full_attention"] {
        config.refuse(
            "`rope_parameters.sliding_attention` differs from `full_attention`, but this family has one setting",
            "give one setting for all layers",
        );
    }
    if config.is_overridden(OLD_KEY) || config.is_overridden(NEW_KEY) {
        return;
    }
    for (key, default) in [(BASE, DEFAULT_BASE), (ROTATED_SHARE, 1.0)] {
        let top_level = config.peek(key).and_then(Value::as_f64).unwrap_or(default);
        let is_dropped = has_keys(&old) && old[key].is_null() && !config.is_overridden(key);
        if is_dropped && new[key].as_f64().is_some_and(|nested| nested != top_level) {
            config.refuse(
                format!(
                    "`rope_scaling` replaces all of `rope_parameters` in `transformers`, its `{key}` too"
                ),
                "move the keys of `rope_scaling` into `rope_parameters`",
            );
        }
    }
}

/// Like [`refuse_ambiguous_settings`], for a family with a setting for each layer type.
fn refuse_unread_layer_settings(config: &mut Config) {
    if config.is_overridden(OLD_KEY) || config.is_overridden(NEW_KEY) {
        return;
    }
    let old = config.peek(OLD_KEY).cloned().unwrap_or_default();
    let new = config.peek(NEW_KEY).cloned().unwrap_or_default();
    if has_keys(&new) && new["full_attention"].is_null() && new["sliding_attention"].is_null() {
        config.refuse(
            "`rope_parameters` names no layer type, so `transformers` ignores it",
            "put its keys under `rope_parameters.full_attention`",
        );
    }
    for (name, settings) in
        [(OLD_KEY, &old), ("rope_parameters.sliding_attention", &new["sliding_attention"])]
    {
        if settings["rope_type"].is_null() && settings["type"].as_str().is_some_and(|name| name != "default")
        {
            config.refuse(format!("`{name}.type` is not read for this family"), "spell it `rope_type`");
        }
    }
}

/// A checkpoint's config may hold anything, but every key that a spec sets must take effect.
fn refuse_ineffective_overrides(config: &mut Config, scaling_type: &str, family_keys: &[&str]) {
    let Some(type_keys) = keys_of_scaling(scaling_type) else { return };
    let known_keys = [&["rope_type", "type", BASE, ROTATED_SHARE], type_keys, family_keys].concat();
    let object_key = match (config.is_overridden(OLD_KEY), config.is_overridden(NEW_KEY)) {
        (false, false) => return,
        (true, false) => OLD_KEY,
        (false, true) => NEW_KEY,
        (true, true) => {
            return config.refuse("`rope_scaling` and `rope_parameters` are one setting", "keep one of them");
        }
    };
    let Some(settings) = config.peek(object_key).cloned() else { return };
    for (key, value) in full_attention_settings(&settings).as_object().into_iter().flatten() {
        let hint = if known_keys.contains(&key.as_str()) {
            let top_level_wins = key == ORIGINAL_POSITIONS || config.is_overridden(key);
            let top_level_differs =
                config.peek(key).is_some_and(|top_level| top_level.as_f64() != value.as_f64());
            if !(top_level_wins && top_level_differs) {
                continue;
            }
            format!("the `{key}` beside `{object_key}` wins; override that one")
        } else if scaling_type == "dynamic" {
            "it changes nothing within the model's positions; use `yarn` or `linear`".into()
        } else {
            unknown_key_hint(key, &known_keys)
        };
        config.refuse(format!("`{object_key}.{key:.100}` has no effect on {scaling_type} scaling"), hint);
    }
}

/// The keys that a type of scaling reads, or `None` for a type that is not supported.
fn keys_of_scaling(scaling_type: &str) -> Option<&'static [&'static str]> {
    Some(match scaling_type {
        "default" | "dynamic" => &[],
        "linear" => &["factor"],
        "llama3" => &["factor", ORIGINAL_POSITIONS, "low_freq_factor", "high_freq_factor"],
        "yarn" => &[
            "factor",
            ORIGINAL_POSITIONS,
            "attention_factor",
            "mscale",
            "mscale_all_dim",
            "beta_fast",
            "beta_slow",
            "truncate",
        ],
        "longrope" => &["factor", ORIGINAL_POSITIONS, "attention_factor", "short_factor", "long_factor"],
        _ => return None,
    })
}

/// Reads `rope_scaling` or `rope_parameters`, which must be an object if it is set.
fn read_settings_object(config: &mut Config, key: &str) -> Option<Map<String, Value>> {
    let value = config.get(key)?;
    let settings = full_attention_settings(&value).as_object().cloned();
    if settings.is_none() {
        config.refuse_malformed(key, "an object", Some(value));
    }
    settings
}

/// The rotary settings that count, gathered from wherever the config has them. Problems are recorded in `config`.
struct RopeSettings<'a> {
    config: &'a mut Config,
    values: Map<String, Value>,
}

impl<'a> RopeSettings<'a> {
    fn new(config: &'a mut Config) -> Self {
        let old = read_settings_object(config, OLD_KEY).unwrap_or_default();
        let new = read_settings_object(config, NEW_KEY).unwrap_or_default();
        // As in transformers, the old key wins. An override wins over both.
        let uses_old = config.is_overridden(OLD_KEY) || (!config.is_overridden(NEW_KEY) && !old.is_empty());
        let mut values = if uses_old { old } else { new.clone() };
        // Python takes a null `truncate` for false, whereas a missing one is true.
        if values.get("truncate").is_some_and(Value::is_null) {
            values.insert("truncate".into(), false.into());
        }
        values.retain(|key, value| !value.is_null() && !config.is_overridden(key));

        // These two keys may also come from the top level, or from `rope_parameters` even where `rope_scaling` is used.
        for key in [BASE, ROTATED_SHARE] {
            let top_level = config.get(key);
            let fallback =
                if config.is_overridden(key) { top_level } else { new.get(key).cloned().or(top_level) };
            if let Some(value) = fallback {
                values.entry(key).or_insert(value);
            }
        }
        Self { config, values }
    }

    fn optional_number(&mut self, key: &str) -> Option<f64> {
        if self.values.contains_key(key) { Some(self.required_number(key)) } else { None }
    }

    fn required_number(&mut self, key: &str) -> f64 {
        self.config.require_positive(key, self.values.get(key).cloned())
    }

    fn rotated_features(&mut self, head_size: usize, rotated: RotatedShare) -> usize {
        let default_share = match rotated {
            RotatedShare::Whole => 1.0,
            RotatedShare::Configurable { default } => default,
        };
        let share = self.optional_number(ROTATED_SHARE).unwrap_or(default_share);
        if share > 1.0 || (matches!(rotated, RotatedShare::Whole) && share != 1.0) {
            self.config.refuse_ignored(ROTATED_SHARE, &share.into(), &1.into());
        }
        (head_size as f64 * share.min(1.0)) as usize
    }

    fn scaling_type(&self) -> String {
        match self.values.get("rope_type").or(self.values.get("type")) {
            // Early Phi-3 configs have these names for LongRoPE.
            Some(name) if (name == "su" || name == "yarn") && self.values.contains_key("long_factor") => {
                "longrope".into()
            }
            Some(name) => name.as_str().map_or(name.to_string(), str::to_lowercase),
            // A factor without a type is refused, as a type that is not supported.
            None if self.values.contains_key("factor") => "null".into(),
            None => "default".into(),
        }
    }

    /// The context length before scaling. As in transformers, the key at the config's top level wins.
    fn original_positions(&mut self, model: &Description) -> f64 {
        let top_level = self.config.number(ORIGINAL_POSITIONS);
        top_level.or_else(|| self.optional_number(ORIGINAL_POSITIONS)).unwrap_or(model.positions as f64)
    }

    fn scaling(&mut self, model: &Description, features: usize) -> RopeScaling {
        match self.scaling_type().as_str() {
            // Dynamic NTK changes nothing within the model's positions, and no engine goes beyond them.
            "default" | "dynamic" => RopeScaling::None,
            "linear" => RopeScaling::Linear { factor: self.required_number("factor") },
            "llama3" => RopeScaling::Llama3 {
                factor: self.required_number("factor"),
                low: self.required_number("low_freq_factor"),
                high: self.required_number("high_freq_factor"),
                original_positions: self.original_positions(model),
            },
            "yarn" => self.yarn(model),
            "longrope" => self.long_rope(model, features),
            unknown => {
                self.config.refuse(
                    format!("the rotary scaling \"{unknown:.100}\" is not supported"),
                    "the supported kinds are default, linear, llama3, yarn, longrope and dynamic",
                );
                RopeScaling::None
            }
        }
    }

    fn yarn(&mut self, model: &Description) -> RopeScaling {
        let ramp = self.yarn_ramp(model);
        let truncate = self.values.get("truncate").is_none_or(is_truthy);
        // llama.cpp always truncates. Our runtime corrects that only for the architecture whose published models need it.
        if !truncate && model.gguf.name != "gpt-oss" {
            self.config.refuse_ignored("truncate", &false.into(), &true.into());
        }
        let original_positions = self.original_positions(model);
        let factor = self.optional_number("factor").unwrap_or(model.positions as f64 / original_positions);

        let magnitude = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
        let positive =
            |key: &str| self.values.get(key).and_then(Value::as_f64).filter(|number| *number > 0.0);
        let default_attention_factor = match (positive("mscale"), positive("mscale_all_dim")) {
            (Some(mscale), Some(mscale_all_dim)) => magnitude(mscale) / magnitude(mscale_all_dim),
            _ => magnitude(1.0),
        };
        let attention_factor = self.optional_number("attention_factor").unwrap_or(default_attention_factor);
        RopeScaling::Yarn { factor, original_positions, attention_factor, truncate, ramp }
    }

    fn yarn_ramp(&mut self, model: &Description) -> YarnRamp {
        let mut read = |key: &str, usual: f64| {
            let beta = self.optional_number(key).unwrap_or(usual);
            if beta != usual && !model.gguf.has_yarn_ramp {
                self.config.refuse_ignored(key, &self.values[key], &json!(usual as u64));
            }
            beta
        };
        let YarnRamp { beta_fast, beta_slow } = YarnRamp::USUAL;
        YarnRamp { beta_fast: read("beta_fast", beta_fast), beta_slow: read("beta_slow", beta_slow) }
    }

    fn long_rope(&mut self, model: &Description, features: usize) -> RopeScaling {
        let factors = self.factor_list("short_factor", features / 2);
        let long_factors =
            if self.config.long_context { Some(self.factor_list("long_factor", features / 2)) } else { None };
        // The length is at least 2, because the code below divides by its logarithm.
        let original_positions = self.original_positions(model).max(2.0);
        let factor = self.optional_number("factor").unwrap_or(model.positions as f64 / original_positions);
        let default_attention_factor = (1.0 + factor.max(1.0).ln() / original_positions.ln()).sqrt();
        let attention_factor = self.optional_number("attention_factor").unwrap_or(default_attention_factor);
        RopeScaling::LongRope { factors, long_factors, original_positions, attention_factor }
    }

    /// Reads a list of exactly `count` positive numbers.
    fn factor_list(&mut self, key: &str, count: usize) -> Vec<f64> {
        match self.values.get(key).cloned() {
            Some(Value::Array(items)) if items.len() == count => {
                items.into_iter().map(|item| self.config.require_positive(key, Some(item))).collect()
            }
            value => {
                self.config.refuse_malformed(key, &format!("a list of {count} numbers"), value);
                Vec::new()
            }
        }
    }
}
