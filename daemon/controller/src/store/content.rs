//! What a release serves, as digests of its bytes. Two recipes can give the same bytes, so ids do not tell.

use std::collections::{BTreeMap, BTreeSet};

use enginery_artifact::engine::Manifest;
use enginery_artifact::{Recipe, Report};
use enginery_base::state::State;
use enginery_model::files::is_weights;
use enginery_model::{Changes, digest};
use serde::{Deserialize, Serialize};

/// Beside its weights, the files of a checkpoint that say which model it is. The list is fixed, because a later
/// version may read further files of the very same checkpoint.
const DEFINING_FILES: [&str; 6] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
];

/// A draft is no part of it, since a draft cannot change a reply.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Content {
    /// The weights together with the chat template.
    pub model: String,
    /// Every file of the engine. It is unknown if an earlier version built the engine, and it has been removed.
    pub files: Option<String>,
    /// What the engine was compiled from, and at which precision. It stays the same where an upgrade gives other bytes.
    pub source: Option<String>,
    /// The weights that each adapter was made from, whether it is merged or served, with the id that holds them now.
    pub adapter_sources: BTreeMap<String, String>,
    /// The weights of each adapter, by the adapter's name.
    pub adapters: BTreeMap<String, String>,
}

impl Content {
    /// Blocking. The manifests are read from the state folder, as far as it still has them.
    pub fn read(report: &Report, recipe: &Recipe, state: &State) -> Self {
        let manifest_of = |id: &str, sha256: &str| {
            Manifest::read(&state.engine(id)).ok().filter(|manifest| manifest.sha256() == sha256)
        };
        let sha256 = report.engine_sha256.clone();
        let (model, files) = match manifest_of(&report.engine, &sha256) {
            Some(manifest) => (model_digest(&manifest), Some(digest::of_value(&manifest.files))),
            // An export's digest is that of all its files.
            None if report.export.is_some() => (sha256.clone(), Some(sha256)),
            None => (sha256, None),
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
                && let Some((files, _)) = manifest.recipe.changes.lora.last()
            {
                adapter_sources.insert(weights_digest(files), adapter.id.clone());
            }
        }
        Self { model, files, source: source_digest(report, recipe), adapter_sources, adapters }
    }

    pub fn has_same_engine(&self, other: &Self) -> bool {
        match (&self.files, &other.files) {
            (Some(own), Some(others)) => own == others,
            _ => self.model == other.model,
        }
    }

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

    /// The digests that stand for the engine.
    pub fn engine_parts(&self) -> impl Iterator<Item = &String> {
        [&self.model].into_iter().chain(&self.files).chain(&self.source)
    }

    /// The digest of the whole combination. It alone differs where an adapter was only removed or renamed.
    pub fn whole(&self) -> String {
        digest::of_value(&(&self.model, &self.files, &self.adapters))
    }

    /// Every digest by which a hold can block it.
    pub fn parts(&self) -> BTreeSet<String> {
        let mut parts: BTreeSet<String> =
            self.engine_parts().chain(self.adapters.values()).cloned().collect();
        parts.extend(self.adapter_sources.keys().cloned());
        parts.insert(self.whole());
        parts
    }
}

fn weights_digest(files: &BTreeMap<String, String>) -> String {
    let weights = files.iter().filter(|(name, _)| is_weights(name));
    digest::of_value(&weights.map(|(_, digest)| digest).collect::<Vec<_>>())
}

/// The types count by their outcome, since a spec can ask for the same ones in several ways.
fn source_digest(report: &Report, recipe: &Recipe) -> Option<String> {
    if recipe.export.is_some() {
        return None;
    }
    let mut files = recipe.files.clone();
    files.retain(|name, _| is_weights(name) || DEFINING_FILES.contains(&name.as_str()));
    // It follows from `sequence_length`, and makes no other model.
    let changes = Changes { long_context: false, ..recipe.changes.clone() };
    let types = (&report.precision, report.bits_per_weight, &recipe.tuning);
    Some(digest::of_value(&(files, &recipe.chat_template, changes, types)))
}

/// Leaves out the files that can differ while the model stays the same, such as a config or a launch script.
fn model_digest(manifest: &Manifest) -> String {
    let is_template = |name: &str| name.contains("chat_template");
    if manifest.recipe.export.is_some() {
        let mut files = manifest.files.clone();
        files.retain(|name, _| is_weights(name) || is_template(name));
        if !files.keys().any(|name| is_weights(name)) {
            return manifest.sha256();
        }
        return digest::of_value(&files);
    }
    // The compiler writes the template into the GGUF. A ready GGUF is copied, and may have one beside it.
    let templates: Vec<_> = manifest.files.iter().filter(|(name, _)| is_template(name)).collect();
    if manifest.recipe.is_compiled() || templates.is_empty() {
        return manifest.sha256();
    }
    digest::of_value(&(manifest.sha256(), templates))
}
