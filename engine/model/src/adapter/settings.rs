//! Reads an adapter's `adapter_config.json`.

use regex::{Regex, RegexBuilder};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::keys;
use super::targets::{Targets, ends_with_any, layer_of};
use crate::files::ADAPTER_CONFIG;
use crate::{Files, Problem, Result};

const MAX_PATTERNS: usize = 4096;
const MAX_COMPILED_PATTERN_BYTES: usize = 1 << 17;
/// The other values of `init_lora_weights` take a part out of the base model's weights.
const MERGEABLE_INITIALIZATIONS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// `peft` uses this rank, and the alpha below, if the config gives none.
const DEFAULT_RANK: usize = 8;
const DEFAULT_ALPHA: f64 = 8.0;

/// An entry of `rank_pattern` or `alpha_pattern`: the value for the modules whose names match.
struct PatternValue {
    pattern: Regex,
    value: f64,
}

/// The keys of a LoRA's config that take effect, under their names in `peft`.
#[derive(Deserialize, Default)]
#[serde(default)]
pub struct LoraSettings {
    /// The rank.
    r: Option<usize>,
    lora_alpha: Option<f64>,
    use_rslora: bool,
    pub use_dora: bool,
    pub ensure_weight_tying: bool,
    modules_to_save: Vec<String>,
    trainable_token_indices: Value,
    target_parameters: Vec<String>,
    /// The first version of `peft` that wrote this key is 0.18.
    peft_version: String,
    #[serde(skip)]
    rank_patterns: Vec<PatternValue>,
    #[serde(skip)]
    alpha_patterns: Vec<PatternValue>,
    #[serde(skip)]
    targets: Targets,
}

/// Reads the config without its nulls, and checks its `peft_type`. `spec_key` is the key that names the adapter.
pub fn read_adapter_config(files: &Files, peft_type: &str, spec_key: &str) -> Result<Map<String, Value>> {
    let mut values = files.object(ADAPTER_CONFIG)?;
    values.retain(|_, value| !value.is_null());
    let actual_type = values.get("peft_type").unwrap_or(&Value::Null);
    if actual_type != peft_type {
        let message = format!(
            "`{spec_key}`: the adapter's `peft_type` is {:.100}, not \"{peft_type}\"",
            actual_type.to_string()
        );
        let hint =
            "LoRA goes in `model.lora`, and prompt tuning in `model.prompt_tuning`; other kinds are not read";
        return Err(Problem::new(message, hint).into());
    }
    Ok(values)
}

impl LoraSettings {
    pub fn load(files: &Files) -> Result<Self> {
        let values = read_adapter_config(files, "LORA", "model.lora")?;
        if let Some(key) = keys::first_unknown(&values, keys::LORA) {
            return Err(keys::unmergeable(key, &values[key]).into());
        }
        let values = Value::from(values);
        let initialization = &values["init_lora_weights"];
        if initialization
            .as_str()
            .is_some_and(|method| !MERGEABLE_INITIALIZATIONS.contains(&method.to_lowercase().as_str()))
        {
            return Err(keys::unmergeable("init_lora_weights", initialization).into());
        }
        let settings =
            Self::deserialize(&values).map_err(|cause| Problem::malformed(ADAPTER_CONFIG, cause))?;
        if settings.r == Some(0) {
            return Err(Problem::malformed(ADAPTER_CONFIG, "`r` is 0").into());
        }
        Ok(Self {
            rank_patterns: read_patterns(&values, "rank_pattern")?,
            alpha_patterns: read_patterns(&values, "alpha_pattern")?,
            targets: Targets::read(&values)?,
            ..settings
        })
    }

    /// Refuses a LoRA that `peft` would not load. `module` is its name in the adapter.
    pub fn require_target(&self, module: &str) -> Result<(), Problem> {
        // To keep the embedding and the head tied, peft adds either of them to the targets by itself.
        if self.ensure_weight_tying && layer_of(module).is_none() {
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

    /// Whether `peft` gives a LoRA to the parameter of this name.
    pub fn targets_parameter(&self, parameter: &str) -> bool {
        ends_with_any(parameter, &self.target_parameters)
    }

    /// Whether the `peft` that saved the adapter told a stack's outputs from its inputs.
    pub fn knows_stack_orientation(&self) -> bool {
        let version: Vec<u32> = self.peft_version.split('.').map_while(|part| part.parse().ok()).collect();
        version[..] >= [0, 19, 1][..]
    }

    /// The rank of a module's update. `module` is its name in the adapter.
    pub fn rank(&self, module: &str) -> usize {
        match first_match(&self.rank_patterns, module) {
            Some(rank) => (rank as usize).max(1),
            None => self.r.unwrap_or(DEFAULT_RANK),
        }
    }

    /// The factor of a module's update. `module` is its name in the adapter.
    pub fn scale(&self, module: &str) -> f64 {
        let alpha = first_match(&self.alpha_patterns, module).or(self.lora_alpha).unwrap_or(DEFAULT_ALPHA);
        let rank = self.rank(module) as f64;
        if self.use_rslora { alpha / rank.sqrt() } else { alpha / rank }
    }

    pub fn is_module_to_save(&self, module: &str) -> bool {
        self.modules_to_save.iter().any(|name| names_module(module, name))
    }

    /// The tokens whose rows were trained in this module. The config has one list, or one for each module.
    pub fn trained_token_ids(&self, module: &str) -> Vec<usize> {
        let ids = match &self.trainable_token_indices {
            Value::Object(by_module) => {
                by_module.iter().find(|(name, _)| names_module(module, name)).map(|(_, ids)| ids)
            }
            ids => Some(ids),
        };
        ids.and_then(|ids| Vec::deserialize(ids).ok()).unwrap_or_default()
    }
}

/// Whether a name in the config means this module. The canonical name may lack a prefix that the config's name has.
fn names_module(module: &str, name: &str) -> bool {
    module.ends_with(name) || name.ends_with(&format!(".{module}"))
}

/// Reads `rank_pattern` or `alpha_pattern`. A pattern matches the end of a module's name, from a dot on.
fn read_patterns(values: &Value, key: &str) -> Result<Vec<PatternValue>, Problem> {
    let mut patterns = Vec::new();
    for (source, value) in values[key].as_object().into_iter().flatten() {
        let compiled = RegexBuilder::new(&format!(r"^(.*\.)?({source})$"))
            .size_limit(MAX_COMPILED_PATTERN_BYTES)
            .build();
        match (compiled, value.as_f64()) {
            (Ok(pattern), Some(value)) if patterns.len() < MAX_PATTERNS => {
                patterns.push(PatternValue { pattern, value })
            }
            _ => {
                return Err(Problem::malformed(
                    ADAPTER_CONFIG,
                    format!("`{source:.100}` in `{key}` cannot be read"),
                ));
            }
        }
    }
    Ok(patterns)
}

fn first_match(patterns: &[PatternValue], module: &str) -> Option<f64> {
    patterns.iter().find(|entry| entry.pattern.is_match(module)).map(|entry| entry.value)
}
