//! `labels`, and `--select`.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

pub type Labels = BTreeMap<String, String>;

pub const WORD_RULE: &str =
    "a label's name and value each have 1 to 100 letters, digits, `.`, `_`, `-` or `/`";

pub fn is_word(word: &str) -> bool {
    (1..=100).contains(&word.chars().count())
        && word.chars().all(|c| c.is_alphanumeric() || "._-/".contains(c))
}

/// `name=value`, `name!=value`, `name` or `!name`, as in Kubernetes.
#[derive(Debug, Clone, PartialEq)]
pub struct Selector {
    name: String,
    value: Option<String>,
    wanted: bool,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        let found = labels
            .get(&self.name)
            .is_some_and(|found| self.value.as_ref().is_none_or(|value| value == found));
        found == self.wanted
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let not = if self.wanted { "" } else { "!" };
        match &self.value {
            Some(value) => write!(f, "{}{not}={value}", self.name),
            None => write!(f, "{not}{}", self.name),
        }
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value, negated) = match text.trim().split_once('=') {
            Some((name, value)) => (name.strip_suffix('!').unwrap_or(name), Some(value), name.ends_with('!')),
            None => (text.trim().trim_start_matches('!'), None, text.trim().starts_with('!')),
        };
        let (name, value) = (name.trim(), value.map(|value| value.strip_prefix('=').unwrap_or(value).trim()));
        if !is_word(name) || !value.is_none_or(is_word) {
            return Err(format!("write name=value, name!=value, name or !name; {WORD_RULE}"));
        }
        Ok(Self { name: name.into(), value: value.map(String::from), wanted: !negated })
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
