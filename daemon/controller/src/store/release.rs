//! What a release is, and how it came to be.

use std::sync::Arc;

use enginery_artifact::{LaunchSettings, Report};
use enginery_base::engine_files::MANIFEST;
use enginery_base::error::Error;
use enginery_base::state::StateFolder;
use enginery_executor::ReplicaSet;
use enginery_model::ModelKind;
use enginery_spec::Serve;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::content::ReleaseContent;

/// An engine, its passing report and its serving settings.
#[derive(Debug, Clone, PartialEq)]
pub struct Release {
    /// The build that made it.
    pub build: i64,
    /// The goal of that build.
    pub goal: String,
    pub report: Arc<Report>,
    pub content: Arc<ReleaseContent>,
    /// The refusal by which a later gate has shown it to be a wrong model, if one has.
    pub refutation: Option<Error>,
    /// This is `None` for a release that is not served.
    pub serve: Option<Serve>,
}

/// A release from a job's history.
#[derive(Debug, Clone, PartialEq)]
pub struct EarlierRelease {
    pub release: Release,
    /// The git commit that its spec is from.
    pub commit: Option<String>,
    /// Whether its engine, its adapters and its draft are all in the state folder.
    pub is_kept: bool,
}

/// How a release came to be.
#[derive(Debug, Clone, PartialEq)]
pub struct Provenance {
    /// The git commit that its spec is from.
    pub commit: Option<String>,
    pub cause: ReleaseCause,
    /// Why a fallback abandoned a damaged or wrong release. A fallback after crashes records a blocker instead.
    pub reason: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, sqlx::Type)]
#[serde(rename_all = "lowercase")]
#[sqlx(rename_all = "lowercase")]
#[schemars(rename = "Cause")]
pub enum ReleaseCause {
    /// The spec asks for it.
    Spec,
    Rollback,
    /// The release before it kept crashing, was damaged, or was shown to be a wrong model.
    Fallback,
}

impl Release {
    pub fn aliases(&self) -> &[String] {
        self.serve.as_ref().map_or(&[], |serve| &serve.aliases)
    }

    /// Returns the settings that its replicas start with, or `None` if it is not served.
    pub fn launch(&self) -> Option<LaunchSettings> {
        let serve = self.serve.as_ref()?;
        Some(LaunchSettings::new(&self.report, serve.defaults.clone(), serve.tokenization()))
    }

    /// Returns how an executor identifies its replicas, or `None` if it is not served.
    pub fn replica_set(&self) -> Option<ReplicaSet> {
        Some(ReplicaSet { job: self.report.job.clone(), launch: self.launch()? })
    }

    /// Whether it is never unloaded to make room for another job.
    pub fn is_pinned(&self) -> bool {
        self.serve.as_ref().is_some_and(|serve| serve.pinned)
    }

    pub fn model_kind(&self) -> ModelKind {
        self.report.limits.model_kind()
    }
}

impl EarlierRelease {
    pub fn engine(&self) -> &str {
        &self.release.report.engine
    }

    /// Whether a job could go back to it.
    pub fn is_usable(&self) -> bool {
        self.is_kept && self.release.refutation.is_none()
    }
}

/// Whether the state folder has the engine, adapter or draft with this id. This asks the disk and not the database. An
/// engine that is found damaged loses its manifest, and so counts as absent.
pub fn has_engine(state: &StateFolder, id: &str) -> bool {
    state.engine(id).join(MANIFEST).exists()
}
