//! A job's status, as the API shows it. It is derived from an observation and never stored, so it cannot go stale.

use std::sync::Arc;

use enginery_artifact::Progress;
use enginery_base::clock::rfc3339;
use enginery_base::error::Error;
use enginery_executor::supervisor::Replica;
use enginery_spec::Labels;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::phase::{Condition, Phase, job_condition};
use super::policy::Observed;
use crate::store::{BuildRecord, BuildState};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobStatus {
    pub name: String,
    /// How far the job is with its current spec.
    pub phase: Phase,
    /// The released engine's id. A failed job may still have one.
    pub release: Option<String>,
    /// The scripts that are left to run for an exported release, in order.
    #[serde(default)]
    pub left: Vec<String>,
    /// One line for each problem. A pending job shows the error of its last attempt.
    pub error: Option<String>,
    pub hint: Option<String>,
    /// Whether requests for this job are being answered.
    pub serving: bool,
    /// The release's model, or the spec's if there is no release.
    pub model: Option<String>,
    /// The spec's model, if it differs from the release's.
    #[serde(default)]
    pub spec_model: Option<String>,
    /// The released model's commit on the Hub.
    pub revision: Option<String>,
    /// The commit on the Hub that builds use now.
    pub upstream: Option<String>,
    /// The git commit that the release's spec is from.
    pub commit: Option<String>,
    /// Why the job is suspended.
    pub hold: Option<String>,
    /// Why this version's gate has not passed the release, which is from before an upgrade.
    #[serde(default)]
    pub unproven: Option<String>,
    /// The ids of the engines and adapters that are not released until `resume`.
    #[serde(default, rename = "barred")]
    pub blocked: Vec<String>,
    /// With `fresh`, whether the spec's files were still changing. If so, ask again.
    #[serde(default)]
    pub unsettled: bool,
    #[serde(default)]
    pub labels: Labels,
    pub aliases: Vec<String>,
    /// Where the spec is, within the watched folder.
    pub file: String,
    pub line: i64,
    /// The first of `replicas`; null while the job is unloaded, and in Kubernetes.
    pub replica: Option<u32>,
    /// The process ids of the replicas that run.
    #[serde(default)]
    pub replicas: Vec<u32>,
    /// In Kubernetes, the names of the pods that take requests.
    #[serde(default)]
    pub pods: Vec<String>,
    /// The job's latest build.
    pub build: Option<BuildStatus>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BuildStatus {
    pub id: i64,
    pub state: BuildState,
    pub attempt: u32,
    /// The git commit that its spec is from.
    pub commit: Option<String>,
    /// The step that began last.
    pub step: Option<String>,
    /// How far that step is, from 0 to 1.
    pub progress: Option<f64>,
    /// An estimate of the time left in that step, from its speed so far.
    #[serde(default)]
    pub seconds_left: Option<u64>,
    pub started_at: String,
    pub retry_at: Option<String>,
}

impl JobStatus {
    /// `replicas` are the ones that are alive. The field `left` stays empty, as only the executor knows its paths.
    pub(super) fn new(observed: &Observed, progress: Option<Progress>, replicas: &[Arc<Replica>]) -> Self {
        let job = &observed.job;
        let release = observed.release.as_ref();
        let process_ids: Vec<u32> = replicas.iter().filter_map(|replica| replica.process).collect();
        let model = release.map(|release| release.report.model.clone()).or(job.model.clone());
        let Condition { phase, error } = job_condition(observed);
        let hint = error.as_ref().map(Error::hint);
        let message = error.map(|error| error.to_string());
        let (hold, error) = if phase == Phase::Suspended { (message, None) } else { (None, message) };
        Self {
            name: job.name.clone(),
            phase,
            release: release.map(|release| release.report.engine.clone()),
            left: Vec::new(),
            hint,
            hold,
            error,
            unproven: why_unproven(observed),
            blocked: job.blocked_ids(),
            unsettled: false,
            labels: job.settings.as_ref().map(|settings| settings.labels.clone()).unwrap_or_default(),
            upstream: job.upstream.clone(),
            commit: observed.provenance.as_ref().and_then(|provenance| provenance.commit.clone()),
            serving: observed.serving.is_some(),
            spec_model: if job.model == model { None } else { job.model.clone() },
            model,
            revision: release.and_then(|release| release.report.commit.clone()),
            aliases: release.map(|release| release.aliases().to_vec()).unwrap_or_default(),
            file: job.file.clone(),
            line: job.line,
            replica: process_ids.first().copied(),
            replicas: process_ids,
            pods: replicas.iter().filter_map(|replica| replica.pod.clone()).collect(),
            build: observed.build.as_ref().map(|build| BuildStatus::new(build, progress)),
        }
    }
}

impl BuildStatus {
    fn new(build: &BuildRecord, progress: Option<Progress>) -> Self {
        // The last step's progress stays in memory after its build has ended, and must not be shown then.
        let progress = progress.filter(|progress| build.state == BuildState::Running && progress.total > 0);
        Self {
            id: build.id,
            state: build.state,
            attempt: build.attempt,
            commit: build.commit.clone(),
            step: build.step.clone(),
            progress: progress.map(fraction_done),
            seconds_left: progress.and_then(|progress| progress.seconds_left),
            started_at: rfc3339(build.started_at),
            retry_at: build.retry_at.map(rfc3339),
        }
    }
}

/// Rounds down to thousandths, so that only a finished step shows 1.
fn fraction_done(progress: Progress) -> f64 {
    (1000.0 * progress.done as f64 / progress.total as f64).floor() / 1000.0
}

fn why_unproven(observed: &Observed) -> Option<String> {
    if !observed.needs_regate {
        return None;
    }
    Some(match observed.current_regate().and_then(|regate| regate.error.as_ref()) {
        Some(error) => {
            format!("the release is from before an upgrade, and could not be proven again: {error}")
        }
        None => "the release is from before an upgrade, and is being gated again".into(),
    })
}
