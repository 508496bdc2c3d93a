//! Keeps every job true to its spec. Events only mean "look again".

mod announce;
mod crash;
mod decide;
mod memory;
mod reading;
mod recovery;
mod regate;
mod repair;
mod rollback;
mod scribe;
mod sharing;
mod status;
mod switch;
mod tend;
mod upkeep;
mod upstream;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use enginery_artifact::runtime_identity;
use enginery_base::error::{Error, Result};
use enginery_base::logging;
use enginery_build::Builder;
use enginery_executor::supervisor::{Budget, sweep_sockets};
use enginery_executor::{Executor, JobId, ReplicaSet};
use enginery_spec::Selector;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::decide::{Observed, Trouble};
use self::reading::Reading;
pub use self::reading::SourceStatus;
use self::recovery::{Attempts, Fault, Unusable};
use self::rollback::RollbackSlot;
use self::sharing::Sharing;
pub use self::status::{JobStatus, Phase};
use self::switch::Replacements;
use crate::metrics::Metrics;
use crate::outbox::Outbox;
use crate::routes::Routes;
use crate::source::Source;
use crate::store::{Build, NameClaim, Recorded, Release, Store, has_engine};

/// What [`enginery_artifact::engine::disown_if_damaged`] leaves in place of a manifest.
const DAMAGED_MANIFEST: &str = "manifest.damaged";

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
    progress: Mutex<Option<enginery_artifact::Progress>>,
    troubles: Mutex<Vec<Trouble>>,
    rollback: RollbackSlot,
    repair: Mutex<Option<Attempts>>,
    regate: Mutex<Option<Attempts>>,
    replacements: Mutex<Replacements>,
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
                daemon.routes.set(&seen.job, release, None);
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

    /// Has the jobs that keep a name for another job look whether they still must.
    fn wake_handovers(self: &Arc<Self>) {
        for route in self.routes.all().iter().filter(|route| route.has_unclaimed_name()) {
            self.wake(route.job);
        }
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

    /// Lifts a suspension and every bar, and gives what crashed a clean record.
    pub async fn resume(self: &Arc<Self>, job: JobId) -> Result<()> {
        let live = self.live(job);
        live.rollback.cancel("somebody has run `enginery resume`");
        live.troubles.lock().unwrap().clear();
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
        let (goal, releases) = seen.needs();
        self.executor.builds.keep(seen.job.id, &seen.job.name, goal);
        let wanted: Vec<_> = releases.iter().filter_map(replica_set).collect();
        self.executor.replicas.keep(seen.job.id, &wanted);
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(task));
    }

    async fn observe(&self, job: JobId) -> Result<Observed> {
        let mut seen = self.look_at(self.store.recorded(job).await?);
        if seen.needs_past() {
            seen.past = self.store.past_releases(job, &self.builder.state).await?;
        }
        Ok(seen)
    }

    fn fault_of(&self, release: &Release) -> Option<Fault> {
        if let Some(refusal) = &release.refutation {
            return Some(Fault::Wrong(refusal.clone()));
        }
        let state = &self.builder.state;
        let lost = release.report.folders().find(|name| !has_engine(state, name))?.clone();
        if state.engine(&lost).join(DAMAGED_MANIFEST).exists() {
            Some(Fault::Damaged(lost))
        } else {
            Some(Fault::Missing(lost))
        }
    }

    /// A passed build that is of no use any more counts as none, so that the spec is built again.
    fn is_void(&self, build: &Build) -> bool {
        let passed = build.report.iter().filter(|report| report.verdict.passed);
        let mut folders = passed.flat_map(|report| report.folders());
        build.refutation.is_some() || folders.any(|name| !has_engine(&self.builder.state, name))
    }

    /// Leaves out the claims to a name that one of its claimants answers to already.
    fn open_claims(&self, claims: &[NameClaim]) -> Vec<NameClaim> {
        let is_met = |claim: &&NameClaim| {
            self.routes.get(claim.job).is_some_and(|route| route.answers_to(&claim.name))
        };
        let met: Vec<&String> = claims.iter().filter(is_met).map(|claim| &claim.name).collect();
        claims.iter().filter(|claim| !met.contains(&&claim.name)).cloned().collect()
    }

    fn look_at(&self, Recorded { job, build, release: recorded, regated_on, claims }: Recorded) -> Observed {
        let route = self.routes.get(job.id);
        let live = self.live.lock().unwrap().get(&job.id).cloned().unwrap_or_default();
        let (mut release, mut provenance, mut unusable) = (None, None, None);
        if let Some((current, its_provenance)) = recorded {
            match self.fault_of(&current) {
                Some(fault) => unusable = Some(Unusable { release: current, fault }),
                None => (release, provenance) = (Some(current), Some(its_provenance)),
            }
        }
        let built = build.iter().filter_map(|build| Some((build.id, build.report.as_ref()?)));
        let reports = built.chain(release.iter().map(|release| (release.build, &release.report)));
        let now = enginery_base::clock::now();
        let has_dead_replica =
            route.as_ref().and_then(|route| route.live()).is_some_and(|pool| !pool.losses().is_empty());
        let troubles = live.troubles.lock().unwrap().clone();
        let repair = live.repair.lock().unwrap().clone();
        let regate = live.regate.lock().unwrap().clone();
        let (runtime, _) = runtime_identity();
        let is_unproven = regated_on.as_ref() != Some(&runtime)
            && release.as_ref().is_some_and(|release| release.report.runtime != runtime);
        let replace_at = has_dead_replica.then(|| live.replacements.lock().unwrap().next_at());
        Observed {
            has_ready_replicas: release
                .as_ref()
                .and_then(replica_set)
                .is_some_and(|replicas| self.executor.replicas.are_ready(&replicas)),
            outdated: reports
                .filter(|(_, report)| !self.executor.builds.is_current(report))
                .map(|(build, _)| build)
                .collect(),
            goal: job.goal(),
            build: build.filter(|build| !self.is_void(build)),
            handovers: if release.is_some() { self.open_claims(&claims) } else { Vec::new() },
            has_route: route.is_some(),
            has_misnamed_route: route.as_ref().is_some_and(|route| !route.is_named_as(&job)),
            job,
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
            unusable,
            past: Vec::new(),
            rollback: live.rollback.request(),
            repair,
            is_unproven,
            regate,
            replace_at,
            troubles,
            now,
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

/// `None` for a release that is not served.
fn replica_set(release: &Release) -> Option<ReplicaSet> {
    Some(ReplicaSet { job: release.report.job.clone(), launch: release.launch()? })
}
