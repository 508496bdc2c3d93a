//! A job's status follows from what is observed, so it cannot go stale.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::decide::{ATTEMPTS, Observed};
use crate::error::Error;
use crate::host::rfc3339;
use crate::store::BuildState;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Pending,
    Fetching,
    Compiling,
    Validating,
    Ready,
    Built,
    Failed,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobStatus {
    pub name: String,
    /// Of the spec as it is now.
    pub phase: Phase,
    /// The released engine's id. A failed job may still have one.
    pub release: Option<String>,
    /// One line for each problem. A pending job shows that of its last attempt.
    pub error: Option<String>,
    pub hint: Option<String>,
    /// Whether requests for this job are being answered.
    pub serving: bool,
    pub model: Option<String>,
    /// The released model's commit on the Hub.
    pub revision: Option<String>,
    pub aliases: Vec<String>,
    /// Where the spec is, within the watched folder.
    pub file: String,
    pub line: i64,
    /// The process id of the replica.
    pub replica: Option<u32>,
    /// The latest.
    pub build: Option<BuildStatus>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BuildStatus {
    pub id: i64,
    pub state: BuildState,
    pub attempt: u32,
    /// The step that began last.
    pub step: Option<String>,
    /// How far that step is, from 0 to 1.
    pub progress: Option<f64>,
    pub started_at: String,
    pub retry_at: Option<String>,
}

impl JobStatus {
    pub(super) fn new(seen: &Observed, progress: Option<(u64, u64)>, replica: Option<u32>) -> Self {
        let (phase, error) = phase(seen);
        let release = seen.release.as_ref();
        Self {
            name: seen.job.name.clone(),
            phase,
            release: release.map(|release| release.report.engine.clone()),
            hint: error.as_ref().map(Error::hint),
            error: error.map(|error| error.to_string()),
            serving: seen.serving.is_some(),
            model: seen.job.model.clone(),
            revision: release.and_then(|release| release.report.commit.clone()),
            aliases: release.and_then(|release| release.serve.clone()).unwrap_or_default().aliases,
            file: seen.job.file.clone(),
            line: seen.job.line,
            replica,
            build: seen.build.as_ref().map(|build| BuildStatus {
                id: build.id,
                state: build.state,
                attempt: build.attempt,
                step: build.step.clone(),
                progress: progress
                    .filter(|(_, total)| build.state == BuildState::Running && *total > 0)
                    .map(|(done, total)| (1000.0 * done as f64 / total as f64).floor() / 1000.0),
                started_at: rfc3339(build.started_at),
                retry_at: build.retry_at.map(rfc3339),
            }),
        }
    }
}

fn phase(seen: &Observed) -> (Phase, Option<Error>) {
    if let Some(problems) = &seen.job.problems {
        return (Phase::Failed, Some(problems.clone().into()));
    }
    if let Some(candidate) = seen.candidate() {
        if seen.release.as_ref() == Some(&candidate) && seen.is_served(&candidate) {
            return (if candidate.serve.is_some() { Phase::Ready } else { Phase::Built }, None);
        }
        let trouble = seen.trouble(&candidate);
        let is_new = seen.release.as_ref().is_none_or(|release| release.build != candidate.build);
        let phase = match trouble {
            Some(trouble) if trouble.count > 1 => Phase::Failed,
            // Its replica is checking the files.
            None if is_new => Phase::Validating,
            _ => Phase::Pending,
        };
        return (phase, trouble.map(|trouble| trouble.error.clone()));
    }
    let Some(build) = seen.current_build() else { return (Phase::Pending, None) };
    match build.state {
        BuildState::Running => match build.step.as_deref() {
            None | Some("plan" | "queue") => (Phase::Pending, None),
            Some("fetch") => (Phase::Fetching, None),
            Some("compile") => (Phase::Compiling, None),
            Some(_) => (Phase::Validating, None),
        },
        BuildState::Failed if build.retry_at.is_some() && build.attempt < ATTEMPTS => {
            (Phase::Pending, build.error.clone())
        }
        BuildState::Failed => (Phase::Failed, build.error.clone()),
        BuildState::Cancelled => (
            Phase::Failed,
            Some(Error::stall("the build was cancelled", "edit the spec, or run `enginery rebuild`")),
        ),
        BuildState::Passed | BuildState::Outdated | BuildState::Interrupted => (Phase::Pending, None),
    }
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
