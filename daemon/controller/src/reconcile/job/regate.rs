//! Runs a regate: this version's gate on a release that an earlier version of Enginery built. That is needed when the
//! job's own builds do not replace the release, as after a rollback.
//!
//! The release serves meanwhile. It ends only if the gate shows it to be a wrong model.

use enginery_artifact::engine::Manifest;
use enginery_base::clock::now;
use enginery_base::error::{Error, Result};
use enginery_base::state::claims::Claims;
use enginery_build::{BuildHistory, Regate};
use enginery_spec::Origin;
use tokio_util::task::AbortOnDropHandle;

use super::context::JobContext;
use super::restored_spec::restore_spec;
use super::side_build;
use crate::reconcile::policy::{Attempts, Observed};
use crate::store::{PinnedSpec, Release};

/// Owns the one regate that a job can have running.
#[derive(Default)]
pub struct RegateRunner {
    task: Option<AbortOnDropHandle<()>>,
}

impl RegateRunner {
    pub async fn start(&mut self, job: &JobContext, release: Release, observed: &Observed) {
        let attempts = Attempts::begin(release.build, observed.goal.clone(), observed.current_regate());
        *job.transient.regate.lock().unwrap() = Some(attempts.clone());
        if attempts.failures == 0 {
            let line = format!("the release {} is gated again by this version", release.report.engine);
            job.log(Some(release.build), &line).await;
        }
        let task = tokio::spawn(run_attempt(job.clone(), release, attempts));
        self.task = Some(AbortOnDropHandle::new(task));
    }

    pub async fn abort(&mut self, job: &JobContext) {
        side_build::abort(self.task.take()).await;
        *job.transient.regate.lock().unwrap() = None;
    }
}

/// Gates the release, and passes the outcome to the job's log and its controller.
async fn run_attempt(job: JobContext, release: Release, mut attempts: Attempts) {
    let engine = &release.report.engine;
    match gate_again(&job, &release).await {
        Ok(()) => {
            attempts.is_running = false;
            attempts.error = None;
            let line = format!("the release {engine} has passed this version's gate");
            job.log(Some(release.build), &line).await;
        }
        Err(error) => {
            // A regate is retried for as long as the Hub is unreachable, which must not fill the log.
            let is_new_error = attempts.error.as_ref() != Some(&error);
            let line = format!("warning: this version has not proven the release {engine}: {error}");
            attempts.record_failure(error, now());
            if is_new_error {
                job.log(Some(release.build), &line).await;
            }
        }
    }
    *job.transient.regate.lock().unwrap() = Some(attempts);
    job.transient.wake.notify_one();
}

async fn gate_again(job: &JobContext, release: &Release) -> Result<()> {
    let recipe = Manifest::read(&job.services.state.engine(&release.report.engine))?.recipe;
    let regate = Regate { report: release.report.clone(), recipe };
    let PinnedSpec { job: mut spec, pins } = spec_of_release(job, release, &regate).await?;
    // A recipe does not record the digests of the reference model. Only the folder's stamp shows that the reference is
    // still the same.
    if let Some(Origin::Folder { path, stamp, file }) = &spec.reference
        && Origin::stamp(path, file.as_deref()) != *stamp
    {
        return Err(Regate::changed_sources());
    }
    spec.name = job.name().to_owned();
    // These are left out because none of them helps to prove that the engine is a wrong model.
    spec.spec.publish = None;
    spec.cases = None;
    spec.draft = None;

    let goal = format!("gate of {}", release.build);
    let history = BuildHistory { pins, regate: Some(regate), ..BuildHistory::default() };
    let claims = Claims::default();
    let report = side_build::run(job, &spec, &goal, history, &claims).await?;
    let refusal = report.verdict.refusal().map(Error::from);
    // A verdict on other bytes says nothing about the release, so it is not recorded.
    if report.engine_sha256 != release.report.engine_sha256 {
        return Err(refusal.unwrap_or_else(Regate::changed_sources));
    }
    job.services.store.record_regate(release, &report).await?;
    match refusal {
        Some(refusal) => Err(refusal),
        None => Ok(()),
    }
}

/// Returns the spec that the release was built from. If that was not recorded, it is reconstructed from the job's last
/// spec.
async fn spec_of_release(job: &JobContext, release: &Release, regate: &Regate) -> Result<PinnedSpec> {
    let store = &job.services.store;
    if let Some(recorded) = store.spec_of_build(release.build).await? {
        return Ok(recorded);
    }
    let last = store.spec_of_job(job.id).await?.ok_or_else(Regate::changed_sources)?;
    Ok(PinnedSpec { job: restore_spec(last.job, regate, &job.services.state)?, pins: last.pins })
}
