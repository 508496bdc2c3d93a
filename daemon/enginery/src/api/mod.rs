//! `/api/v1`: what the CLI and other programs ask of the daemon.

pub(crate) mod actions;
pub(crate) mod openapi;
pub(crate) mod report;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use enginery_artifact::engine;
use enginery_base::error::Error;
use enginery_base::http::Rejection;
use enginery_controller::reconcile::{Daemon, JobStatus, Phase, SourceStatus};
use enginery_controller::store::{Backlog, LogLine, Past, Recorded};
use enginery_executor::JobId;
use enginery_model::{Problem, digest};
use enginery_spec::Outline;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

type Shared = State<Arc<Daemon>>;
type Reply<T> = Result<Json<T>, Rejection>;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Jobs {
    pub jobs: Vec<JobStatus>,
    /// Those of the source that belong to no job.
    pub problems: Vec<Problem>,
    #[serde(default)]
    pub source: SourceStatus,
    /// Webhooks and commit statuses that are yet to be delivered.
    #[serde(default)]
    pub outbox: Vec<Backlog>,
    #[serde(default)]
    pub memory: Memory,
}

/// For replicas, by the plans' estimates.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Memory {
    pub budget_bytes: u64,
    pub used_bytes: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Source {
    #[serde(flatten)]
    pub status: SourceStatus,
    /// With `contains`: whether the jobs are from that commit or from one after it.
    pub contains: Option<bool>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Specs {
    /// By the job's name.
    pub specs: BTreeMap<String, Outlined>,
    pub source: SourceStatus,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Outlined {
    pub file: String,
    /// Of its last valid spec; empty if it has had none.
    pub keys: Outline,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Pinned {
    /// The value for `model.engine`.
    pub engine: String,
    /// The daemon's artifact store, if it has one.
    pub store: Option<String>,
    /// Whether the engine is in it yet.
    pub stored: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Logs {
    pub lines: Vec<LogLine>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fresh {
    #[serde(default)]
    fresh: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct After {
    #[serde(default)]
    after: i64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Contains {
    #[serde(default)]
    fresh: bool,
    contains: Option<String>,
}

pub fn router() -> Router<Arc<Daemon>> {
    Router::new()
        .route("/api/v1/jobs", get(list))
        .route("/api/v1/jobs/{name}", get(status))
        .route("/api/v1/jobs/{name}/logs", get(logs))
        .route("/api/v1/jobs/{name}/report", get(report::show))
        .route("/api/v1/jobs/{name}/history", get(history))
        .route("/api/v1/jobs/{name}/pin", get(pin))
        .route("/api/v1/jobs/{name}/rebuild", post(actions::rebuild))
        .route("/api/v1/jobs/{name}/cancel", post(actions::cancel))
        .route("/api/v1/jobs/{name}/rollback", post(actions::rollback))
        .route("/api/v1/jobs/{name}/suspend", post(actions::suspend))
        .route("/api/v1/jobs/{name}/resume", post(actions::resume))
        .route("/api/v1/source", get(source))
        .route("/api/v1/source/confirm", post(actions::confirm))
        .route("/api/v1/specs", get(specs))
        .route("/api/v1/gc", post(actions::gc))
        .route("/metrics", get(enginery_controller::metrics::scrape))
}

fn query<T>(query: Result<Query<T>, QueryRejection>) -> Result<T, Rejection> {
    query.map(|query| query.0).map_err(|cause| Rejection::invalid(cause.body_text()))
}

fn conflict(error: Error) -> Rejection {
    Rejection::from(error).status(StatusCode::CONFLICT)
}

async fn find(daemon: &Daemon, name: &str) -> Result<JobId, Rejection> {
    let jobs = daemon.store.jobs().await?;
    if let Some(job) = jobs.get(name) {
        return Ok(*job);
    }
    let unknown = Rejection::unknown("job", name, &jobs.keys().cloned().collect::<Vec<_>>());
    let known = daemon.store.known().await?;
    if let Some(job) = known.iter().find(|job| job.aliases.iter().any(|alias| alias == name)) {
        return Err(unknown.hint(format!("it is an alias; its job is `{}`", job.name)));
    }
    // A spec that cannot be parsed goes by its file's name.
    let mut problems = daemon.reading.problems();
    for Recorded { job, .. } in daemon.store.all_recorded().await? {
        problems.extend(job.problems.filter(|_| job.inputs.is_none()).into_iter().flatten());
    }
    let hint = unknown.body.error.hint.clone().unwrap_or_default();
    Err(match problems.first() {
        Some(problem) => unknown.hint(format!("{hint}\nit may also be behind this: {problem}")),
        None => unknown,
    })
}

async fn list(State(daemon): Shared, fresh: Result<Query<Fresh>, QueryRejection>) -> Reply<Jobs> {
    if query(fresh)?.fresh {
        daemon.read_again(None).await.map_err(conflict)?;
    }
    Ok(Json(Jobs {
        jobs: daemon.store.all_recorded().await?.into_iter().map(|job| daemon.status_of(job)).collect(),
        problems: daemon.reading.problems(),
        source: daemon.reading.status(),
        outbox: daemon.store.backlog().await?,
        memory: Memory { budget_bytes: daemon.budget.total, used_bytes: daemon.budget.used() },
    }))
}

async fn status(
    State(daemon): Shared,
    Path(name): Path<String>,
    fresh: Result<Query<Fresh>, QueryRejection>,
) -> Reply<JobStatus> {
    let unsettled = query(fresh)?.fresh && !daemon.read_again(Some(&name)).await.map_err(conflict)?;
    let job = daemon.status(find(&daemon, &name).await?).await?;
    // What is recorded is then of an older spec.
    Ok(Json(if unsettled {
        JobStatus { phase: Phase::Pending, error: None, hint: None, hold: None, unsettled, ..job }
    } else {
        job
    }))
}

async fn logs(
    State(daemon): Shared,
    Path(name): Path<String>,
    after: Result<Query<After>, QueryRejection>,
) -> Reply<Logs> {
    Ok(Json(Logs { lines: daemon.store.logs(find(&daemon, &name).await?, query(after)?.after).await? }))
}

async fn history(State(daemon): Shared, Path(name): Path<String>) -> Reply<Past> {
    let job = daemon.store.recorded(find(&daemon, &name).await?).await?.job;
    Ok(Json(daemon.store.history(&job, &daemon.state).await?))
}

async fn pin(State(daemon): Shared, Path(name): Path<String>) -> Reply<Pinned> {
    let (release, _) =
        daemon.store.recorded(find(&daemon, &name).await?).await?.release.ok_or_else(|| {
            conflict(Error::stall(
                format!("`{name}` has no release"),
                format!("wait for one with `enginery wait {name}`"),
            ))
        })?;
    if let Some(refusal) = release.refutation {
        return Err(conflict(refusal));
    }
    let (pin, manifest) = engine::pin(&daemon.state.engine(&release.report.engine)).map_err(conflict)?;
    if manifest.sha256() != release.report.engine_sha256 {
        return Err(conflict(Error::stall(
            "the engine is not the one that was gated",
            format!("run `enginery rebuild {name}`"),
        )));
    }
    let stored = daemon.sharing.outcome(release.build).transpose().map_err(conflict)?.is_some();
    let store = daemon.artifacts.as_ref().map(|store| store.name.clone());
    Ok(Json(Pinned { engine: pin.to_string(), store, stored }))
}

async fn source(State(daemon): Shared, asked: Result<Query<Contains>, QueryRejection>) -> Reply<Source> {
    let Contains { fresh, contains: commit } = query(asked)?;
    let commit = commit.map(|commit| commit.to_ascii_lowercase());
    if commit
        .as_ref()
        .is_some_and(|commit| !(4..=64).contains(&commit.len()) || !digest::is_hex(commit, &[commit.len()]))
    {
        return Err(Rejection::invalid("a commit is named by its hash")
            .param("contains")
            .hint("`git rev-parse HEAD` prints it"));
    }
    if fresh {
        // The status tells of a failure.
        let _ = daemon.read_again(None).await;
    }
    let status = daemon.reading.status();
    let contains = match (commit, &daemon.reading.repository, &status.commit) {
        (None, ..) => None,
        (_, None, _) => {
            return Err(conflict(Error::stall(
                "the daemon watches a folder, which has no commits",
                "leave out --commit",
            )));
        }
        (_, _, None) => Some(false),
        (Some(commit), Some(repository), Some(head)) => Some(repository.contains(head, &commit).await),
    };
    Ok(Json(Source { status, contains }))
}

async fn specs(State(daemon): Shared) -> Reply<Specs> {
    let known = daemon.store.known().await?.into_iter();
    let mut specs: BTreeMap<_, _> =
        known.map(|job| (job.name, Outlined { file: job.file, keys: Outline::default() })).collect();
    for job in daemon.store.definitions().await? {
        if let Some(spec) = specs.get_mut(&job.name) {
            spec.keys = Outline::of(&job, &daemon.digests).await?;
        }
    }
    Ok(Json(Specs { specs, source: daemon.reading.status() }))
}
