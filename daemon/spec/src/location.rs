//! Locations in a spec file, and the problems that point to them.

use std::fmt;

use enginery_base::error::Error;
use enginery_model::Problem;
use serde::{Deserialize, Serialize};

/// The most characters of a user's text that a message quotes.
const MAX_EXCERPT_CHARS: usize = 100;

/// A file and a line in it, shown as `FILE:LINE`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SpecLocation {
    pub file: String,
    /// The line, counted from 1. It is 0 where there is none, as for a job without a file.
    pub line: usize,
}

impl SpecLocation {
    /// Puts this location before each problem of the error that does not start with the file's name yet. This tells
    /// the user which spec a problem with a checkpoint belongs to.
    pub fn prefix_error(&self, mut error: Error) -> Error {
        let file_prefix = format!("{}:", self.file);
        for problem in &mut error.problems {
            if !problem.message.starts_with(&file_prefix) {
                *problem = self.problem(&problem.message, &problem.hint);
            }
        }
        error
    }

    /// Makes a problem whose message starts with this location.
    pub fn problem(&self, message: impl fmt::Display, hint: impl Into<String>) -> Problem {
        Problem::new(format!("{self}: {message}"), hint)
    }
}

impl fmt::Display for SpecLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.line == 0 { f.write_str(&self.file) } else { write!(f, "{}:{}", self.file, self.line) }
    }
}

/// A problem at a line of the file that is being read. The caller knows the file's name.
#[derive(Debug, Clone, PartialEq)]
pub struct LineProblem {
    pub line: usize,
    pub problem: Problem,
}

impl LineProblem {
    pub(crate) fn new(line: usize, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { line, problem: Problem::new(message, hint) }
    }

    /// Returns the problem with `FILE:LINE` before its message.
    pub fn in_file(self, file: &str) -> Problem {
        let location = SpecLocation { file: file.into(), line: self.line };
        location.problem(self.problem.message, self.problem.hint)
    }
}

/// Shortens a user's text for quoting in a message.
pub fn excerpt(text: &str) -> String {
    let start: String = text.chars().take(MAX_EXCERPT_CHARS).collect();
    if start.len() < text.len() { start + "…" } else { start }
}
