//! Builds a release's damaged or missing files again when the job's spec has moved on, as after a rollback.
//!
//! A repair releases nothing: a replica checks the new files against the release's own report.

use enginery_artifact::engine::Manifest;
use enginery_base::clock::now;
use enginery_base::error::{Error, Result};
use enginery_base::state::claims::Claims;
use enginery_build::BuildHistory;
use tokio_util::task::AbortOnDropHandle;

use super::context::JobContext;
use super::side_build;
use crate::reconcile::policy::{Attempts, Observed};
use crate::store::{PinnedSpec, Release, ReleaseContent, has_engine};

/// Owns the one repair that a job can have running.
#[derive(Default)]
pub struct RepairRunner {
    task: Option<AbortOnDropHandle<()>>,
}

impl RepairRunner {
    pub async fn start(&mut self, job: &JobContext, release: Release, observed: &Observed) {
        let attempts = Attempts::begin(release.build, observed.goal.clone(), observed.current_repair());
        *job.transient.repair.lock().unwrap() = Some(attempts.clone());
        let line = format!("the release {} is built again from its own spec", release.report.engine);
        job.log(Some(release.build), &line).await;
        let task = tokio::spawn(run_attempt(job.clone(), release, attempts));
        self.task = Some(AbortOnDropHandle::new(task));
    }

    pub async fn abort(&mut self, job: &JobContext) {
        side_build::abort(self.task.take()).await;
        *job.transient.repair.lock().unwrap() = None;
        job.services.sweep_soon();
    }
}

/// Repairs the release, and passes the outcome to the job's controller and its log.
async fn run_attempt(job: JobContext, release: Release, mut attempts: Attempts) {
    let engine = &release.report.engine;
    let line = match build_again(&job, &release).await {
        Ok(()) => {
            job.transient.forget_replica_failures();
            *job.transient.repair.lock().unwrap() = None;
            format!("the release {engine} is whole again")
        }
        Err(error) => {
            let line = format!("error: the release {engine} cannot be built again: {error}");
            attempts.record_failure(error, now());
            *job.transient.repair.lock().unwrap() = Some(attempts);
            line
        }
    };
    job.transient.wake.notify_one();
    job.log(Some(release.build), &line).await;
}

async fn build_again(job: &JobContext, release: &Release) -> Result<()> {
    let store = &job.services.store;
    let state = &job.services.state;
    let hint = "restore it from a backup";
    let Some(PinnedSpec { job: mut spec, pins }) = store.spec_of_build(release.build).await? else {
        return Err(Error::stall("the spec that it came from is no longer known", hint));
    };
    spec.name = job.name().to_owned();
    // The engine must not be published again, as the repository may hold a newer one by now.
    spec.spec.publish = None;
    let goal = format!("repair of {}", release.build);
    let history = BuildHistory { pins, ..BuildHistory::default() };
    let claims = Claims::default();
    let report = side_build::run(job, &spec, &goal, history, &claims).await?;

    if let Some(refusal) = report.verdict.refusal() {
        let manifest = Manifest::read(&state.engine(&report.engine))?;
        let content = ReleaseContent::read(&report, &manifest.recipe, state);
        store.record_repair_refusal(release.build, &report, &content).await?;
        return Err(refusal.into());
    }
    if !release.report.folders().all(|id| has_engine(state, id)) {
        return Err(Error::stall("the files that it came from have changed since", hint));
    }
    Ok(())
}
