//! Specs: what users write, and the jobs that they define.

mod check;
mod file;
mod keys;
mod later;
mod rules;
mod yaml;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use enginery_model::{Files, Problem, digest, files};
pub use file::{Document, default_name, read};
pub use keys::{Serve, Spec, schema};
pub use rules::{is_hub_id, is_revision};
use serde::{Deserialize, Serialize};

use crate::host;

/// A valid spec, with all that it refers to.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    pub place: Place,
    /// The line of each key that the spec gives.
    lines: BTreeMap<String, usize>,
    pub spec: Spec,
    pub origin: Origin,
    /// The contents of `model.chat_template`.
    pub template: Option<String>,
    /// The contents of `validate.file`.
    pub gate_text: Option<String>,
}

/// Where a job's checkpoint comes from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Hub { repo: String, revision: String },
    Folder { path: PathBuf, stamp: String },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub file: String,
    /// 0 for a job that has no file.
    pub line: usize,
}

impl Job {
    /// The job of a spec that only names a model on the Hub.
    pub fn of_hub_model(repo: &str, revision: Option<&str>) -> Self {
        Self {
            name: repo.rsplit('/').next().unwrap_or(repo).into(),
            place: Place { file: repo.into(), line: 0 },
            lines: BTreeMap::new(),
            spec: Spec::default(),
            origin: Origin::Hub { repo: repo.into(), revision: revision.unwrap_or("main").into() },
            template: None,
            gate_text: None,
        }
    }

    /// A digest of all that a build depends on. Names, places and `serve` are not part of it.
    pub fn inputs(&self) -> String {
        let Spec { target, quantization, validate, .. } = &self.spec;
        let validate = keys::Validate { file: None, ..validate.clone() };
        digest::of_value(&(&self.origin, &self.template, &self.gate_text, target, quantization, validate))
    }

    /// Where a key is, or else the spec.
    pub fn place_of(&self, key: &str) -> Place {
        Place { line: self.lines.get(key).copied().unwrap_or(self.place.line), ..self.place.clone() }
    }

    pub fn aliases(&self) -> &[String] {
        self.spec.serve.as_ref().map_or(&[], |serve| &serve.aliases)
    }
}

impl Origin {
    pub fn folder(path: PathBuf) -> Self {
        Self::Folder { stamp: Self::stamp(&path), path }
    }

    /// Changes when a file that a build would read does.
    pub fn stamp(folder: &Path) -> String {
        let found = Files::in_folder(folder).unwrap_or_default().0.into_iter();
        let found = found.filter(|(name, _)| files::is_used(name));
        digest::of_value(&found.map(|(name, path)| (name, host::stamp(&path).ok())).collect::<Vec<_>>())
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hub { repo, revision } if revision == "main" => f.write_str(repo),
            Self::Hub { repo, revision } => write!(f, "{repo}@{revision}"),
            Self::Folder { path, .. } => write!(f, "{}", path.display()),
        }
    }
}

impl Place {
    pub fn problem(&self, message: impl fmt::Display, hint: impl Into<String>) -> Problem {
        Problem::new(format!("{self}: {message}"), hint)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.line == 0 { f.write_str(&self.file) } else { write!(f, "{}:{}", self.file, self.line) }
    }
}

/// A problem at a line of the file that is being read.
#[derive(Debug, Clone, PartialEq)]
struct Fault {
    line: usize,
    problem: Problem,
}

impl Fault {
    fn new(line: usize, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { line, problem: Problem::new(message, hint) }
    }
}
