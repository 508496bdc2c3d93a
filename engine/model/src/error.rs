//! The crate's errors, each with a hint for the user, and suggestions for misspelt words.

use std::io;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Something that is wrong with an input, and what to do about it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub message: String,
    pub hint: String,
}

impl Problem {
    pub fn new(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { message: message.into(), hint: hint.into() }
    }

    /// The problem of a checkpoint's file that does not hold what its name promises.
    pub fn malformed(file: &str, cause: impl std::fmt::Display) -> Self {
        Self::new(format!("{file}: {cause}"), "correct the file, or get it again from the model's publisher")
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The input is at fault, so a retry would fail again.
    #[error(transparent)]
    Problem(#[from] Problem),
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
}

impl Error {
    /// Returns a function for `map_err` that adds the file's path to an I/O error.
    pub fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Io { path: path.to_owned(), source }
    }
}

/// Lets `?` pass an error on from a function that lists all problems.
impl From<Error> for Vec<Problem> {
    fn from(error: Error) -> Self {
        match error {
            Error::Problem(problem) => vec![problem],
            Error::Io { .. } => vec![Problem::new(error.to_string(), "check the file and its permissions")],
        }
    }
}

/// Only this much of a misspelt word is compared, which bounds the time that it takes.
const MAX_COMPARED_CHARACTERS: usize = 64;
const MIN_SIMILARITY: f64 = 0.5;

/// The valid word that a misspelt one is closest to, if any is close. Of equally close ones, the first wins.
pub fn nearest<'a>(word: &str, valid: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.chars().take(MAX_COMPARED_CHARACTERS).collect::<String>().to_lowercase();
    let mut best = None;
    for candidate in valid {
        let score = similarity(&word, candidate);
        if score >= MIN_SIMILARITY && best.is_none_or(|(_, best_score)| score > best_score) {
            best = Some((candidate, score));
        }
    }
    best.map(|(candidate, _)| candidate)
}

/// Edit distance finds typos, and Jaro-Winkler finds words with the same start. Edit distance also breaks ties.
fn similarity(word: &str, candidate: &str) -> f64 {
    let by_edits = strsim::normalized_damerau_levenshtein(word, candidate);
    // Jaro-Winkler rates even unrelated words highly, so its score is lowered.
    let by_prefix = strsim::jaro_winkler(word, candidate) - 0.3;
    by_edits.max(by_prefix) + by_edits / 100.0
}

#[cfg(test)]
mod tests {
    use super::nearest;

    #[test]
    fn a_word_is_suggested_only_if_it_is_close() {
        let keys = ["hidden_size", "rope_theta"];
        assert_eq!(nearest("Rope_Tehta", keys), Some("rope_theta"));
        assert_eq!(nearest("zzz", keys), None);
    }
}
