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

    /// A file of the checkpoint that does not hold what its name promises.
    pub fn malformed(file: &str, cause: impl std::fmt::Display) -> Self {
        Self::new(format!("{file}: {cause}"), "correct the file, or get it again from the model's publisher")
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The same input would fail again.
    #[error(transparent)]
    Problem(#[from] Problem),
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
}

impl Error {
    /// For `map_err`: names the file that an I/O error is about.
    pub fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Io { path: path.to_owned(), source }
    }
}

/// The valid word that a misspelt one is closest to, if any is close.
pub fn nearest<'a>(word: &str, valid: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(64).collect::<String>().to_lowercase();
    let scored = valid.into_iter().map(|valid| {
        let typo = strsim::normalized_damerau_levenshtein(&word, valid);
        (typo.max(strsim::jaro_winkler(&word, valid) - 0.3) + typo / 100.0, valid)
    });
    let best = scored.reduce(|best, next| if next.0 > best.0 { next } else { best });
    best.filter(|(score, _)| *score >= 0.5).map(|(_, valid)| valid)
}
