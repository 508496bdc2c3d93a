//! What a release serves, as digests of its bytes. Two recipes can give the same bytes, so ids do not tell.

use std::collections::{BTreeMap, BTreeSet};

use enginery_model::digest;
use enginery_model::files::is_weights;
use serde::{Deserialize, Serialize};

use crate::build::Report;
use crate::build::engine::Manifest;

/// A draft is no part of it, since a draft cannot change a reply.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Content {
    /// The weights together with the chat template.
    pub model: String,
    /// Every file of the engine. It is unknown if an earlier version built the engine, and it has been removed.
    pub files: Option<String>,
    /// The weights of each adapter, by the adapter's name.
    pub adapters: BTreeMap<String, String>,
}

impl Content {
    pub fn new(report: &Report, manifest: Option<&Manifest>) -> Self {
        let adapters = report.attached.adapters.iter();
        let adapters = adapters.map(|(name, adapter)| (name.clone(), adapter.sha256.clone())).collect();
        let sha256 = report.engine_sha256.clone();
        match manifest {
            Some(manifest) => Self {
                model: model_digest(manifest),
                files: Some(digest::of_value(&manifest.files)),
                adapters,
            },
            // An export's digest is that of all its files.
            None if report.export.is_some() => Self { model: sha256.clone(), files: Some(sha256), adapters },
            None => Self { model: sha256, files: None, adapters },
        }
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

    /// The digests that stand for the engine.
    pub fn engine_parts(&self) -> impl Iterator<Item = &String> {
        [&self.model].into_iter().chain(&self.files)
    }

    /// The digest of the whole combination. It alone differs where an adapter was only removed or renamed.
    pub fn whole(&self) -> String {
        digest::of_value(&(&self.model, &self.files, &self.adapters))
    }

    /// Every digest by which a hold can block it.
    pub fn parts(&self) -> BTreeSet<String> {
        let mut parts: BTreeSet<String> =
            self.engine_parts().chain(self.adapters.values()).cloned().collect();
        parts.insert(self.whole());
        parts
    }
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
