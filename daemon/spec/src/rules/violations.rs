//! Collects the rules that a spec breaks.

use crate::location::{LineProblem, excerpt};
use crate::yaml::YamlNode;

pub const REMOVE_IT: &str = "remove it";
pub const REMOVE_ONE: &str = "remove one of the two";
pub const HUB_ID_HINT: &str = "write `owner/name`, not a URL";
pub const REVISION_HINT: &str = "name a branch, a tag or a commit";

/// The problems of one spec so far, each at the line of its dotted key.
pub struct Violations<'a> {
    root: &'a YamlNode,
    pub problems: Vec<LineProblem>,
}

impl<'a> Violations<'a> {
    pub fn new(root: &'a YamlNode) -> Self {
        Self { root, problems: Vec::new() }
    }

    /// Adds the message "`KEY` PREDICATE".
    pub fn add(&mut self, key: &str, predicate: &str, hint: &str) {
        self.add_message(key, format!("`{key}` {predicate}"), hint);
    }

    /// Adds the message "`KEY` cannot be `VALUE`".
    pub fn add_invalid_value(&mut self, key: &str, value: &str, hint: &str) {
        self.add(key, &format!("cannot be `{}`", excerpt(value)), hint);
    }

    /// Adds the message "`KEY` must be EXPECTED, but it is `VALUE`".
    pub fn add_wrong_form(&mut self, key: &str, expected: &str, value: &str, hint: &str) {
        self.add(key, &format!("must be {expected}, but it is `{}`", excerpt(value)), hint);
    }

    pub fn add_message(&mut self, key: &str, message: String, hint: &str) {
        self.problems.push(LineProblem::new(self.root.line_of(key), message, hint));
    }
}
