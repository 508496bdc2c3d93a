//! Starts, unloads and replaces a job's replicas, and records their failures.

use std::sync::Arc;
use std::time::Duration;

use enginery_artifact::LaunchSettings;
use enginery_base::clock::now;
use enginery_base::error::{Error, Result};
use enginery_base::logging;
use enginery_executor::StartRequest;
use enginery_executor::supervisor::{ReplicaListener, ReplicaPool};
use enginery_server::ReplyStats;

use super::context::JobContext;
use crate::reconcile::policy::{FailureKind, ReplicaFailure};
use crate::store::Release;

/// Passes the events of a job's replicas on to the log, the metrics and the job's controller.
struct JobReplicaListener(JobContext);

impl JobReplicaListener {
    /// Reads the name from the route if it can, because a replica outlasts a rename of its job.
    fn job_name(&self) -> String {
        match self.0.route() {
            Some(route) => route.name.clone(),
            None => self.0.name().to_owned(),
        }
    }
}

impl ReplicaListener for JobReplicaListener {
    fn log(&self, line: &str) {
        logging::log_job_line(&self.job_name(), None, &format!("replica: {line}"));
    }

    fn served(&self, reply: ReplyStats) {
        self.0.services.metrics.record_reply(&self.job_name(), &reply);
    }

    fn changed(&self) {
        self.0.services.routes.wake_waiting_requests();
        self.0.transient.wake.notify_one();
    }
}

/// Starts the current release's replicas, and routes to them.
pub async fn serve(job: &JobContext, release: &Release) {
    let services = &job.services;
    let bytes = release.report.serve_memory_bytes;
    let is_in_demand = job.route().is_none_or(|route| route.is_in_demand());
    let needs_eviction = !services.memory.fits_now(bytes) && services.memory.could_fit(job.id, bytes);
    // No other job is unloaded for one that nobody has asked for, as after a restart. It loads on demand instead.
    if needs_eviction && !is_in_demand {
        job.route_without_replicas(release);
        services.routes.unload(job.id);
        return;
    }
    match ensure_pool(job, release).await {
        Ok(pool) => route_to(job, release, pool),
        Err(error) => services.routes.fail(job.id, error),
    }
}

/// Sends the job's requests to `pool`, and wakes the other jobs that this can affect.
pub fn route_to(job: &JobContext, release: &Release, pool: Option<Arc<ReplicaPool>>) {
    let services = &job.services;
    services.routes.set(&job.record, release, pool);
    // A pinned job never gives up its memory, so an unloaded job may no longer fit and must check that.
    if release.is_pinned() {
        for route in services.routes.all() {
            if route.is_unloaded {
                services.registry.wake(route.job);
            }
        }
    }
    services.registry.wake_handovers();
}

/// Takes the replicas off the job's route, so that requests wait.
pub fn withdraw(job: &JobContext) {
    if let Some(route) = job.route() {
        job.route_without_replicas(&route.release);
    }
}

/// Fails the waiting requests if the current release needs the same replicas as `release`, which did not start.
pub fn fail_requests_waiting_for(job: &JobContext, release: &Release, error: Error) {
    if let Some(route) = job.route()
        && route.live_pool().is_none()
        && route.release.launch() == release.launch()
    {
        job.services.routes.fail(job.id, error);
    }
}

/// Marks an unloaded job as needing a start if it could never be loaded again. The start then fails with the reason,
/// so that the job does not seem ready.
pub fn cancel_unload_if_too_large(job: &JobContext) {
    if let Some(route) = job.route()
        && route.is_unloaded
        && !job.services.memory.could_fit(job.id, route.release.report.serve_memory_bytes)
    {
        job.route_without_replicas(&route.release);
    }
}

/// Unloads the job if it has been idle for its `serve.idle_unload`. Returns how soon to check again.
pub async fn unload_if_idle(job: &JobContext) -> Duration {
    let Some(idle) = idle_timer(job) else { return Duration::MAX };
    if idle.elapsed < idle.limit {
        return idle.limit - idle.elapsed;
    }
    job.services.routes.unload(job.id);
    job.transient.wake.notify_one();
    let limit = humantime::format_duration(idle.limit);
    job.log(None, &format!("unloaded after {limit} without a request; the next one loads it")).await;
    Duration::MAX
}

struct IdleTimer {
    elapsed: Duration,
    limit: Duration,
}

/// Returns `None` unless the job has live replicas and `serve.idle_unload`.
fn idle_timer(job: &JobContext) -> Option<IdleTimer> {
    let route = job.route().filter(|route| route.live_pool().is_some())?;
    let limit = route.release.serve.as_ref()?.idle_time()?;
    Some(IdleTimer { elapsed: route.demand.idle_for(), limit })
}

/// Returns ready replicas for the release: the current ones if they match, or else new ones. A release that is not
/// served gets `None`. A failure is recorded before it is returned.
pub async fn ensure_pool(job: &JobContext, release: &Release) -> Result<Option<Arc<ReplicaPool>>> {
    let Some(launch) = release.launch() else { return Ok(None) };
    // The route must be dropped before the start. It keeps the old replicas alive, and their memory may be needed.
    let mut is_released = false;
    if let Some(route) = job.route() {
        if let Some(pool) = route.live_pool()
            && pool.launch == launch
            && pool.is_intact()
        {
            return Ok(Some(pool.clone()));
        }
        is_released = route.release.launch().as_ref() == Some(&launch);
    }
    let began_at = now();
    let started = async {
        let lease =
            job.services.memory.acquire(job.id, job.name(), release.report.serve_memory_bytes).await?;
        let start = StartRequest {
            job: &release.report.job,
            launch: launch.clone(),
            lease,
            owner: Arc::new(JobReplicaListener(job.clone())),
            is_urgent: is_released,
        };
        job.services.executor.replicas.start(start).await
    }
    .await;
    if let Err(error) = &started {
        record_failure(job, launch, error.clone(), FailureKind::FailedStart { began_at }).await;
    }
    started.map(Some)
}

/// If the job's last replica has died, records that and takes the pool off the route, so that the crash is counted only
/// once.
pub async fn reap_dead_pool(job: &JobContext) {
    let Some(route) = job.route() else { return };
    let Some(pool) = &route.pool else { return };
    let Some(error) = pool.failure() else { return };
    job.services.metrics.count_crash(job.name());
    record_failure(job, pool.launch.clone(), error, FailureKind::Crash).await;
    job.route_without_replicas(&route.release);
}

/// Replaces the replicas that have died while others serve.
pub async fn replace_dead(job: &JobContext) {
    let Some(pool) = job.route().and_then(|route| route.live_pool().cloned()) else { return };
    let began_at = now();
    for (member, error) in pool.failed_members() {
        job.services.metrics.count_crash(job.name());
        job.log(None, &format!("error: {error}\nthe other replicas serve on, and it starts again")).await;
        let listener = Arc::new(JobReplicaListener(job.clone()));
        if let Err(error) = job.services.executor.replicas.replace(&pool, member, listener).await {
            job.log_error(&error).await;
        }
    }
    job.transient.replacements.lock().unwrap().record(began_at, now());
}

async fn record_failure(job: &JobContext, launch: LaunchSettings, error: Error, kind: FailureKind) {
    job.log_error(&error).await;
    let mut failures = job.transient.replica_failures.lock().unwrap();
    ReplicaFailure::record(&mut failures, launch, error, kind, now());
}
