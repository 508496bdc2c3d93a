//! `adapter_config.json`.

use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::keys;
use super::targets::Targets;
use crate::files::ADAPTER_CONFIG;
use crate::{Files, Problem, Result};

const MAX_PATTERNS: usize = 4096;
/// The other ways to start an adapter take a part out of the base's weights.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Settings {
    r: Option<usize>,
    lora_alpha: Option<f64>,
    use_rslora: bool,
    pub use_dora: bool,
    pub ensure_weight_tying: bool,
    modules_to_save: Vec<String>,
    trainable_token_indices: Value,
    #[serde(skip)]
    ranks: Vec<(Regex, f64)>,
    #[serde(skip)]
    alphas: Vec<(Regex, f64)>,
    #[serde(skip)]
    targets: Targets,
}

/// Without its nulls. `key` is the spec's key for an adapter of this kind.
pub fn of_kind(files: &Files, kind: &str, key: &str) -> Result<Map<String, Value>> {
    let mut values = files.object(ADAPTER_CONFIG)?;
    values.retain(|_, value| !value.is_null());
    match values.get("peft_type").unwrap_or(&Value::Null) {
        found if found == kind => Ok(values),
        found => Err(Problem::new(
            format!("`{key}`: the adapter's `peft_type` is {:.100}, not \"{kind}\"", found.to_string()),
            "LoRA goes in `model.lora`, and prompt tuning in `model.prompt_tuning`; other kinds are not read",
        )
        .into()),
    }
}

impl Settings {
    pub fn load(files: &Files) -> Result<Self> {
        let values = of_kind(files, "LORA", "model.lora")?;
        if let Some(key) = keys::first_unknown(&values, keys::LORA) {
            return Err(keys::unmergeable(key, &values[key]).into());
        }
        let values = Value::from(values);
        let start = &values["init_lora_weights"];
        if start.as_str().is_some_and(|way| !PLAIN_STARTS.contains(&way.to_lowercase().as_str())) {
            return Err(keys::unmergeable("init_lora_weights", start).into());
        }
        let settings =
            Self::deserialize(&values).map_err(|cause| Problem::malformed(ADAPTER_CONFIG, cause))?;
        if settings.r == Some(0) {
            return Err(Problem::malformed(ADAPTER_CONFIG, "`r` is 0").into());
        }
        Ok(Self {
            ranks: patterns(&values, "rank_pattern")?,
            alphas: patterns(&values, "alpha_pattern")?,
            targets: Targets::read(&values)?,
            ..settings
        })
    }

    /// Refuses a LoRA that `peft` would not load. `module` is its name in the adapter.
    pub fn require_target(&self, module: &str) -> Result<(), Problem> {
        // To keep the two tied, peft adds the embedding or the head to the targets by itself.
        let is_in_a_layer = module.split('.').any(|part| part.parse::<usize>().is_ok());
        if self.ensure_weight_tying && !is_in_a_layer {
            return Ok(());
        }
        let Some(key) = self.targets.excluding_key(module)? else { return Ok(()) };
        Err(Problem::new(
            format!(
                "{ADAPTER_CONFIG}: `{key}` leaves out `{module:.200}`, but the adapter has tensors for it"
            ),
            "peft would drop them. Check that the file belongs to these tensors, or save the adapter again",
        ))
    }

    pub fn rank_and_scale(&self, module: &str) -> (usize, f64) {
        let first = |all: &[(Regex, f64)]| {
            all.iter().find(|(pattern, _)| pattern.is_match(module)).map(|(_, value)| *value)
        };
        let rank = first(&self.ranks).map_or(self.r.unwrap_or(8), |rank| (rank as usize).max(1));
        let alpha = first(&self.alphas).or(self.lora_alpha).unwrap_or(8.0);
        (rank, alpha / if self.use_rslora { (rank as f64).sqrt() } else { rank as f64 })
    }

    pub fn saves(&self, module: &str) -> bool {
        self.modules_to_save.iter().any(|name| is_meant(module, name))
    }

    pub fn token_ids(&self, module: &str) -> Vec<usize> {
        let ids = match &self.trainable_token_indices {
            Value::Object(all) => all.iter().find(|(name, _)| is_meant(module, name)).map(|(_, ids)| ids),
            ids => Some(ids),
        };
        ids.and_then(|ids| Vec::deserialize(ids).ok()).unwrap_or_default()
    }
}

/// A module's usual name may lack a prefix that the adapter's has.
fn is_meant(module: &str, name: &str) -> bool {
    module.ends_with(name) || name.ends_with(&format!(".{module}"))
}

/// A pattern matches the end of a module's name, from a dot on. The first that matches counts.
fn patterns(values: &Value, key: &str) -> Result<Vec<(Regex, f64)>, Problem> {
    let all = values[key].as_object().into_iter().flatten().enumerate().map(|(index, (pattern, value))| {
        let regex = regex::RegexBuilder::new(&format!(r"^(.*\.)?({pattern})$")).size_limit(1 << 17).build();
        let read = regex.ok().zip(value.as_f64()).filter(|_| index < MAX_PATTERNS);
        read.ok_or_else(|| {
            Problem::malformed(ADAPTER_CONFIG, format!("`{pattern:.100}` in `{key}` cannot be read"))
        })
    });
    all.collect()
}
