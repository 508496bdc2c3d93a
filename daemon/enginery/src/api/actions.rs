//! The routes that change something. The guard asks for the admin key on all of them.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use enginery_base::clock;
use enginery_base::error::Error;
use enginery_base::http::{Rejection, read_body};
use enginery_controller::reconcile::{JobStatus, SourceStatus};
use enginery_controller::retention::{self, Collected};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Reply, Shared, conflict, find};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// Its id, or the start of it. Default: the release before the current one, which may be the same engine
    /// with its earlier adapters.
    pub engine: Option<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Confirm {
    /// The commit that waits, or the start of it. Default: whichever does.
    pub commit: Option<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Gc {
    #[serde(default)]
    pub dry_run: bool,
    /// Only what has not been needed for this long, such as `7d`.
    pub older_than: Option<String>,
}

/// An empty body takes the defaults.
async fn options<T: DeserializeOwned + Default>(body: Body) -> Result<T, Rejection> {
    let body = read_body(body).await?;
    if body.trim_ascii().is_empty() {
        return Ok(T::default());
    }
    serde_json::from_slice(&body).map_err(|cause| {
        Rejection::invalid(format!("the body cannot be read: {cause}"))
            .hint("`enginery schema openapi` lists the fields")
    })
}

pub async fn rebuild(State(daemon): Shared, Path(name): Path<String>) -> Reply<JobStatus> {
    // If the source cannot be read, the last spec is rebuilt.
    let _ = daemon.read_again(Some(&name)).await;
    let id = find(&daemon, &name).await?;
    let job = daemon.store.recorded(id).await?.job;
    if job.is_suspended() {
        let hint = format!("run `enginery resume {name}`, or remove `suspend` from the spec");
        return Err(conflict(Error::stall(format!("`{name}` is suspended"), hint)));
    }
    if let Some(problems) = job.problems {
        return Err(conflict(problems.into()));
    }
    daemon.store.rebuild(id).await?;
    daemon.sharing.mend(id);
    daemon.wake(id);
    Ok(Json(daemon.status(id).await?))
}

pub async fn cancel(State(daemon): Shared, Path(name): Path<String>) -> Reply<JobStatus> {
    let job = find(&daemon, &name).await?;
    if !daemon.cancel_rollback(job) && !daemon.store.cancel(job).await? {
        let rejection =
            Rejection::new(StatusCode::CONFLICT, format!("`{name}` has no build to cancel, and no rollback"));
        return Err(rejection.hint("to stop a job, delete its spec or set `serve: false`"));
    }
    daemon.wake(job);
    Ok(Json(daemon.status(job).await?))
}

pub async fn rollback(State(daemon): Shared, Path(name): Path<String>, body: Body) -> Reply<JobStatus> {
    let (Rollback { engine }, job) = (options(body).await?, find(&daemon, &name).await?);
    // What `enginery pin` prints names an engine too.
    let engine = engine.map(|engine| engine.split('@').next().unwrap_or_default().to_ascii_lowercase());
    if engine.as_ref().is_some_and(|engine| !(4..=32).contains(&engine.len())) {
        return Err(Rejection::invalid(
            "`engine` must be an engine's id, or at least its first four characters",
        )
        .param("engine"));
    }
    daemon.roll_back(job, engine).await.map_err(conflict)?;
    Ok(Json(daemon.status(job).await?))
}

pub async fn suspend(State(daemon): Shared, Path(name): Path<String>) -> Reply<JobStatus> {
    let job = find(&daemon, &name).await?;
    daemon.store.suspend(job).await?;
    daemon.log(job, &name, None, "suspended: nothing is built or released until `enginery resume`").await;
    daemon.wake(job);
    Ok(Json(daemon.status(job).await?))
}

pub async fn resume(State(daemon): Shared, Path(name): Path<String>) -> Reply<JobStatus> {
    // Or a spec that has been corrected meanwhile would release the barred engine first.
    let _ = daemon.read_again(Some(&name)).await;
    let job = find(&daemon, &name).await?;
    daemon.resume(job).await?;
    daemon.log(job, &name, None, "resumed").await;
    Ok(Json(daemon.status(job).await?))
}

pub async fn confirm(State(daemon): Shared, body: Body) -> Reply<SourceStatus> {
    let Confirm { commit } = options(body).await?;
    let named = commit.unwrap_or_default().to_ascii_lowercase();
    // Without a name, it is the commit that the user can have seen, not one that comes only now.
    if !named.is_empty() {
        let _ = daemon.read_again(None).await;
    }
    let Some(waiting) = daemon.reading.status().unconfirmed.filter(|waiting| waiting.starts_with(&named))
    else {
        let message = if named.is_empty() {
            "no commit waits for a confirmation"
        } else {
            "this commit waits for no confirmation"
        };
        return Err(conflict(Error::stall(message, "`enginery status` names a commit that does")));
    };
    daemon.reading.confirm(&waiting);
    daemon.read_again(None).await.map_err(conflict)?;
    Ok(Json(daemon.reading.status()))
}

pub async fn gc(State(daemon): Shared, body: Body) -> Reply<Collected> {
    let Gc { dry_run, older_than } = options(body).await?;
    let unused = older_than.map_or(Ok(Duration::ZERO), |time| clock::duration(&time));
    let unused = unused
        .map_err(|hint| Rejection::invalid("`older_than` is not a time").param("older_than").hint(hint))?;
    Ok(Json(retention::collect(&daemon.state, &daemon.store, unused, dry_run).await?))
}
