//! Carries out one job's steps.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio_util::task::AbortOnDropHandle;

use super::decide::{Step, Trouble, backoff, next_step, retry_delay};
use super::{Daemon, Live};
use crate::build::engine::Manifest;
use crate::build::{Event, Journal, Report};
use crate::error::{Error, Result};
use crate::host::now;
use crate::store::{BuildState, JobId, Record, Release};
use crate::supervisor::{Launch, Replica};

/// A lost event costs this long.
const RESCAN: Duration = Duration::from_secs(60);
const AFTER_ERROR: Duration = Duration::from_secs(2);
/// A replica that has had no trouble for this long starts with a clean record.
const FORGIVEN_MILLISECONDS: i64 = 300_000;

struct Tender {
    daemon: Arc<Daemon>,
    job: JobId,
    name: String,
    live: Arc<Live>,
    running: Option<Running>,
}

struct Running {
    id: i64,
    attempt: u32,
    task: AbortOnDropHandle<Result<Report>>,
}

/// Ends when the job is retired.
pub async fn tend(daemon: Arc<Daemon>, job: JobId, live: Arc<Live>) {
    let mut tender = Tender { daemon, job, name: String::new(), live, running: None };
    loop {
        let rest = match tender.advance().await {
            Ok(Some(rest)) => rest,
            Ok(None) => return,
            Err(error) => {
                tracing::error!("{}: {error}", tender.name);
                AFTER_ERROR
            }
        };
        let ended = async {
            match &mut tender.running {
                Some(running) => (&mut running.task).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            _ = tokio::time::timeout(rest, tender.live.wake.notified()) => {}
            outcome = ended => {
                // If it cannot be recorded, the build counts as interrupted and is redone.
                if let Err(error) = tender.conclude(outcome.unwrap_or_else(|panic| Err(panic.into()))).await {
                    tracing::error!("{}: {error}", tender.name);
                    tokio::time::sleep(AFTER_ERROR).await;
                }
            }
        }
    }
}

impl Tender {
    /// Takes steps until it is time to rest, and returns for how long.
    async fn advance(&mut self) -> Result<Option<Duration>> {
        loop {
            self.bury().await;
            let seen = self.daemon.observe(self.job).await?;
            self.name.clone_from(&seen.job.name);
            match next_step(&seen, self.running.as_ref().map(|running| running.id)) {
                Step::Rest(None) => return Ok(Some(RESCAN)),
                Step::Rest(Some(due)) => return Ok(Some(Duration::from_millis((due - seen.now) as u64))),
                Step::Retire => {
                    self.daemon.routes.remove(self.job);
                    self.daemon.live.lock().unwrap().remove(&self.job);
                    self.log(None, "stopped; its engines are kept").await;
                    return Ok(None);
                }
                Step::Unroute => self.daemon.routes.remove(self.job),
                Step::EndBuild(build, state) => self.end_build(build, state).await?,
                Step::Build { goal, attempt } => self.build(&goal, attempt).await?,
                Step::Serve(release) => match self.replica_for(&release).await {
                    Ok(replica) => self.daemon.routes.set(self.job, &self.name, &release, replica),
                    Err(error) => self.daemon.routes.fail(self.job, error),
                },
                Step::Release(release) => self.release(release, &seen.job).await?,
            }
        }
    }

    async fn log(&self, build: Option<i64>, text: &str) {
        self.daemon.log(self.job, &self.name, build, text).await;
    }

    async fn build(&mut self, goal: &str, attempt: u32) -> Result<()> {
        let Some((id, job, history)) = self.daemon.store.begin_build(self.job, goal, attempt).await? else {
            return Ok(());
        };
        self.log(Some(id), &format!("build {id} starts (attempt {attempt})")).await;
        let scribe = Scribe {
            daemon: self.daemon.clone(),
            live: self.live.clone(),
            job: self.job,
            name: self.name.clone(),
            build: id,
            rebuilt_at: history.rebuilt_at,
        };
        let daemon = self.daemon.clone();
        let task = tokio::spawn(Journal::keep(
            |journal| async move { daemon.builder.build(&job, history, &journal).await },
            |events| scribe.record(events),
        ));
        self.running = Some(Running { id, attempt, task: AbortOnDropHandle::new(task) });
        Ok(())
    }

    async fn end_build(&mut self, build: i64, state: BuildState) -> Result<()> {
        if let Some(running) = self.running.take() {
            running.task.abort();
            let _ = running.task.await;
        }
        self.daemon.store.end_build(build, state, None, None).await?;
        let why = match state {
            BuildState::Outdated => "a newer edit outdates it",
            BuildState::Cancelled => "it was cancelled",
            _ => "it was cut off, and is redone",
        };
        self.log(Some(build), &format!("build {build} ends: {why}")).await;
        self.sweep_soon();
        Ok(())
    }

    async fn conclude(&mut self, outcome: Result<Report>) -> Result<()> {
        let Some(Running { id, attempt, .. }) = self.running.take() else { return Ok(()) };
        let (store, state) = (&self.daemon.store, &self.daemon.builder.state);
        let outcome = outcome.and_then(|report| Ok((Manifest::read(&state.engine(&report.engine))?, report)));
        let line = match outcome {
            Ok((manifest, report)) => {
                // The build may have mended what kept a replica from starting.
                self.live.troubles.lock().unwrap().clear();
                store.judge_build(id, &report, &manifest).await?;
                match report.verdict.refusal() {
                    None => format!("the engine {} passed the gate", report.engine),
                    Some(problem) => format!("error: {problem}\nhint: {}", problem.hint),
                }
            }
            Err(error) => {
                self.sweep_soon();
                let delay = retry_delay(error.class, attempt);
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
    fn sweep_soon(&self) {
        let state = self.daemon.builder.state.clone();
        self.daemon.spawn(async move {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let _ = tokio::task::spawn_blocking(move || state.sweep().map(drop)).await;
        });
    }

    /// The new replica is ready before the switch, and the old one drains after it.
    async fn release(&self, release: Release, spec: &Record) -> Result<()> {
        let Ok(replica) = self.replica_for(&release).await else { return Ok(()) };
        if self.daemon.store.release(self.job, &release, spec).await? {
            self.daemon.routes.set(self.job, &self.name, &release, replica);
            let served = if release.serve.is_some() { "" } else { ", not served" };
            self.log(Some(release.build), &format!("released the engine {}{served}", release.report.engine))
                .await;
        }
        Ok(())
    }

    /// `None` for a release that is not served. A failure has been noted.
    async fn replica_for(&self, release: &Release) -> Result<Option<Arc<Replica>>> {
        let Some(launch) = release.launch() else { return Ok(None) };
        let current = self.daemon.routes.get(self.job).and_then(|route| route.live().cloned());
        if let Some(replica) = current.filter(|replica| replica.launch == launch && replica.is_intact()) {
            return Ok(Some(replica));
        }
        let (name, live) = (self.name.clone(), self.live.clone());
        let log = move |line: &str| tracing::info!("{name}: replica: {}", crate::cli::plain(line));
        match Replica::start(&self.daemon.builder.state, launch.clone(), log, move || live.wake.notify_one())
            .await
        {
            Ok(replica) => Ok(Some(replica)),
            Err(error) => {
                self.note_trouble(launch, error.clone(), 2).await;
                Err(error)
            }
        }
    }

    /// Notes a replica's death, once.
    async fn bury(&self) {
        let Some(route) = self.daemon.routes.get(self.job) else { return };
        if let Some((replica, error)) =
            route.replica.as_ref().and_then(|replica| Some((replica, replica.death()?)))
        {
            self.note_trouble(replica.launch.clone(), error.clone(), 1).await;
            self.daemon.routes.set(self.job, &self.name, &route.release, None);
        }
    }

    /// A count of 1 is a single crash: the replica starts again at once, and the job has not failed.
    async fn note_trouble(&self, launch: Launch, error: Error, least: u32) {
        self.log(None, &format!("error: {error}\nhint: {}", error.hint())).await;
        let (mut troubles, at) = (self.live.troubles.lock().unwrap(), now());
        troubles.retain(|trouble| at - trouble.at < FORGIVEN_MILLISECONDS);
        let earlier = troubles.extract_if(.., |trouble| trouble.launch == launch).next();
        let count = least.max(earlier.map_or(0, |trouble| trouble.count) + 1);
        let retry_at = if count == 1 { at } else { at + backoff(count - 1) };
        troubles.push(Trouble { launch, error, count, at, retry_at });
    }
}

/// Records what a build tells.
struct Scribe {
    daemon: Arc<Daemon>,
    live: Arc<Live>,
    job: JobId,
    name: String,
    build: i64,
    rebuilt_at: Option<i64>,
}

impl Scribe {
    async fn record(self, mut events: UnboundedReceiver<Event>) {
        let store = &self.daemon.store;
        let log = |line: String| {
            let this = &self;
            async move { this.daemon.log(this.job, &this.name, Some(this.build), &line).await }
        };
        while let Some(event) = events.recv().await {
            let recorded = match event {
                Event::Progress { done, total } => {
                    *self.live.progress.lock().unwrap() = Some((done, total));
                    Ok(())
                }
                Event::Began(step) => {
                    *self.live.progress.lock().unwrap() = None;
                    store.begin_step(self.build, &step).await
                }
                Event::Ended(step) => {
                    log(format!("{} took {:.1} s", step.name, step.seconds)).await;
                    store.end_step(self.build, &step).await
                }
                Event::Log(line) => {
                    log(line).await;
                    Ok(())
                }
                Event::Pinned(pin) => store.pin(self.job, &pin, self.rebuilt_at).await,
            };
            if let Err(error) = recorded {
                tracing::warn!("{}: {error}", self.name);
            }
        }
    }
}
