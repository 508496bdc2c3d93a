//! Builds a release's damaged or missing files again when the job's spec has moved on, as after a rollback.
//! It releases nothing: a replica checks the new files against the release's own report.

use std::sync::Arc;

use enginery_artifact::Journal;
use enginery_artifact::engine::Manifest;
use enginery_base::clock::now;
use enginery_base::error::{Error, Result};
use enginery_base::state::claims::Claims;
use enginery_build::History;
use tokio_util::task::AbortOnDropHandle;

use super::Daemon;
use super::decide::Observed;
use super::recovery::Attempts;
use super::tend::Tender;
use crate::store::{Content, PinnedSpec, Record, Release, has_engine};

impl Tender {
    pub async fn begin_repair(&mut self, release: Release, seen: &Observed) {
        let mut repair = Attempts::begin(&release, seen, seen.current_repair());
        *self.live.repair.lock().unwrap() = Some(repair.clone());
        let engine = release.report.engine.clone();
        self.log(Some(release.build), &format!("the release {engine} is built again from its own spec"))
            .await;

        let (daemon, live, job) = (self.daemon.clone(), self.live.clone(), seen.job.clone());
        let task = tokio::spawn(async move {
            let line = match build_again(&daemon, &job, &release).await {
                Ok(()) => {
                    live.troubles.lock().unwrap().clear();
                    *live.repair.lock().unwrap() = None;
                    format!("the release {engine} is whole again")
                }
                Err(error) => {
                    let line = format!("error: the release {engine} cannot be built again: {error}");
                    repair.fail(error, now());
                    *live.repair.lock().unwrap() = Some(repair);
                    line
                }
            };
            live.wake.notify_one();
            daemon.log(job.id, &job.name, Some(release.build), &line).await;
        });
        self.repair = Some(AbortOnDropHandle::new(task));
    }

    pub async fn end_repair(&mut self) {
        if let Some(task) = self.repair.take() {
            task.abort();
            let _ = task.await;
        }
        *self.live.repair.lock().unwrap() = None;
        self.sweep_soon();
    }
}

async fn build_again(daemon: &Arc<Daemon>, record: &Record, release: &Release) -> Result<()> {
    let Some(PinnedSpec { mut job, pins }) = daemon.store.spec_of_build(release.build).await? else {
        return Err(Error::stall(
            "the spec that it came from is no longer known",
            "restore it from a backup",
        ));
    };
    job.name.clone_from(&record.name);
    // The repository may hold a newer engine by now.
    job.spec.publish = None;
    let history = History { pins, ..History::default() };
    let (goal, claims) = (format!("repair of {}", release.build), Claims::default());
    let (job, goal, claims) = (&job, &goal, &claims);
    let build =
        |journal| async move { daemon.executor.builds.build(job, goal, history, claims, &journal).await };
    let report = Journal::keep(build, |_| async {}).await?;

    let state = &daemon.builder.state;
    if let Some(refusal) = report.verdict.refusal() {
        let manifest = Manifest::read(&state.engine(&report.engine))?;
        daemon
            .store
            .refute_again(release.build, &report, &Content::read(&report, &manifest.recipe, state))
            .await?;
        return Err(refusal.into());
    }
    if !release.report.folders().all(|name| has_engine(state, name)) {
        return Err(Error::stall(
            "the files that it came from have changed since",
            "restore it from a backup",
        ));
    }
    Ok(())
}
