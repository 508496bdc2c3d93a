//! A spec's `labels`, and the selectors of `--select` that match them.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

pub type Labels = BTreeMap<String, String>;

pub const LABEL_RULE: &str =
    "a label's name and value each have 1 to 100 letters, digits, `.`, `_`, `-` or `/`";

/// Whether this can be a label's name or value.
pub fn is_label_text(word: &str) -> bool {
    (1..=100).contains(&word.chars().count())
        && word.chars().all(|c| c.is_alphanumeric() || "._-/".contains(c))
}

/// A condition on labels: `name=value`, `name!=value`, `name` or `!name`, as in Kubernetes.
#[derive(Debug, Clone, PartialEq)]
pub struct Selector {
    name: String,
    value: Option<String>,
    is_negated: bool,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        let has_label = match &self.value {
            Some(value) => labels.get(&self.name) == Some(value),
            None => labels.contains_key(&self.name),
        };
        if self.is_negated { !has_label } else { has_label }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let not = if self.is_negated { "!" } else { "" };
        match &self.value {
            Some(value) => write!(f, "{}{not}={value}", self.name),
            None => write!(f, "{not}{}", self.name),
        }
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let selector = match text.split_once('=') {
            Some((name, value)) => Self {
                name: name.strip_suffix('!').unwrap_or(name).trim().into(),
                // Kubernetes also takes `==`.
                value: Some(value.strip_prefix('=').unwrap_or(value).trim().into()),
                is_negated: name.ends_with('!'),
            },
            None => Self {
                name: text.trim_start_matches('!').trim().into(),
                value: None,
                is_negated: text.starts_with('!'),
            },
        };
        if !is_label_text(&selector.name) || !selector.value.as_deref().is_none_or(is_label_text) {
            return Err(format!("write name=value, name!=value, name or !name; {LABEL_RULE}"));
        }
        Ok(selector)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_mean_what_they_do_in_kubernetes() {
        let labels = Labels::from([("env".into(), "prod".into())]);
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&labels);
        assert!(["env=prod", "env==prod", "env != test", "env", "!team", "team!=a"].into_iter().all(matches));
        assert!(!["env=test", "env!=prod", "team", "!env", "team=prod"].into_iter().any(matches));
        assert!(["", "=prod", "env=", "a b"].iter().all(|text| text.parse::<Selector>().is_err()));
    }
}
