//! Finds the replicas that answer to a model's name, or says why there are none.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use enginery_base::http::Rejection;
use enginery_controller::reconcile::{Daemon, Phase};
use enginery_controller::routes::{ModelRoute, RequestGuard};
use enginery_executor::supervisor::{Replica, ReplicaPool};

use super::models::served_models;

/// How long a request waits for a replica that is starting.
const START_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a request waits for the news that the replica which failed it has ended.
const FAILURE_NOTICE_TIMEOUT: Duration = Duration::from_secs(1);
/// The status for a job that will not be served until somebody acts. Clients would send a request again after a 503.
const FAILED_FOR_GOOD: StatusCode = StatusCode::FAILED_DEPENDENCY;

/// Where a request goes.
pub struct Destination {
    pub pool: Arc<ReplicaPool>,
    /// The place of the wanted adapter among the release's.
    pub adapter_index: Option<usize>,
    /// This keeps the job from counting as idle.
    pub visit: RequestGuard,
}

/// Finds a model's replicas, and waits for them if they are starting or unloaded. `failed` is a replica that has just
/// failed this request.
pub async fn find_destination(
    daemon: &Arc<Daemon>,
    model: &str,
    failed: Option<&Arc<Replica>>,
) -> Result<Destination, Rejection> {
    match tokio::time::timeout(START_TIMEOUT, wait_for_pool(daemon, model, failed)).await {
        Ok(outcome) => outcome,
        Err(_) => {
            Err(Rejection::new(StatusCode::SERVICE_UNAVAILABLE, format!("`{model}` is still starting")))
        }
    }
}

async fn wait_for_pool(
    daemon: &Arc<Daemon>,
    model: &str,
    failed: Option<&Arc<Replica>>,
) -> Result<Destination, Rejection> {
    let mut route_changes = daemon.routes.subscribe();
    // A replica that has failed a request is probably about to be reported dead. If it is not, it gets another try.
    if failed.is_some_and(|replica| replica.failure().is_none()) {
        let _ = tokio::time::timeout(FAILURE_NOTICE_TIMEOUT, route_changes.changed()).await;
    }
    // While this is held, the reconciler sees that a request waits for the job.
    let mut _waiting_visit = None;
    loop {
        let Some(ModelRoute { route, adapter_index }) = daemon.routes.find(model) else {
            return Err(explain_missing_model(daemon, model).await?);
        };
        // An adapter may not take over the name of a job, even while that job is not served.
        let is_bare_adapter_name = adapter_index.is_some() && !model.contains(':');
        if is_bare_adapter_name && find_job_name(daemon, model).await?.is_some() {
            return Err(explain_missing_model(daemon, model).await?);
        }

        let visit = route.demand.begin_request();
        if let Some(pool) = route.live_pool() {
            return Ok(Destination { pool: pool.clone(), adapter_index, visit: visit.mark_running() });
        }
        // The reconciler will start the replicas again, repair the engine or fall back, so this is not for good.
        if let Some(error) = &route.failure {
            return Err(Rejection::from(error.clone()).with_status(StatusCode::SERVICE_UNAVAILABLE));
        }
        _waiting_visit = Some(visit);
        if route.is_unloaded {
            daemon.wake(route.job);
        }
        // This cannot fail, as the sender lives as long as the daemon.
        let _ = route_changes.changed().await;
    }
}

/// Finds the job that has this name or alias, whether it is served or not.
async fn find_job_name(daemon: &Daemon, model: &str) -> Result<Option<String>, Rejection> {
    let jobs = daemon.store.known_jobs().await?;
    let job =
        jobs.into_iter().find(|job| job.name == model || job.aliases.iter().any(|alias| alias == model));
    Ok(job.map(|job| job.name))
}

/// Returns the answer to a request whose model has no route. It fails only if the database does.
async fn explain_missing_model(daemon: &Daemon, model: &str) -> Result<Rejection, Rejection> {
    let mut job_name = find_job_name(daemon, model).await?;
    // For `JOB:ADAPTER`, the job may be what is missing.
    if job_name.is_none()
        && let Some((job, _)) = model.rsplit_once(':')
        && daemon.routes.find(job).is_none()
    {
        job_name = find_job_name(daemon, job).await?;
    }
    let job_ids = daemon.store.job_ids().await?;
    let Some(&id) = job_name.and_then(|name| job_ids.get(&name)) else {
        let names: Vec<String> = served_models(daemon).into_iter().map(|model| model.id).collect();
        return Ok(Rejection::unknown_name("model", model, &names).param("model"));
    };

    let job = daemon.store.job_rows(id).await?.job;
    let status = daemon.status(id).await?;
    let not_found = |message: String| Rejection::new(StatusCode::NOT_FOUND, message).code("model_not_found");
    if job.inputs.is_some() && job.serve.is_none() {
        return Ok(
            not_found(format!("the job `{model}` is not served")).hint("remove `serve: false` from its spec")
        );
    }
    if status.phase.is_final() && !status.left.is_empty() {
        let message = format!("the job `{model}` is exported for a runtime that has no server here");
        return Ok(
            not_found(message).hint(format!("`enginery status {}` says what is left to run", job.name))
        );
    }
    if matches!(status.phase, Phase::Failed | Phase::Suspended) {
        let message = format!("`{model}` is not served: its job is {}", status.phase);
        let hint = format!("`enginery status {}` says why", job.name);
        return Ok(Rejection::new(FAILED_FOR_GOOD, message).hint(hint));
    }
    let message = format!("`{model}` is not served yet: its job is {}", status.phase);
    let hint = format!("see `enginery status {0}`, or wait with `enginery wait {0}`", job.name);
    Ok(Rejection::new(StatusCode::SERVICE_UNAVAILABLE, message).hint(hint))
}
