//! The modules to which `peft` gives a LoRA. It drops an adapter's tensors for any other module.

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use crate::Problem;
use crate::files::ADAPTER_CONFIG;

/// It stands for every linear layer. `peft` writes the list in its place when it saves.
const ALL_LINEAR: &str = "all-linear";

#[derive(Default)]
pub struct Targets {
    /// Without it, `peft` chooses by the family, and the tensors show its choice.
    included: Option<Modules>,
    excluded: Option<Modules>,
    /// Empty for all layers.
    layers: Vec<usize>,
}

enum Modules {
    /// Matches the whole of a module's name.
    Pattern(Regex),
    /// Each matches a module's name from a dot on, or all of it.
    Endings(Vec<String>),
}

impl Modules {
    fn read(config: &Value, key: &str) -> Result<Option<Self>, Problem> {
        let malformed = || Problem::malformed(ADAPTER_CONFIG, format!("`{key}` cannot be read"));
        match &config[key] {
            Value::Null => Ok(None),
            Value::String(pattern) if pattern.eq_ignore_ascii_case(ALL_LINEAR) => Ok(None),
            Value::String(pattern) => match Regex::new(&format!("^(?:{pattern})$")) {
                Ok(regex) => Ok(Some(Self::Pattern(regex))),
                Err(cause) => Err(unusable_pattern(key, cause)),
            },
            list => Ok(Some(Self::Endings(Vec::deserialize(list).map_err(|_| malformed())?))),
        }
    }

    /// A pattern that backtracks too much is an error.
    fn contains(&self, module: &str, key: &str) -> Result<bool, Problem> {
        match self {
            Self::Pattern(regex) => regex.is_match(module).map_err(|cause| unusable_pattern(key, cause)),
            Self::Endings(endings) => Ok(endings.iter().any(|ending| {
                let rest = module.strip_suffix(ending.as_str());
                rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
            })),
        }
    }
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
            one => usize::deserialize(one).map(|layer| vec![layer]),
        };
        Ok(Self {
            included: Modules::read(config, "target_modules")?,
            excluded: Modules::read(config, "exclude_modules")?,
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
            Some(Modules::Endings(endings)) if endings.iter().any(|ending| ending == module) => None,
            _ if self.skips_layer_of(module) => Some("layers_to_transform"),
            _ => None,
        })
    }

    fn skips_layer_of(&self, module: &str) -> bool {
        let layer = module.split('.').find_map(|part| part.parse().ok());
        !self.layers.is_empty() && layer.is_none_or(|layer| !self.layers.contains(&layer))
    }
}
