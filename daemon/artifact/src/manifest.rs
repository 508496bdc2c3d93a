//! `manifest.json`: an engine's recipe and the digests of its files.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::path::Path;

use enginery_base::engine_files::{MANIFEST, REPORT, is_engine_file_name};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_compiler::export::Writer;
use enginery_model::digest;
use enginery_model::files::{COMPANIONS, GGUF, read_text};
use enginery_spec::Runtime;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::contents::EngineContents;
use crate::recipe::{EngineKind, Recipe};

const EMBEDDED_FORMAT: u32 = 1;
/// Exports have a format of their own, so that a version that knows no exports does not try to load one.
const EXPORT_FORMAT: u32 = 2;
const NEWEST_FORMAT: u32 = EXPORT_FORMAT;
pub const MAX_MANIFEST_BYTES: u64 = 8 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    /// The engine's id.
    pub engine: String,
    pub recipe: Recipe,
    /// The SHA-256 of every other file, by name.
    pub files: BTreeMap<String, String>,
    /// A plan reads this where there is no checkpoint to derive it from.
    pub contents: EngineContents,
}

/// Lists every name that a file of an engine for the embedded runtime can have.
pub fn embedded_file_names() -> impl Iterator<Item = &'static str> {
    [GGUF].into_iter().chain(COMPANIONS).chain([MANIFEST])
}

fn format_for(recipe: &Recipe) -> u32 {
    match recipe.kind() {
        EngineKind::Embedded => EMBEDDED_FORMAT,
        EngineKind::Export(_) => EXPORT_FORMAT,
    }
}

fn has_newer_format(text: &str) -> bool {
    let Ok(json) = text.parse::<Value>() else {
        return false;
    };
    let is_ours = json["recipe"].is_object();
    is_ours && json["format"].as_u64().is_some_and(|format| format > NEWEST_FORMAT.into())
}

fn not_an_engine(folder: &Path, cause: impl Display) -> Error {
    Error::stall(
        format!("{} is not an engine: {cause}", folder.display()),
        "name a folder that `enginery build` wrote; for a job, run `enginery rebuild`",
    )
}

impl Manifest {
    pub fn read(folder: &Path) -> Result<Self> {
        let text = read_text(&folder.join(MANIFEST), MANIFEST, MAX_MANIFEST_BYTES)
            .map_err(|cause| not_an_engine(folder, cause))?;
        match Self::parse(&text) {
            Ok(manifest) => Ok(manifest),
            Err(_) if has_newer_format(&text) => {
                let message = format!("{} was written by a newer Enginery", folder.display());
                Err(Error::new(ErrorClass::Denied, message, "upgrade Enginery"))
            }
            Err(cause) => Err(not_an_engine(folder, cause)),
        }
    }

    /// Parses and checks a manifest, which may come from elsewhere.
    pub fn parse(text: &str) -> Result<Self, String> {
        let manifest: Self = serde_json::from_str(text).map_err(|cause| cause.to_string())?;
        if !manifest.has_safe_names() {
            return Err(format!("{MANIFEST} has a name that no engine has"));
        }
        if !manifest.has_valid_settings() {
            return Err(format!("{MANIFEST} has settings that no engine has"));
        }
        Ok(manifest)
    }

    /// The id and the files' names become paths, so they must not lead out of a folder.
    fn has_safe_names(&self) -> bool {
        let is_allowed = |name: &String| match self.recipe.kind() {
            EngineKind::Embedded => embedded_file_names().any(|known| known == name),
            EngineKind::Export(_) => is_engine_file_name(name) && name != REPORT,
        };
        digest::is_hex(&self.engine, &[16])
            && self.files.keys().all(|name| name != MANIFEST && is_allowed(name))
    }

    fn has_valid_settings(&self) -> bool {
        if self.format != format_for(&self.recipe) {
            return false;
        }
        match self.recipe.kind() {
            EngineKind::Embedded => true,
            EngineKind::Export(export) => export.is_in_range() && self.engine == self.recipe.id(),
        }
    }

    /// Writes the manifest into a folder. `files` has the digests of all the other files there.
    pub fn write(
        folder: &Path,
        recipe: &Recipe,
        files: BTreeMap<String, String>,
        contents: EngineContents,
    ) -> Result<Self> {
        let manifest =
            Self { format: format_for(recipe), engine: recipe.id(), recipe: recipe.clone(), files, contents };
        let path = folder.join(MANIFEST);
        fs::write(&path, format!("{:#}\n", serde_json::json!(manifest))).map_err(Error::io(&path))?;
        Ok(manifest)
    }

    /// Returns the name of the type that most weights have.
    pub fn weights_type(&self) -> String {
        self.contents.precision.weights.clone()
    }

    /// Returns the digest by which a report names what was gated: that of the GGUF, or one over all files of an export.
    pub fn weights_sha256(&self) -> String {
        match self.recipe.kind() {
            EngineKind::Embedded => self.files.get(GGUF).cloned().unwrap_or_default(),
            EngineKind::Export(_) => digest::of_value(&self.files),
        }
    }

    /// An export in the layout of `transformers` counts as a checkpoint for every runtime but its own.
    pub fn is_checkpoint_for(&self, runtime: Runtime) -> bool {
        match self.recipe.kind() {
            EngineKind::Embedded => false,
            EngineKind::Export(export) => {
                export.runtime != runtime && matches!(export.artifact.writer, Writer::HuggingFace(_))
            }
        }
    }
}
