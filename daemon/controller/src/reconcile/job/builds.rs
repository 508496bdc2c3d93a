//! Runs the build of a job's spec, and records its events and its end.

use enginery_artifact::engine::Manifest;
use enginery_artifact::{BuildEvent, Journal, Report};
use enginery_base::clock::now;
use enginery_base::error::{Error, Result};
use enginery_base::state::claims::Claims;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio_util::task::AbortOnDropHandle;

use super::context::JobContext;
use super::crash;
use crate::reconcile::policy::{Observed, retry_delay};
use crate::store::{BuildState, NewBuild, ReleaseContent};

/// Owns the one build that a job can have running.
#[derive(Default)]
pub struct JobBuilds {
    running: Option<RunningBuild>,
}

struct RunningBuild {
    id: i64,
    attempt: u32,
    task: AbortOnDropHandle<Result<Report>>,
    /// These keep garbage collection away from the engine until the database records it.
    claims: Claims,
}

impl JobBuilds {
    pub fn running_id(&self) -> Option<i64> {
        self.running.as_ref().map(|running| running.id)
    }

    /// Whether the build's task has ended, and its end is yet to be recorded.
    pub fn has_ended(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.task.is_finished())
    }

    /// Records a new build and starts it, unless the job's goal has changed since it was observed.
    pub async fn start(
        &mut self,
        job: &JobContext,
        goal: String,
        attempt: u32,
        observed: &Observed,
    ) -> Result<()> {
        crash::point("before", "build");
        let new_build = job.services.store.begin_build(job.id, &goal, attempt).await?;
        let Some(NewBuild { id, spec, mut history }) = new_build else { return Ok(()) };
        crash::point("during", "build");
        job.log(Some(id), &format!("build {id} starts (attempt {attempt})")).await;

        let recorder = EventRecorder { job: job.clone(), build: id, rebuilt_at: history.rebuilt_at };
        let executor = job.services.executor.builds.clone();
        history.release = observed.release.as_ref().map(|release| release.report.clone());
        history.passed.take_if(|report| !executor.is_current(report));
        let claims = Claims::default();
        let task_claims = claims.clone();
        let task = tokio::spawn(Journal::run(
            |journal| async move { executor.build(&spec, &goal, history, &task_claims, &journal).await },
            |events| recorder.record_all(events),
        ));
        self.running = Some(RunningBuild { id, attempt, task: AbortOnDropHandle::new(task), claims });
        Ok(())
    }

    /// Stops the running build, if there is one, and records that `build` has ended in `state`.
    pub async fn abort(&mut self, job: &JobContext, build: i64, state: BuildState) -> Result<()> {
        if let Some(running) = self.running.take() {
            running.task.abort();
            // This only waits until the task is gone. An aborted build's outcome is of no use.
            let _ = running.task.await;
        }
        job.services.store.end_build(build, state, None, None).await?;
        let reason = match state {
            BuildState::Outdated if job.record.is_suspended() => "the job is suspended",
            BuildState::Outdated => "a newer edit outdates it",
            BuildState::Cancelled => "it was cancelled",
            _ => "it was cut off, and the next takes its place",
        };
        job.log(Some(build), &format!("build {build} ends: {reason}")).await;
        job.services.metrics.count_build(job.name(), state);
        job.services.sweep_soon();
        Ok(())
    }

    /// Waits for the running build's outcome, which must then go to [`Self::record_end`]. Without a running build it
    /// never returns. Dropping the future leaves the build running.
    pub async fn wait_for_end(&mut self) -> Result<Report> {
        match &mut self.running {
            Some(running) => (&mut running.task).await?,
            None => std::future::pending().await,
        }
    }

    pub async fn record_end(&mut self, job: &JobContext, outcome: Result<Report>) -> Result<()> {
        let Some(RunningBuild { id, attempt, claims: _claims, .. }) = self.running.take() else {
            return Ok(());
        };
        let gated = outcome.and_then(|report| {
            let manifest = Manifest::read(&job.services.state.engine(&report.engine))?;
            Ok((report, manifest))
        });
        let has_passed = gated.as_ref().is_ok_and(|(report, _)| report.verdict.passed);
        let state = if has_passed { BuildState::Passed } else { BuildState::Failed };
        job.services.metrics.count_build(job.name(), state);
        match gated {
            Ok((report, manifest)) => record_verdict(job, id, &report, &manifest).await,
            Err(error) => record_failure(job, id, attempt, &error).await,
        }
    }
}

/// Records a build that reached the end of the gate, whether it passed or was refused.
async fn record_verdict(job: &JobContext, build: i64, report: &Report, manifest: &Manifest) -> Result<()> {
    // The build may have repaired whatever kept a replica from starting.
    job.transient.forget_replica_failures();
    crash::point("before", "verdict");
    let content = ReleaseContent::read(report, &manifest.recipe, &job.services.state);
    job.services.store.record_verdict(build, report, &manifest.recipe, &content).await?;
    crash::point("after", "verdict");
    let line = match report.verdict.refusal() {
        None => format!("the engine {} passed the gate", report.engine),
        Some(problem) => format!("error: {problem}\nhint: {}", problem.hint),
    };
    job.log(Some(build), &line).await;
    Ok(())
}

/// Records a build that failed without a verdict, and when it is tried again.
async fn record_failure(job: &JobContext, build: i64, attempt: u32, error: &Error) -> Result<()> {
    let store = &job.services.store;
    job.services.sweep_soon();
    // Attempts that only met an outage must not use up the few retries that a crash gets.
    let counted_attempts = if error.class.is_transient() {
        attempt
    } else {
        store.count_crashed_attempts(job.id, attempt).await? + 1
    };
    let delay = retry_delay(error.class, counted_attempts);
    let retry_at = delay.map(|delay| now() + delay);
    store.end_build(build, BuildState::Failed, Some(error), retry_at).await?;
    let mut text = format!("error: {error}\nhint: {}", error.hint());
    if let Some(delay) = delay {
        text += &format!("\ntrying again in {} s", delay / 1000);
    }
    job.log(Some(build), &text).await;
    Ok(())
}

/// Writes a running build's events to the database, the log and the metrics.
struct EventRecorder {
    job: JobContext,
    build: i64,
    /// The job's `rebuilt_at` when the build began.
    rebuilt_at: Option<i64>,
}

impl EventRecorder {
    async fn record_all(self, mut events: UnboundedReceiver<BuildEvent>) {
        while let Some(event) = events.recv().await {
            if let Err(error) = self.record(event).await {
                tracing::warn!("{}: {error}", self.job.name());
            }
        }
    }

    async fn record(&self, event: BuildEvent) -> Result<()> {
        let job = &self.job;
        let store = &job.services.store;
        match event {
            BuildEvent::Progress(progress) => *job.transient.progress.lock().unwrap() = Some(progress),
            BuildEvent::Began(step) => {
                *job.transient.progress.lock().unwrap() = None;
                crash::point("before", &step);
                store.begin_step(self.build, &step).await?;
                crash::point("during", &step);
            }
            BuildEvent::Ended(step) => {
                job.log(Some(self.build), &format!("{} took {:.1} s", step.name, step.seconds)).await;
                job.services.metrics.record_step(&step);
                store.end_step(self.build, &step).await?;
                crash::point("after", &step.name);
            }
            BuildEvent::Log(line) => job.log(Some(self.build), &line).await,
            BuildEvent::Pinned(pin) => store.record_pin(job.id, &pin, self.rebuilt_at).await?,
            BuildEvent::Misread { engine, sha256 } => {
                // Other jobs may have released the same engine.
                if store.refute_misread_engine(&engine, &sha256).await? {
                    let line = format!(
                        "the engine {engine} was compiled from a misread config, and is no longer served"
                    );
                    job.log(Some(self.build), &line).await;
                    job.services.registry.wake_all().await?;
                }
            }
        }
        Ok(())
    }
}
