//! `/api/v1`: what the CLI and other programs ask of the daemon.

pub mod openapi;

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use enginery_model::Problem;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::build::Report;
use crate::http::Rejection;
use crate::reconcile::{Daemon, JobStatus, Phase};
use crate::store::{JobId, LogLine};

type Shared = State<Arc<Daemon>>;
type Reply<T> = Result<Json<T>, Rejection>;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Jobs {
    pub jobs: Vec<JobStatus>,
    /// Those of the watched folder that belong to no job.
    pub problems: Vec<Problem>,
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

pub fn router() -> Router<Arc<Daemon>> {
    Router::new()
        .route("/api/v1/jobs", get(list))
        .route("/api/v1/jobs/{name}", get(status))
        .route("/api/v1/jobs/{name}/logs", get(logs))
        .route("/api/v1/jobs/{name}/report", get(report))
        .route("/api/v1/jobs/{name}/rebuild", post(rebuild))
        .route("/api/v1/jobs/{name}/cancel", post(cancel))
}

fn query<T>(query: Result<Query<T>, QueryRejection>) -> Result<T, Rejection> {
    query.map(|query| query.0).map_err(|cause| Rejection::invalid(cause.body_text()))
}

async fn read_again(daemon: &Daemon, job: Option<&str>) -> Result<bool, Rejection> {
    daemon.read_again(job).await.map_err(|error| Rejection::from(error).status(StatusCode::CONFLICT))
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
    let mut problems = daemon.problems();
    for job in jobs.into_values() {
        let job = daemon.store.recorded(job).await?.job;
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
        read_again(&daemon, None).await?;
    }
    let mut jobs = Vec::new();
    for job in daemon.store.jobs().await?.into_values() {
        jobs.push(daemon.status(job).await?);
    }
    Ok(Json(Jobs { jobs, problems: daemon.problems() }))
}

async fn status(
    State(daemon): Shared,
    Path(name): Path<String>,
    fresh: Result<Query<Fresh>, QueryRejection>,
) -> Reply<JobStatus> {
    let changing = query(fresh)?.fresh && !read_again(&daemon, Some(&name)).await?;
    let job = daemon.status(find(&daemon, &name).await?).await?;
    // What is recorded is then of an older spec.
    Ok(Json(if changing { JobStatus { phase: Phase::Pending, error: None, hint: None, ..job } } else { job }))
}

async fn logs(
    State(daemon): Shared,
    Path(name): Path<String>,
    after: Result<Query<After>, QueryRejection>,
) -> Reply<Logs> {
    Ok(Json(Logs { lines: daemon.store.logs(find(&daemon, &name).await?, query(after)?.after).await? }))
}

async fn report(State(daemon): Shared, Path(name): Path<String>) -> Reply<Report> {
    daemon.store.report(find(&daemon, &name).await?).await?.map(Json).ok_or_else(|| {
        Rejection::new(StatusCode::NOT_FOUND, format!("no build of `{name}` has reached the gate"))
            .hint(format!("see `enginery status {name}`"))
    })
}

async fn rebuild(State(daemon): Shared, Path(name): Path<String>) -> Reply<JobStatus> {
    // If the folder cannot be read, the last spec is rebuilt.
    let _ = daemon.read_again(Some(&name)).await;
    let job = find(&daemon, &name).await?;
    if let Some(problems) = daemon.store.recorded(job).await?.job.problems {
        return Err(Rejection::from(crate::error::Error::from(problems)).status(StatusCode::CONFLICT));
    }
    daemon.store.rebuild(job).await?;
    daemon.wake(job);
    Ok(Json(daemon.status(job).await?))
}

async fn cancel(State(daemon): Shared, Path(name): Path<String>) -> Reply<JobStatus> {
    let job = find(&daemon, &name).await?;
    if !daemon.store.cancel(job).await? {
        let rejection = Rejection::new(StatusCode::CONFLICT, format!("`{name}` has no build to cancel"));
        return Err(rejection.hint("to stop a job, delete its spec or set `serve: false`"));
    }
    daemon.wake(job);
    Ok(Json(daemon.status(job).await?))
}
