//! What a repair and a regate share. Each runs a build beside the job's own, which gets no row in the database and
//! whose steps are not logged.

use enginery_artifact::{Journal, Report};
use enginery_base::error::Result;
use enginery_base::state::claims::Claims;
use enginery_build::BuildHistory;
use enginery_spec::Job;
use tokio_util::task::AbortOnDropHandle;

use super::context::JobContext;

/// Builds `spec`, and discards the build's events. Garbage collection spares the engine while the caller holds `claims`.
pub async fn run(
    job: &JobContext,
    spec: &Job,
    goal: &str,
    history: BuildHistory,
    claims: &Claims,
) -> Result<Report> {
    let executor = &job.services.executor.builds;
    let build = |journal| async move { executor.build(spec, goal, history, claims, &journal).await };
    Journal::run(build, |_| async {}).await
}

/// Stops the task, if there is one, and waits until it has ended.
pub async fn abort(task: Option<AbortOnDropHandle<()>>) {
    if let Some(task) = task {
        task.abort();
        // The result is normally the cancellation that was just asked for.
        let _ = task.await;
    }
}
