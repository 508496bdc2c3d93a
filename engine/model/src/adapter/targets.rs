//! The modules to which `peft` gives a LoRA. It drops an adapter's tensors for any other module.

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use crate::Problem;
use crate::files::ADAPTER_CONFIG;

/// This value stands for every linear layer. `peft` writes the list in its place when it saves.
const ALL_LINEAR: &str = "all-linear";

/// The keys of a LoRA's config that select modules.
#[derive(Default)]
pub struct Targets {
    /// `target_modules`. Without it, `peft` chooses by the family, and the tensors show its choice.
    included: Option<ModuleFilter>,
    /// `exclude_modules`.
    excluded: Option<ModuleFilter>,
    /// `layers_to_transform`. An empty list means all layers.
    layers: Vec<usize>,
}

enum ModuleFilter {
    /// The pattern must match the whole of a module's name.
    Pattern(Regex),
    /// Each suffix matches a module's name from a dot on, or all of it.
    Suffixes(Vec<String>),
}

impl ModuleFilter {
    fn read(config: &Value, key: &str) -> Result<Option<Self>, Problem> {
        let malformed = || Problem::malformed(ADAPTER_CONFIG, format!("`{key}` cannot be read"));
        match &config[key] {
            Value::Null => Ok(None),
            Value::String(pattern) if pattern.eq_ignore_ascii_case(ALL_LINEAR) => Ok(None),
            Value::String(pattern) => match Regex::new(&format!("^(?:{pattern})$")) {
                Ok(regex) => Ok(Some(Self::Pattern(regex))),
                Err(cause) => Err(unusable_pattern(key, cause)),
            },
            list => Ok(Some(Self::Suffixes(Vec::deserialize(list).map_err(|_| malformed())?))),
        }
    }

    /// Whether the filter selects this module. A pattern that backtracks too much is an error, which names `key`.
    fn contains(&self, module: &str, key: &str) -> Result<bool, Problem> {
        match self {
            Self::Pattern(regex) => regex.is_match(module).map_err(|cause| unusable_pattern(key, cause)),
            Self::Suffixes(suffixes) => Ok(ends_with_any(module, suffixes)),
        }
    }
}

/// Whether one of the suffixes is the name from a dot on, or all of it.
pub fn ends_with_any(name: &str, suffixes: &[String]) -> bool {
    let mut rests = suffixes.iter().filter_map(|suffix| name.strip_suffix(suffix.as_str()));
    rests.any(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// The layer that a module belongs to, which is the first number in its name.
pub fn layer_of(module: &str) -> Option<usize> {
    module.split('.').find_map(|part| part.parse().ok())
}

fn unusable_pattern(key: &str, cause: fancy_regex::Error) -> Problem {
    Problem::new(
        format!("{ADAPTER_CONFIG}: the pattern in `{key}` cannot be matched: {:.200}", cause.to_string()),
        "list the modules' names in its place",
    )
}

impl Targets {
    pub fn read(config: &Value) -> Result<Self, Problem> {
        let layers = match &config["layers_to_transform"] {
            Value::Null => Ok(Vec::new()),
            list @ Value::Array(_) => Vec::deserialize(list),
            single_layer => usize::deserialize(single_layer).map(|layer| vec![layer]),
        };
        Ok(Self {
            included: ModuleFilter::read(config, "target_modules")?,
            excluded: ModuleFilter::read(config, "exclude_modules")?,
            layers: layers
                .map_err(|_| Problem::malformed(ADAPTER_CONFIG, "`layers_to_transform` cannot be read"))?,
        })
    }

    /// The key that keeps a LoRA from this module, if any does.
    pub fn excluding_key(&self, module: &str) -> Result<Option<&'static str>, Problem> {
        if let Some(excluded) = &self.excluded
            && excluded.contains(module, "exclude_modules")?
        {
            return Ok(Some("exclude_modules"));
        }
        Ok(match &self.included {
            Some(included) if !included.contains(module, "target_modules")? => Some("target_modules"),
            // A module that is listed under its whole name is a target in any layer.
            Some(ModuleFilter::Suffixes(suffixes)) if suffixes.iter().any(|suffix| suffix == module) => None,
            _ if self.skips_layer_of(module) => Some("layers_to_transform"),
            _ => None,
        })
    }

    fn skips_layer_of(&self, module: &str) -> bool {
        !self.layers.is_empty() && layer_of(module).is_none_or(|layer| !self.layers.contains(&layer))
    }
}
