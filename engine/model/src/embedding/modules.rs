//! Reads `modules.json`, in which `sentence-transformers` lists the steps of a model.

use std::fmt;

use serde::Deserialize;

use crate::files::{DENSE_CONFIGS, LOGIT_SCORE, MODULES, NORMALIZE, NORMALIZE_AFTER_DENSE, POOLING};
use crate::{Files, Problem, Result};

/// The files of modules that are read, each with its module's class and place in the list.
const MODULE_CONFIGS: [(&str, usize, &str); 6] = [
    ("Pooling", 1, POOLING),
    ("LogitScore", 1, LOGIT_SCORE),
    ("Normalize", 2, NORMALIZE),
    ("Dense", 2, DENSE_CONFIGS[0]),
    ("Dense", 3, DENSE_CONFIGS[1]),
    ("Normalize", 4, NORMALIZE_AFTER_DENSE),
];

/// The list is empty for a checkpoint without the file.
#[derive(Default, Deserialize)]
pub struct Modules(Vec<Module>);

#[derive(Deserialize)]
struct Module {
    /// A Python class, with its package.
    #[serde(rename = "type")]
    class: String,
    /// The folder that holds its files.
    #[serde(default)]
    path: String,
}

impl Modules {
    pub fn read(files: &Files) -> Result<Self> {
        let Some(text) = files.text(MODULES)? else { return Ok(Self::default()) };
        Ok(serde_json::from_str(&text).map_err(|cause| Problem::malformed(MODULES, cause))?)
    }

    /// The classes without their packages.
    pub fn classes(&self) -> Vec<&str> {
        self.0.iter().map(Module::class_name).collect()
    }

    pub fn has(&self, class: &str) -> bool {
        self.classes().contains(&class)
    }

    /// Refuses a module that runs other code, or has other files, than those that are read here.
    pub(super) fn check(&self) -> Result<(), Problem> {
        self.0.iter().enumerate().try_for_each(|(index, module)| module.check(index))
    }

    /// The error for a list that is none of the supported ones.
    pub(super) fn unsupported(&self) -> Problem {
        unsupported(MODULES, format!("the modules {:.200}", self.classes().join(", ")))
    }
}

impl Module {
    fn class_name(&self) -> &str {
        self.class.rsplit('.').next().unwrap_or_default()
    }

    fn check(&self, index: usize) -> Result<(), Problem> {
        if !self.class.starts_with("sentence_transformers.") {
            return Err(unsupported(MODULES, format!("the checkpoint's own code `{:.200}`", self.class)));
        }
        let folder = self.path.trim_start_matches("./").trim_end_matches('/');
        let is_in_place = match self.class_name() {
            "Transformer" => ["", "."].contains(&folder),
            "Normalize" if folder.is_empty() => true,
            class => MODULE_CONFIGS.contains(&(class, index, &format!("{folder}/config.json"))),
        };
        if is_in_place {
            return Ok(());
        }
        Err(Problem::new(
            format!(
                "{MODULES}: the `path` of {} is `{:.200}`, which is not read",
                self.class_name(),
                self.path
            ),
            "load the model with sentence-transformers, and save it again",
        ))
    }
}

/// The error for something that a file of `sentence-transformers` asks for.
pub(super) fn unsupported(file: &str, what: impl fmt::Display) -> Problem {
    Problem::new(
        format!("{file}: {what} cannot be served"),
        "an embedding model is a Transformer, one Pooling (mean, cls, max or last token), and perhaps Normalize; \
         docs/models.md has the other forms, and those of rerankers",
    )
}
