//! Switches a job to another release: a new one, or an earlier one by a rollback or a fallback.
//!
//! The target's replicas are ready before a switch. The switch is recorded first and routed second, and the old
//! replicas drain after it. `pool` is `None` for a release that is not served.

use std::sync::Arc;

use enginery_base::error::Result;
use enginery_executor::supervisor::ReplicaPool;

use super::context::JobContext;
use super::{crash, replicas};
use crate::reconcile::policy::{Fallback, Observed, Rollback};
use crate::reconcile::rollback_slot::rollback_cancelled;
use crate::store::{Blocker, Provenance, Release, ReleaseCause};

/// Switches to a release that the spec asks for, unless the job has changed since it was observed.
pub async fn release(
    job: &JobContext,
    release: &Release,
    pool: Option<Arc<ReplicaPool>>,
    observed: &Observed,
) -> Result<()> {
    let is_candidate = observed.candidate().as_ref() == Some(release);
    let provenance = match &observed.provenance {
        // This is the current release with edits to `serve`, such as fewer aliases. It keeps its commit and its cause,
        // which may be a rollback.
        Some(current) if !is_candidate => current.clone(),
        _ => Provenance { commit: observed.job.spec_commit.clone(), cause: ReleaseCause::Spec, reason: None },
    };
    // A change to `serve` alone is not announced.
    let is_same_build = observed.release.as_ref().is_some_and(|current| current.build == release.build);
    let messages = if is_same_build {
        Vec::new()
    } else {
        job.services.outbox.release_messages(job.name(), release, &provenance)
    };
    crash::point("before", "release");
    if job.services.store.record_release(&observed.job, release, &provenance, &messages).await? {
        let remark = if release.serve.is_some() { "" } else { ", not served" };
        let line = format!("released the engine {}{remark}", release.report.engine);
        activate(job, release, pool, &line).await;
    }
    Ok(())
}

/// Completes a rollback and answers the users who wait for it, unless it has been cancelled. `started` is the outcome
/// of starting the target's replicas.
pub async fn finish_rollback(
    job: &JobContext,
    rollback: &Rollback,
    started: Result<Option<Arc<ReplicaPool>>>,
) {
    let Some(pending) = job.transient.rollback.take(&rollback.request) else { return };
    let outcome = match started {
        Ok(pool) => roll_back(job, rollback, pool).await,
        Err(error) => Err(error),
    };
    pending.reply(outcome);
}

async fn roll_back(job: &JobContext, rollback: &Rollback, pool: Option<Arc<ReplicaPool>>) -> Result<()> {
    let Rollback { target, provenance, abandoned, .. } = rollback;
    let store = &job.services.store;
    // A damaged release can be replaced by an intact copy of the same bytes, which must not be blocked.
    let blocker = if abandoned.content.is_same(&target.content) {
        None
    } else {
        let hold = store.hold_for_rollback(&job.record, abandoned, target).await?;
        Some(Blocker::Rollback(hold.into()))
    };
    let messages = job.services.outbox.release_messages(job.name(), target, provenance);
    // A rollback must work on a full disk too, so the space reserved for the database is freed if necessary.
    job.services.state.update_ballast();
    if !store.record_earlier_release(&job.record, target, provenance, blocker, &messages).await? {
        return Err(rollback_cancelled("the job has just been renamed or removed"));
    }
    let engine = &target.report.engine;
    let abandoned_engine = &abandoned.report.engine;
    let line = if engine == abandoned_engine {
        format!(
            "rolled back to the earlier adapters of the engine {engine}; the others are blocked until `enginery resume`"
        )
    } else {
        format!("rolled back to the engine {engine}; {abandoned_engine} is blocked until `enginery resume`")
    };
    activate(job, target, pool, &line).await;
    Ok(())
}

pub async fn fall_back(job: &JobContext, fallback: &Fallback, pool: Option<Arc<ReplicaPool>>) -> Result<()> {
    let Fallback { target, provenance, blocker, explanation } = fallback;
    let messages = job.services.outbox.release_messages(job.name(), target, provenance);
    let store = &job.services.store;
    if store.record_earlier_release(&job.record, target, provenance, blocker.clone(), &messages).await? {
        let line = format!("{explanation}; fell back to {}", target.report.engine);
        activate(job, target, pool, &line).await;
    }
    Ok(())
}

/// Routes to a release that has just been recorded, and has it announced and uploaded.
async fn activate(job: &JobContext, release: &Release, pool: Option<Arc<ReplicaPool>>, log_line: &str) {
    crash::point("during", "release");
    replicas::route_to(job, release, pool);
    crash::point("after", "release");
    job.services.outbox.wake();
    job.services.uploads.wake();
    job.log(Some(release.build), log_line).await;
}
