//! The admin API's routes that only read.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Path, State};
use enginery_artifact::engine::PinnedManifest;
use enginery_base::error::Error;
use enginery_base::http::Rejection;
use enginery_controller::reconcile::{JobStatus, Phase, SourceStatus};
use enginery_controller::store::{Backlog, CurrentRelease, JobHistory, LogLine};
use enginery_model::{Problem, digest};
use enginery_spec::Outline;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::handler::{DaemonState, JsonReply, RawQuery, conflict, find_job, parse_query};

/// The status of every job, and of the daemon.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct JobList {
    pub jobs: Vec<JobStatus>,
    /// The problems of the source that belong to no job.
    pub problems: Vec<Problem>,
    pub source: SourceStatus,
    /// The webhooks and commit statuses that are yet to be delivered.
    pub outbox: Vec<Backlog>,
    pub memory: MemoryUse,
}

/// The memory for replicas, by the plans' estimates.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct MemoryUse {
    pub budget_bytes: u64,
    pub used_bytes: u64,
}

/// The folder or repository that the specs come from.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SourceReply {
    #[serde(flatten)]
    pub status: SourceStatus,
    /// If the query names a commit in `contains`, this says whether the jobs are from that commit or from a later one.
    pub contains: Option<bool>,
}

/// The specs that the daemon follows, in the form that `plan --against` compares with.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SpecList {
    /// The specs, by their jobs' names.
    pub specs: BTreeMap<String, OutlinedSpec>,
    pub source: SourceStatus,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct OutlinedSpec {
    pub file: String,
    /// The keys of the job's last valid spec. They are empty if it has had none.
    pub keys: Outline,
}

/// What another spec needs to name exactly a release's engine.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PinReply {
    /// The value for `model.engine`.
    pub engine: String,
    /// The daemon's artifact store, if it has one.
    pub store: Option<String>,
    /// Whether the engine is in that store yet.
    pub stored: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct LogPage {
    pub lines: Vec<LogLine>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StatusQuery {
    /// Whether the source is read before the answer is given.
    #[serde(default)]
    fresh: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LogQuery {
    /// Only the lines with a greater id are returned.
    #[serde(default)]
    after: i64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SourceQuery {
    #[serde(default)]
    fresh: bool,
    contains: Option<String>,
}

pub async fn list_jobs(State(daemon): DaemonState, query: RawQuery<StatusQuery>) -> JsonReply<JobList> {
    if parse_query(query)?.fresh {
        daemon.read_source_now(None).await.map_err(conflict)?;
    }
    let recorded_jobs = daemon.store.all_job_rows().await?;
    Ok(Json(JobList {
        jobs: recorded_jobs.into_iter().map(|recorded| daemon.status_from_rows(recorded)).collect(),
        problems: daemon.source.problems(),
        source: daemon.source.status(),
        outbox: daemon.store.backlog().await?,
        memory: MemoryUse { budget_bytes: daemon.budget.total, used_bytes: daemon.budget.used() },
    }))
}

pub async fn job_status(
    State(daemon): DaemonState,
    Path(name): Path<String>,
    query: RawQuery<StatusQuery>,
) -> JsonReply<JobStatus> {
    let mut is_settled = true;
    if parse_query(query)?.fresh {
        is_settled = daemon.read_source_now(Some(&name)).await.map_err(conflict)?;
    }
    let id = find_job(&daemon, &name).await?;
    let status = daemon.status(id).await?;
    if is_settled {
        return Ok(Json(status));
    }
    // The job's files are still being written, so what is recorded is about an older spec.
    Ok(Json(JobStatus {
        phase: Phase::Pending,
        error: None,
        hint: None,
        hold: None,
        unsettled: true,
        ..status
    }))
}

pub async fn job_logs(
    State(daemon): DaemonState,
    Path(name): Path<String>,
    query: RawQuery<LogQuery>,
) -> JsonReply<LogPage> {
    let id = find_job(&daemon, &name).await?;
    let lines = daemon.store.logs(id, parse_query(query)?.after).await?;
    Ok(Json(LogPage { lines }))
}

pub async fn job_history(State(daemon): DaemonState, Path(name): Path<String>) -> JsonReply<JobHistory> {
    let id = find_job(&daemon, &name).await?;
    let job = daemon.store.job_rows(id).await?.job;
    Ok(Json(daemon.store.history(&job, &daemon.state).await?))
}

pub async fn job_pin(State(daemon): DaemonState, Path(name): Path<String>) -> JsonReply<PinReply> {
    let id = find_job(&daemon, &name).await?;
    let Some(CurrentRelease { release, .. }) = daemon.store.job_rows(id).await?.release else {
        let hint = format!("wait for one with `enginery wait {name}`");
        return Err(conflict(Error::stall(format!("`{name}` has no release"), hint)));
    };
    if let Some(refutation) = release.refutation {
        return Err(conflict(refutation));
    }
    let PinnedManifest { pin, manifest } =
        PinnedManifest::read(&daemon.state.engine(&release.report.engine)).map_err(conflict)?;
    if manifest.weights_sha256() != release.report.engine_sha256 {
        let hint = format!("run `enginery rebuild {name}`");
        return Err(conflict(Error::stall("the engine is not the one that was gated", hint)));
    }
    let stored = match daemon.uploads.outcome(release.build) {
        None => false,
        Some(Ok(_)) => true,
        Some(Err(error)) => return Err(conflict(error)),
    };
    let store = daemon.artifacts.as_ref().map(|store| store.location.clone());
    Ok(Json(PinReply { engine: pin.to_string(), store, stored }))
}

pub async fn source_status(
    State(daemon): DaemonState,
    query: RawQuery<SourceQuery>,
) -> JsonReply<SourceReply> {
    let query = parse_query(query)?;
    let wanted_commit = query.contains.as_deref().map(parse_commit).transpose()?;
    if query.fresh {
        // If the reading fails, the status says so.
        let _ = daemon.read_source_now(None).await;
    }
    let status = daemon.source.status();
    let Some(wanted_commit) = wanted_commit else {
        return Ok(Json(SourceReply { status, contains: None }));
    };
    let Some(repository) = &daemon.source.repository else {
        return Err(conflict(Error::stall(
            "the daemon watches a folder, which has no commits",
            "leave out --commit",
        )));
    };
    let contains = match &status.commit {
        Some(head) => repository.contains(head, &wanted_commit).await,
        None => false,
    };
    Ok(Json(SourceReply { status, contains: Some(contains) }))
}

/// Takes a commit's hash, or the start of it. It goes to git, so nothing else may pass.
fn parse_commit(text: &str) -> Result<String, Rejection> {
    let commit = text.to_ascii_lowercase();
    if (4..=64).contains(&commit.len()) && digest::is_hex(&commit, &[commit.len()]) {
        return Ok(commit);
    }
    Err(Rejection::invalid("a commit is named by its hash")
        .param("contains")
        .hint("`git rev-parse HEAD` prints it"))
}

pub async fn list_specs(State(daemon): DaemonState) -> JsonReply<SpecList> {
    let mut specs = BTreeMap::new();
    for job in daemon.store.known_jobs().await? {
        specs.insert(job.name, OutlinedSpec { file: job.file, keys: Outline::default() });
    }
    for job in daemon.store.definitions().await? {
        if let Some(spec) = specs.get_mut(&job.name) {
            spec.keys = Outline::from_job(&job, &daemon.digests).await?;
        }
    }
    Ok(Json(SpecList { specs, source: daemon.source.status() }))
}
