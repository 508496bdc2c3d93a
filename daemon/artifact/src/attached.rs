//! What is served beside an engine: its adapters and its draft. Each is a folder like an engine's, so a change to
//! one compiles nothing else.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use enginery_base::error::Result;
use enginery_model::files::GGUF;
use enginery_runtime::{Load, Tuning};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::engine;
use crate::report::Report;

/// In a folder that `enginery build` wrote, the folder that holds them.
pub const ATTACHED: &str = "attached";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Attached {
    /// The name of its folder.
    pub id: String,
    pub sha256: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Draft {
    #[serde(flatten)]
    pub files: Attached,
    pub model: String,
    pub load: Load,
    /// The time of one of its tokens, as a share of the engine's.
    pub cost: f32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Attachments {
    /// By the names that the spec gives them.
    pub adapters: BTreeMap<String, Attached>,
    pub draft: Option<Draft>,
}

impl Attached {
    /// Blocking. The path of its weights among these engines, once they are known to be those that were gated.
    pub fn verified(&self, engines: &Path) -> Result<PathBuf> {
        let folder = engines.join(&self.id);
        engine::verify(&folder, Some(&self.sha256)).map(|_| folder.join(GGUF))
    }
}

impl Attachments {
    pub fn all(&self) -> impl Iterator<Item = &Attached> {
        self.adapters.values().chain(self.draft.iter().map(|draft| &draft.files))
    }
}

impl Draft {
    pub fn new(own: &Report, main: &Report) -> Self {
        let seconds = |tuning: &Option<Tuning>| tuning.as_ref()?.step_seconds;
        let measured = seconds(&own.tuning).zip(seconds(&main.tuning)).map(|(own, main)| own / main);
        Self {
            files: Attached { id: own.engine.clone(), sha256: own.engine_sha256.clone() },
            model: own.model.clone(),
            load: own.load,
            cost: measured.unwrap_or(own.bytes as f64 / main.bytes as f64) as f32,
        }
    }
}
