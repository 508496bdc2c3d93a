//! Identifies what a release serves by digests of its bytes. Engine ids cannot do that, because two recipes can give
//! the same bytes.

use std::collections::{BTreeMap, BTreeSet};

use enginery_artifact::engine::Manifest;
use enginery_artifact::{EngineKind, Recipe, Report};
use enginery_base::state::StateFolder;
use enginery_model::files::is_weights;
use enginery_model::{ModelChanges, digest};
use serde::{Deserialize, Serialize};

/// These files and the weights say which model a checkpoint is. The list is fixed, because a later version may read
/// more files of the very same checkpoint.
const DEFINING_FILES: [&str; 6] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
];

/// The digests of a release's engine and adapters. A draft model is left out, because it cannot change a reply.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ReleaseContent {
    /// The digest of the weights together with the chat template.
    pub model: String,
    /// The digest of all the engine's files. It is `None` for an engine that 0.1.0 built and that is no longer on disk.
    pub files: Option<String>,
    /// The digest of the checkpoint and the precision. It stays the same when an upgrade compiles other bytes.
    pub source: Option<String>,
    /// Maps the digest of each adapter's original weights, merged or served, to the id of the folder that has them now.
    pub adapter_sources: BTreeMap<String, String>,
    /// The digest of each served adapter, by its name.
    pub adapters: BTreeMap<String, String>,
}

impl ReleaseContent {
    /// Reads the manifests that the state folder still has. This blocks.
    pub fn read(report: &Report, recipe: &Recipe, state: &StateFolder) -> Self {
        let manifest_of = |id: &str, sha256: &str| {
            Manifest::read(&state.engine(id)).ok().filter(|manifest| manifest.weights_sha256() == sha256)
        };
        let sha256 = report.engine_sha256.clone();
        let (model, files) = match (manifest_of(&report.engine, &sha256), recipe.kind()) {
            (Some(manifest), _) => (model_digest(&manifest), Some(digest::of_value(&manifest.files))),
            // An export's digest is that of all its files.
            (None, EngineKind::Export(_)) => (sha256.clone(), Some(sha256)),
            (None, EngineKind::Embedded) => (sha256, None),
        };
        let mut adapter_sources = BTreeMap::new();
        for merged in recipe.changes.adapters() {
            adapter_sources.insert(weights_digest(merged), report.engine.clone());
        }
        let mut adapters = BTreeMap::new();
        for (name, adapter) in &report.attached.adapters {
            adapters.insert(name.clone(), adapter.sha256.clone());
            // The last LoRA in an adapter's recipe is the adapter itself.
            if let Some(manifest) = manifest_of(&adapter.id, &adapter.sha256)
                && let Some(lora) = manifest.recipe.changes.lora.last()
            {
                adapter_sources.insert(weights_digest(&lora.adapter), adapter.id.clone());
            }
        }
        Self { model, files, source: source_digest(report, recipe), adapter_sources, adapters }
    }

    pub fn has_same_engine(&self, other: &Self) -> bool {
        match (&self.files, &other.files) {
            (Some(files), Some(other_files)) => files == other_files,
            _ => self.model == other.model,
        }
    }

    /// Whether both have the same engine and the same adapters under the same names.
    pub fn is_same(&self, other: &Self) -> bool {
        self.has_same_engine(other) && self.adapters == other.adapters
    }

    /// Whether both come from the same checkpoint and the same adapters, whatever the compiler made of them.
    pub fn has_same_source(&self, other: &Self) -> bool {
        self.source.is_some()
            && self.source == other.source
            && self.adapters.keys().eq(other.adapters.keys())
            && self.adapter_sources.keys().eq(other.adapter_sources.keys())
    }

    /// Returns the digests that stand for the engine.
    pub fn engine_parts(&self) -> impl Iterator<Item = &String> {
        [&self.model].into_iter().chain(&self.files).chain(&self.source)
    }

    /// Returns the digest of the whole combination. Only this one changes when an adapter is removed or renamed.
    pub fn combined_digest(&self) -> String {
        digest::of_value(&(&self.model, &self.files, &self.adapters))
    }

    /// Returns every digest by which a rollback can block this content.
    pub fn parts(&self) -> BTreeSet<String> {
        let mut parts: BTreeSet<String> =
            self.engine_parts().chain(self.adapters.values()).cloned().collect();
        parts.extend(self.adapter_sources.keys().cloned());
        parts.insert(self.combined_digest());
        parts
    }
}

fn weights_digest(files: &BTreeMap<String, String>) -> String {
    let weights = files.iter().filter(|(name, _)| is_weights(name));
    digest::of_value(&weights.map(|(_, digest)| digest).collect::<Vec<_>>())
}

/// Computes [`ReleaseContent::source`]. It takes the tensor types from the report, because a spec can ask for the same
/// types in several ways.
fn source_digest(report: &Report, recipe: &Recipe) -> Option<String> {
    let mut files = match recipe.kind() {
        EngineKind::Embedded => recipe.files.clone(),
        EngineKind::Export(_) => return None,
    };
    files.retain(|name, _| is_weights(name) || DEFINING_FILES.contains(&name.as_str()));
    // These two follow from `sequence_length` and `serve.draft`, and do not make it another model.
    let changes = ModelChanges { long_context: false, prediction_layer: false, ..recipe.changes.clone() };
    let types = (&report.precision, report.bits_per_weight, &recipe.rounding);
    Some(digest::of_value(&(files, &recipe.chat_template, changes, types)))
}

/// Computes [`ReleaseContent::model`]. It leaves out the files that can differ while the model stays the same, such as
/// a config or a launch script.
fn model_digest(manifest: &Manifest) -> String {
    let is_template = |name: &str| name.contains("chat_template");
    match manifest.recipe.kind() {
        EngineKind::Export(_) => {
            let mut files = manifest.files.clone();
            files.retain(|name, _| is_weights(name) || is_template(name));
            if !files.keys().any(|name| is_weights(name)) {
                return manifest.weights_sha256();
            }
            digest::of_value(&files)
        }
        EngineKind::Embedded => {
            // The compiler writes the template into the GGUF. A ready GGUF is copied, and may have one beside it.
            let templates: Vec<_> = manifest.files.iter().filter(|(name, _)| is_template(name)).collect();
            if manifest.recipe.is_compiled() || templates.is_empty() {
                return manifest.weights_sha256();
            }
            digest::of_value(&(manifest.weights_sha256(), templates))
        }
    }
}
