//! Carries out one job's steps.

use std::sync::Arc;
use std::time::Duration;

use enginery_artifact::engine::Manifest;
use enginery_artifact::{Journal, Report};
use enginery_base::clock::now;
use enginery_base::error::Result;
use enginery_base::state::claims::{self, Claims};
use enginery_executor::JobId;
use tokio_util::task::AbortOnDropHandle;

use super::decide::{Observed, Step, is_superseded, next_step, retry_delay};
use super::scribe::Scribe;
use super::{Daemon, Live, crash};
use crate::store::{BuildState, Content, Record};

/// A lost event costs this long.
const RESCAN: Duration = Duration::from_secs(900);
const DURING_START: Duration = Duration::from_secs(2);
const AFTER_ERROR: Duration = Duration::from_secs(2);

pub struct Tender {
    pub daemon: Arc<Daemon>,
    pub job: JobId,
    /// As it was last observed.
    pub record: Record,
    pub live: Arc<Live>,
    running: Option<Running>,
    pub repair: Option<AbortOnDropHandle<()>>,
    pub regate: Option<AbortOnDropHandle<()>>,
}

struct Running {
    id: i64,
    attempt: u32,
    task: AbortOnDropHandle<Result<Report>>,
    /// Until the engine has its row.
    _claims: Claims,
}

/// Ends when the job is retired.
pub async fn tend(daemon: Arc<Daemon>, job: JobId, live: Arc<Live>) {
    let mut tender =
        Tender { daemon, job, record: Record::default(), live, running: None, repair: None, regate: None };
    loop {
        let rest = match tender.advance().await {
            Ok(Some(rest)) => rest,
            Ok(None) => return,
            Err(error) => {
                tracing::error!("{}: {error}", tender.record.name);
                tender.serve_regardless().await;
                AFTER_ERROR
            }
        };
        let rest = rest.min(tender.unload_if_idle().await);
        let ended = async {
            match &mut tender.running {
                Some(running) => (&mut running.task).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            outcome = ended => {
                // If it cannot be recorded, the build counts as interrupted and is redone.
                if let Err(error) = tender.conclude(outcome.unwrap_or_else(|panic| Err(panic.into()))).await {
                    tracing::error!("{}: {error}", tender.record.name);
                    tokio::time::sleep(AFTER_ERROR).await;
                }
            }
            _ = tokio::time::timeout(rest, tender.live.wake.notified()) => {}
        }
    }
}

impl Tender {
    /// Takes steps until it is time to rest, and returns for how long.
    async fn advance(&mut self) -> Result<Option<Duration>> {
        loop {
            self.bury().await;
            self.end_hopeless_rest();
            let seen = self.daemon.observe(self.job).await?;
            let old = std::mem::replace(&mut self.record, seen.job.clone());
            if old.name != seen.job.name && !old.name.is_empty() {
                self.daemon.metrics.forget(&old.name);
            }
            if seen.has_misnamed_route {
                self.rename_route(&seen);
                continue;
            }
            self.daemon.keep(&seen);
            let step = next_step(&seen, self.running_build());
            // Telling others takes a write, which must not hold these up on a full disk.
            if !matches!(
                step,
                Step::Withdraw | Step::RollBack(_) | Step::RefuseRollback(..) | Step::FallBack(_)
            ) {
                self.daemon.announce(&seen).await?;
            }
            match step {
                Step::Rest(None) => return Ok(Some(RESCAN)),
                Step::Rest(Some(due)) => return Ok(Some(Duration::from_millis((due - seen.now) as u64))),
                Step::Remove => self.daemon.store.remove_if_leaving(self.job).await?,
                Step::Retire => {
                    self.retire(&seen).await;
                    return Ok(None);
                }
                Step::Withdraw => self.withdraw(),
                Step::Unroute => self.daemon.routes.remove(self.job),
                Step::EndBuild(build, state) => self.end_build(build, state, &seen).await?,
                Step::Build { goal, attempt } => self.build(&goal, attempt, &seen).await?,
                Step::RefuseRollback(request, error) => self.live.rollback.refuse(&request, error),
                Step::Repair(release) => self.begin_repair(release, &seen).await,
                Step::EndRepair => self.end_repair().await,
                Step::Regate(release) => self.begin_regate(release, &seen).await,
                Step::EndRegate => self.end_regate().await,
                Step::Serve(_)
                | Step::ReplaceReplicas
                | Step::Release(_)
                | Step::RollBack(_)
                | Step::FallBack(_) => {
                    if self.start_replicas(&step, &seen).await?.is_none() {
                        // What has come between may be the end of a build, which the caller records.
                        return Ok(Some(Duration::ZERO));
                    }
                }
            }
        }
    }

    /// Takes a step that waits for replicas. `None` if it has given way to something else, and changed nothing.
    async fn start_replicas(&self, step: &Step, seen: &Observed) -> Result<Option<()>> {
        let is_switch = matches!(step, Step::Release(_) | Step::RollBack(_));
        let gives_way = |now: &Observed| {
            let has_built = self.running.as_ref().is_some_and(|running| running.task.is_finished());
            is_superseded(step, seen, now, self.running_build()) || (has_built && !is_switch)
        };
        let target = match step {
            Step::Serve(release) => return Ok(self.unless(gives_way, self.serve(release)).await),
            Step::ReplaceReplicas => return Ok(self.unless(gives_way, self.replace_replicas()).await),
            Step::Release(release) => release,
            Step::RollBack(rollback) => &rollback.target,
            Step::FallBack(fallback) => &fallback.target,
            _ => unreachable!("no other step starts replicas"),
        };
        let Some(started) = self.unless(gives_way, self.pool_for(target)).await else { return Ok(None) };
        match (step, started) {
            (Step::RollBack(rollback), started) => self.finish_rollback(rollback, started, seen).await,
            (Step::FallBack(fallback), Ok(pool)) => self.finish_fallback(fallback, pool, seen).await?,
            // The failure has been noted, and decides when it is tried again.
            (Step::FallBack(_), Err(_)) => {}
            (_, started) => self.finish_release(target, started, seen).await?,
        }
        Ok(Some(()))
    }

    /// Drops the `work` as soon as it `gives_way`: a replica may take an hour, and a pod may wait for a node.
    async fn unless<T>(
        &self,
        gives_way: impl Fn(&Observed) -> bool,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let interruption = async {
            loop {
                // Nothing tells of pods that have no pool.
                let _ = tokio::time::timeout(DURING_START, self.live.wake.notified()).await;
                let Ok(now) = self.daemon.observe(self.job).await else { continue };
                if now.has_misnamed_route {
                    self.rename_route(&now);
                }
                if gives_way(&now) {
                    return;
                }
            }
        };
        tokio::select! {
            outcome = work => Some(outcome),
            () = interruption => None,
        }
    }

    fn running_build(&self) -> Option<i64> {
        self.running.as_ref().map(|running| running.id)
    }

    fn rename_route(&self, seen: &Observed) {
        self.daemon.routes.rename(&seen.job, seen.release.as_ref());
        self.daemon.wake_handovers();
    }

    async fn retire(&self, seen: &Observed) {
        let state = &self.daemon.builder.state;
        seen.release.iter().for_each(|release| claims::touch(state, &release.report.engine));
        self.daemon.metrics.forget(&self.record.name);
        self.daemon.routes.remove(self.job);
        self.daemon.live.lock().unwrap().remove(&self.job);
        self.live.rollback.cancel("the job's spec is gone");
        self.log(None, "stopped; its engines are kept").await;
        // Its spec may have come back while this task was the one that a wake would reach.
        if self.daemon.store.recorded(self.job).await.is_ok_and(|recorded| recorded.job.removed_at.is_none())
        {
            self.daemon.wake(self.job);
        }
    }

    /// A step that cannot be recorded, as on a full disk, must not keep the release from its replicas.
    async fn serve_regardless(&mut self) {
        self.daemon.builder.state.trim_ballast();
        let Ok(seen) = self.daemon.observe(self.job).await else { return };
        let gives_way = |now: &Observed| now.job.removed_at.is_some() || now.rollback.is_some();
        if gives_way(&seen) {
            return;
        }
        self.record = seen.job.clone();
        if let Some((_, release)) = seen.unserved().filter(|(due, _)| seen.is_due(*due)) {
            self.unless(gives_way, self.serve(&release)).await;
        } else if seen.replace_at.is_some_and(|due| seen.is_due(due)) {
            self.unless(gives_way, self.replace_replicas()).await;
        }
    }

    pub async fn log(&self, build: Option<i64>, text: &str) {
        self.daemon.log(self.job, &self.record.name, build, text).await;
    }

    async fn build(&mut self, goal: &str, attempt: u32, seen: &Observed) -> Result<()> {
        crash::point("before", "build");
        let Some((id, job, mut history)) = self.daemon.store.begin_build(self.job, goal, attempt).await?
        else {
            return Ok(());
        };
        crash::point("during", "build");
        self.log(Some(id), &format!("build {id} starts (attempt {attempt})")).await;
        let scribe = Scribe {
            daemon: self.daemon.clone(),
            live: self.live.clone(),
            job: self.job,
            name: self.record.name.clone(),
            build: id,
            rebuilt_at: history.rebuilt_at,
        };
        history.release = seen.release.as_ref().map(|release| release.report.clone());
        let (builds, goal, claims) =
            (self.daemon.executor.builds.clone(), goal.to_owned(), Claims::default());
        history.passed.take_if(|report| !builds.is_current(report));
        let _claims = claims.clone();
        let task = tokio::spawn(Journal::keep(
            |journal| async move { builds.build(&job, &goal, history, &claims, &journal).await },
            |events| scribe.record(events),
        ));
        self.running = Some(Running { id, attempt, task: AbortOnDropHandle::new(task), _claims });
        Ok(())
    }

    async fn end_build(&mut self, build: i64, state: BuildState, seen: &Observed) -> Result<()> {
        if let Some(running) = self.running.take() {
            running.task.abort();
            let _ = running.task.await;
        }
        self.daemon.store.end_build(build, state, None, None).await?;
        let why = match state {
            BuildState::Outdated if seen.job.is_suspended() => "the job is suspended",
            BuildState::Outdated => "a newer edit outdates it",
            BuildState::Cancelled => "it was cancelled",
            _ => "it was cut off, and the next takes its place",
        };
        self.log(Some(build), &format!("build {build} ends: {why}")).await;
        self.daemon.metrics.build(&self.record.name, state);
        self.sweep_soon();
        Ok(())
    }

    async fn conclude(&mut self, outcome: Result<Report>) -> Result<()> {
        let Some(Running { id, attempt, _claims, .. }) = self.running.take() else { return Ok(()) };
        let (store, state) = (&self.daemon.store, &self.daemon.builder.state);
        let outcome = outcome.and_then(|report| Ok((Manifest::read(&state.engine(&report.engine))?, report)));
        let passed = outcome.as_ref().is_ok_and(|(_, report)| report.verdict.passed);
        self.daemon
            .metrics
            .build(&self.record.name, if passed { BuildState::Passed } else { BuildState::Failed });
        let line = match outcome {
            Ok((manifest, report)) => {
                // The build may have mended what kept a replica from starting.
                self.live.troubles.lock().unwrap().clear();
                crash::point("before", "verdict");
                let content = Content::read(&report, &manifest.recipe, state);
                store.judge_build(id, &report, &manifest.recipe, &content).await?;
                crash::point("after", "verdict");
                match report.verdict.refusal() {
                    None => format!("the engine {} passed the gate", report.engine),
                    Some(problem) => format!("error: {problem}\nhint: {}", problem.hint),
                }
            }
            Err(error) => {
                self.sweep_soon();
                let tries =
                    if error.class.passes() { attempt } else { store.crashes(self.job, attempt).await? + 1 };
                let delay = retry_delay(error.class, tries);
                store
                    .end_build(id, BuildState::Failed, Some(&error), delay.map(|delay| now() + delay))
                    .await?;
                let again = delay.map(|delay| format!("\ntrying again in {} s", delay / 1000));
                format!("error: {error}\nhint: {}{}", error.hint(), again.unwrap_or_default())
            }
        };
        self.log(Some(id), &line).await;
        Ok(())
    }

    /// A killed worker holds the lock of its half-written engine until it is gone.
    pub fn sweep_soon(&self) {
        let state = self.daemon.builder.state.clone();
        self.daemon.spawn(async move {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let _ = tokio::task::spawn_blocking(move || state.sweep().map(drop)).await;
        });
    }
}
