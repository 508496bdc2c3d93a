//! The admin API's routes that change something. The guard asks for the admin key on all of them.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use enginery_base::clock;
use enginery_base::error::Error;
use enginery_base::http::{Rejection, read_body};
use enginery_controller::reconcile::{JobStatus, SourceStatus};
use enginery_controller::retention::{self, GcReport};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::handler::{DaemonState, JsonReply, conflict, find_job};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RollbackOptions {
    /// The id of the engine to go back to, or the start of it. Default: the release before the current one, which may be
    /// the same engine with its earlier adapters.
    pub engine: Option<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConfirmOptions {
    /// The commit that waits for a confirmation, or the start of it. Default: whichever commit waits.
    pub commit: Option<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GcOptions {
    /// Whether to list what would be removed, and remove nothing.
    #[serde(default)]
    pub dry_run: bool,
    /// Removes only what has not been needed for this long, such as `7d`.
    pub older_than: Option<String>,
}

/// Reads an action's options from the body. An empty body gives the defaults.
async fn read_options<T: DeserializeOwned + Default>(body: Body) -> Result<T, Rejection> {
    let body = read_body(body).await?;
    if body.trim_ascii().is_empty() {
        return Ok(T::default());
    }
    serde_json::from_slice(&body).map_err(|cause| {
        Rejection::invalid(format!("the body cannot be read: {cause}"))
            .hint("`enginery schema openapi` lists the fields")
    })
}

pub async fn rebuild(State(daemon): DaemonState, Path(name): Path<String>) -> JsonReply<JobStatus> {
    // If the source cannot be read, the last spec is rebuilt.
    let _ = daemon.read_source_now(Some(&name)).await;
    let id = find_job(&daemon, &name).await?;
    let job = daemon.store.job_rows(id).await?.job;
    if job.is_suspended() {
        let hint = format!("run `enginery resume {name}`, or remove `suspend` from the spec");
        return Err(conflict(Error::stall(format!("`{name}` is suspended"), hint)));
    }
    if let Some(problems) = job.problems {
        return Err(conflict(problems.into()));
    }
    daemon.store.rebuild(id).await?;
    daemon.uploads.overwrite_next_upload(id);
    daemon.wake(id);
    Ok(Json(daemon.status(id).await?))
}

pub async fn cancel(State(daemon): DaemonState, Path(name): Path<String>) -> JsonReply<JobStatus> {
    let job = find_job(&daemon, &name).await?;
    if !daemon.cancel_rollback(job) && !daemon.store.cancel_build(job).await? {
        let rejection =
            Rejection::new(StatusCode::CONFLICT, format!("`{name}` has no build to cancel, and no rollback"));
        return Err(rejection.hint("to stop a job, delete its spec or set `serve: false`"));
    }
    daemon.wake(job);
    Ok(Json(daemon.status(job).await?))
}

pub async fn rollback(
    State(daemon): DaemonState,
    Path(name): Path<String>,
    body: Body,
) -> JsonReply<JobStatus> {
    let options: RollbackOptions = read_options(body).await?;
    let job = find_job(&daemon, &name).await?;
    let engine = options.engine.as_deref().map(parse_engine_prefix).transpose()?;
    daemon.roll_back(job, engine).await.map_err(conflict)?;
    Ok(Json(daemon.status(job).await?))
}

/// Takes an engine's id, the start of one, or the `ID@DIGEST` that `enginery pin` prints.
fn parse_engine_prefix(text: &str) -> Result<String, Rejection> {
    let id = text.split_once('@').map_or(text, |(id, _)| id);
    if !(4..=32).contains(&id.len()) {
        let message = "`engine` must be an engine's id, or at least its first four characters";
        return Err(Rejection::invalid(message).param("engine"));
    }
    Ok(id.to_ascii_lowercase())
}

pub async fn suspend(State(daemon): DaemonState, Path(name): Path<String>) -> JsonReply<JobStatus> {
    let job = find_job(&daemon, &name).await?;
    daemon.store.suspend(job).await?;
    daemon.log(job, &name, None, "suspended: nothing is built or released until `enginery resume`").await;
    daemon.wake(job);
    Ok(Json(daemon.status(job).await?))
}

pub async fn resume(State(daemon): DaemonState, Path(name): Path<String>) -> JsonReply<JobStatus> {
    // The source is read first. Otherwise the blocked engine would be released for a moment, although its spec has been
    // corrected.
    let _ = daemon.read_source_now(Some(&name)).await;
    let job = find_job(&daemon, &name).await?;
    daemon.resume(job).await?;
    daemon.log(job, &name, None, "resumed").await;
    Ok(Json(daemon.status(job).await?))
}

/// Applies a commit that would remove every job, which the daemon does not do unasked.
pub async fn confirm(State(daemon): DaemonState, body: Body) -> JsonReply<SourceStatus> {
    let options: ConfirmOptions = read_options(body).await?;
    let prefix = options.commit.unwrap_or_default().to_ascii_lowercase();
    // If no commit is named, the source is not read first. That could bring a commit that the user has not seen.
    if !prefix.is_empty() {
        let _ = daemon.read_source_now(None).await;
    }
    let waiting = match daemon.source.status().unconfirmed {
        Some(commit) if commit.starts_with(&prefix) => commit,
        _ => {
            let message = if prefix.is_empty() {
                "no commit waits for a confirmation"
            } else {
                "this commit waits for no confirmation"
            };
            return Err(conflict(Error::stall(message, "`enginery status` names a commit that does")));
        }
    };
    daemon.source.confirm(&waiting);
    daemon.read_source_now(None).await.map_err(conflict)?;
    Ok(Json(daemon.source.status()))
}

pub async fn gc(State(daemon): DaemonState, body: Body) -> JsonReply<GcReport> {
    let options: GcOptions = read_options(body).await?;
    let min_unused_time = match &options.older_than {
        Some(text) => clock::parse_duration(text).map_err(|hint| {
            Rejection::invalid("`older_than` is not a time").param("older_than").hint(hint)
        })?,
        None => Duration::ZERO,
    };
    Ok(Json(
        retention::collect_garbage(&daemon.state, &daemon.store, min_unused_time, options.dry_run).await?,
    ))
}
