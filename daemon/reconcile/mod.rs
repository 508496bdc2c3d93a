//! Keeps every job true to its spec. Events only mean "look again".

mod announce;
mod crash;
mod decide;
mod memory;
mod reading;
mod scribe;
mod sharing;
mod status;
mod switch;
mod tend;
mod upkeep;
mod upstream;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use reading::SourceStatus;
pub use status::{JobStatus, Phase};
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::decide::{Observed, Trouble};
use self::reading::Reading;
use self::sharing::Sharing;
use crate::api::metrics::Metrics;
use crate::build::engine::MANIFEST;
use crate::build::{Builder, Report};
use crate::error::{Error, Result};
use crate::executor::Executor;
use crate::gateway::Routes;
use crate::logging;
use crate::outbox::Outbox;
use crate::source::Source;
use crate::spec::Selector;
use crate::store::{JobId, Recorded, Release, Store};
use crate::supervisor::{Budget, sweep_sockets};

pub struct Setup {
    pub builder: Arc<Builder>,
    pub executor: Executor,
    pub source: Source,
    pub selectors: Vec<Selector>,
    pub outbox: Outbox,
    /// For all replicas together.
    pub memory: u64,
    /// How long what nothing needs is kept.
    pub retain: Duration,
}

pub struct Daemon {
    pub store: Store,
    pub routes: Routes,
    pub builder: Arc<Builder>,
    executor: Executor,
    pub reading: Reading,
    pub sharing: Sharing,
    pub metrics: Metrics,
    pub budget: Budget,
    /// A look at the Hub may have become due.
    pub upstream: Notify,
    outbox: Outbox,
    admission: tokio::sync::Mutex<()>,
    live: Mutex<HashMap<JobId, Arc<Live>>>,
    stopping: CancellationToken,
    tasks: TaskTracker,
}

/// What is known of a job and not worth recording.
#[derive(Default)]
struct Live {
    wake: Notify,
    progress: Mutex<Option<crate::build::Progress>>,
    troubles: Mutex<Vec<Trouble>>,
    /// Only the job's own task switches its release.
    rollbacks: Mutex<VecDeque<Rollback>>,
}

struct Rollback {
    /// The release's engine when it was asked for.
    from: Option<String>,
    to: Option<String>,
    answer: oneshot::Sender<Result<()>>,
}

impl Daemon {
    /// Returns once every release has its route, and the executor knows what to keep. A folder has been read
    /// by then; a remote is not waited for.
    pub async fn start(
        Setup { builder, executor, source, selectors, outbox, memory, retain }: Setup,
    ) -> Result<Arc<Self>> {
        let store = Store::open(&builder.state).await?;
        // The releases are served even where nothing can be written.
        let tidied = store
            .forgive_failures(executor.builds.is_reconfigured())
            .await
            .and_then(|()| builder.state.sweep().map(drop));
        tidied.unwrap_or_else(|error| tracing::warn!("{error}"));
        builder.state.sweep_asides([]);
        sweep_sockets(&builder.state);
        let (reading, mut reader) = Reading::new(source, selectors, store.commit().await?);
        let (routes, sharing, metrics, upstream, admission, live, stopping, tasks) = Default::default();
        let budget = Budget::new(memory);
        let daemon = Arc::new(Self {
            store,
            routes,
            builder,
            executor,
            reading,
            sharing,
            metrics,
            budget,
            upstream,
            outbox,
            admission,
            live,
            stopping,
            tasks,
        });

        // Before any task can change them.
        for recorded in daemon.store.all_recorded().await? {
            let seen = daemon.look_at(recorded);
            daemon.keep(&seen);
            if let Some(release) = &seen.release {
                daemon.routes.set(seen.job.id, &seen.job.name, release, None);
                release
                    .serve
                    .iter()
                    .filter(|serve| serve.idle_unload.is_some() && !seen.has_ready_replicas)
                    .for_each(|_| daemon.routes.unload(seen.job.id));
            }
        }
        let has_read = daemon.reading.repository.is_none() && reader.read(&daemon).await.is_ok();
        daemon.wake_all().await?;
        daemon.spawn(reader.follow(daemon.clone(), !has_read));
        daemon.spawn(upstream::follow(daemon.clone()));
        daemon.spawn(upkeep::keep_up(daemon.clone(), retain));
        daemon
            .builder
            .artifacts
            .clone()
            .into_iter()
            .for_each(|store| daemon.spawn(sharing::share(daemon.clone(), store)));
        daemon.outbox.couriers(&daemon.store).into_iter().for_each(|courier| daemon.spawn(courier));
        Ok(daemon)
    }

    /// Ends builds and stops changing anything. Replicas go on, so that requests can drain.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        // Nobody is left to load a replica, so requests need not wait for one.
        for route in self.routes.all().iter().filter(|route| route.live().is_none()) {
            self.routes.fail(route.job, Error::stall("the daemon is stopping", "ask again once it is back"));
        }
    }

    /// After the drain: stops the replicas and closes the database.
    pub async fn close(&self) {
        self.routes.all().iter().for_each(|route| self.routes.remove(route.job));
        self.store.close().await;
        // Whatever is left goes at the next start.
        let _ = self.builder.state.sweep();
    }

    /// Has the job looked at again.
    pub fn wake(self: &Arc<Self>, job: JobId) {
        self.live(job).wake.notify_one();
        self.upstream.notify_one();
    }

    async fn wake_all(self: &Arc<Self>) -> Result<()> {
        self.store.jobs().await?.into_values().for_each(|job| self.wake(job));
        Ok(())
    }

    fn live(self: &Arc<Self>, job: JobId) -> Arc<Live> {
        let mut all = self.live.lock().unwrap();
        let live = all.entry(job).or_insert_with(|| {
            let live = Arc::new(Live::default());
            self.spawn(tend::tend(self.clone(), job, live.clone()));
            live
        });
        live.clone()
    }

    /// Returns once requests go to the earlier engine.
    pub async fn roll_back(self: &Arc<Self>, job: JobId, engine: Option<String>) -> Result<()> {
        let (answer, answered) = oneshot::channel();
        let from = self.observe(job).await?.release.map(|release| release.report.engine.clone());
        self.live(job).rollbacks.lock().unwrap().push_back(Rollback { from, to: engine, answer });
        self.wake(job);
        let answer = self.stopping.run_until_cancelled(answered).await.and_then(Result::ok);
        answer.unwrap_or_else(|| {
            Err(Error::stall("the job or the daemon is stopping", "see `enginery status`"))
        })
    }

    /// Lifts a suspension and every bar, and gives what crashed a clean record.
    pub async fn resume(self: &Arc<Self>, job: JobId) -> Result<()> {
        self.live(job).troubles.lock().unwrap().clear();
        self.store.resume(job).await?;
        self.wake(job);
        Ok(())
    }

    pub async fn status(&self, job: JobId) -> Result<JobStatus> {
        Ok(self.status_of(self.store.recorded(job).await?))
    }

    pub fn status_of(&self, recorded: Recorded) -> JobStatus {
        let job = recorded.job.id;
        let progress = self.live.lock().unwrap().get(&job).and_then(|live| *live.progress.lock().unwrap());
        let living = self.routes.get(job).and_then(|route| Some(route.live()?.living())).unwrap_or_default();
        let seen = self.look_at(recorded);
        let exported =
            seen.release.iter().map(|release| &release.report).filter(|report| !report.left().is_empty());
        let left =
            exported.flat_map(|report| report.left_in(self.executor.builds.folder(&report.engine).as_ref()));
        JobStatus { left: left.collect(), ..JobStatus::new(&seen, progress, &living) }
    }

    fn keep(&self, seen: &Observed) {
        let (goal, launches) = seen.needs();
        self.executor.builds.keep(seen.job.id, &seen.job.name, goal);
        self.executor.replicas.keep(seen.job.id, &seen.job.name, &launches);
    }

    /// The disk outranks the rows that describe it.
    pub fn has_engine(&self, engine: &str) -> bool {
        self.builder.state.engine(engine).join(MANIFEST).exists()
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(task));
    }

    async fn observe(&self, job: JobId) -> Result<Observed> {
        Ok(self.look_at(self.store.recorded(job).await?))
    }

    fn look_at(&self, Recorded { job, build, release }: Recorded) -> Observed {
        let lost =
            |report: &Report| report.verdict.passed && !report.folders().all(|name| self.has_engine(name));
        let route = self.routes.get(job.id);
        let troubles =
            self.live.lock().unwrap().get(&job.id).map(|live| live.troubles.lock().unwrap().clone());
        let (release, provenance) = release.filter(|(release, _)| !lost(&release.report)).unzip();
        let built = build.iter().filter_map(|build| Some((build.id, build.report.as_ref()?)));
        let reports = built.chain(release.iter().map(|release| (release.build, &release.report)));
        let is_ready = |launch| self.executor.replicas.are_ready(&job.name, &launch);
        Observed {
            has_ready_replicas: release.as_ref().and_then(Release::launch).is_some_and(is_ready),
            outdated: reports
                .filter(|(_, report)| !self.executor.builds.is_current(report))
                .map(|(build, _)| build)
                .collect(),
            goal: job.goal(),
            job,
            build: build.filter(|build| !build.report.as_deref().is_some_and(lost)),
            has_route: route.is_some(),
            rests: route.as_ref().is_some_and(|route| route.rests),
            is_wanted_back: route
                .as_ref()
                .is_some_and(|route| route.rests && (route.is_pinned() || route.demand.waiting() > 0)),
            // Without its engine, a job that rests has nothing to wake to.
            serving: route
                .filter(|route| route.live().is_some() || (route.rests && release.is_some()))
                .map(|route| route.release.clone()),
            release,
            provenance,
            troubles: troubles.unwrap_or_default(),
            now: crate::clock::now(),
        }
    }

    pub async fn log(&self, job: JobId, name: &str, build: Option<i64>, text: &str) {
        for line in text.lines() {
            logging::of_job(name, build, line);
            if let Err(error) = self.store.log(job, build, line).await {
                tracing::warn!("{error}");
            }
        }
    }
}
