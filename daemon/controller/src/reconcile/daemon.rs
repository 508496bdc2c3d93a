//! Starts and stops the controller's parts, and gives the binary one handle to them.

use std::sync::Arc;
use std::time::Duration;

use enginery_artifact::ArtifactStore;
use enginery_base::digests::DigestCache;
use enginery_base::error::Result;
use enginery_base::state::StateFolder;
use enginery_executor::supervisor::{MemoryBudget, sweep_sockets};
use enginery_executor::{Executor, JobId};
use enginery_hub::Hub;
use enginery_spec::Selector;
use tokio::sync::Notify;

use super::announce::Announcer;
use super::job::{self, Services};
use super::memory::MemoryAdmission;
use super::observer::Observer;
use super::policy::RollbackRequest;
use super::registry::JobRegistry;
use super::rollback_slot::rollback_cancelled;
use super::source_reader::SourceReader;
use super::source_state::{SourceHandle, daemon_stopping};
use super::status::JobStatus;
use super::tasks::BackgroundTasks;
use super::upkeep::Upkeep;
use super::uploads::{Uploader, Uploads};
use super::upstream::UpstreamWatcher;
use crate::metrics::counters::Metrics;
use crate::outbox::Outbox;
use crate::routes::Routes;
use crate::source::SpecSource;
use crate::store::{JobRows, Store};

/// What a [`Daemon`] is started with.
pub struct DaemonSetup {
    pub state: StateFolder,
    pub hub: Arc<Hub>,
    /// The artifact store that released engines are uploaded to, if there is one.
    pub artifacts: Option<ArtifactStore>,
    pub digests: DigestCache,
    pub executor: Executor,
    pub source: SpecSource,
    /// Only the specs whose labels match all of these become jobs.
    pub selectors: Vec<Selector>,
    pub outbox: Outbox,
    /// The bytes of memory that all replicas may use together.
    pub memory: u64,
    /// How long engines and downloads that no job needs are kept.
    pub retain: Duration,
}

/// The handle through which the gateway, the admin API and the webhooks reach a running controller.
pub struct Daemon {
    pub store: Store,
    pub routes: Arc<Routes>,
    pub state: StateFolder,
    pub artifacts: Option<ArtifactStore>,
    pub digests: DigestCache,
    pub metrics: Arc<Metrics>,
    pub budget: Arc<MemoryBudget>,
    pub source: Arc<SourceHandle>,
    pub uploads: Arc<Uploads>,
    /// Wakes the task that checks the Hub for newer commits, which then runs the checks that are due.
    pub upstream_wake: Arc<Notify>,
    services: Arc<Services>,
}

impl Daemon {
    /// Returns once every release has its route, and the executor knows which builds and replicas to keep. A folder
    /// of specs has been read by then, but a git remote is not waited for.
    pub async fn start(setup: DaemonSetup) -> Result<Arc<Self>> {
        let store = Store::open(&setup.state).await?;
        clean_up_last_run(&store, &setup.state, &setup.executor).await;
        let recorded_commit = store.source_commit().await?;
        let (source_handle, read_requests) =
            SourceHandle::new(&setup.source, &setup.selectors, recorded_commit);

        let routes = Arc::new(Routes::default());
        let budget = Arc::new(MemoryBudget::new(setup.memory));
        let upstream_wake = Arc::new(Notify::new());
        let (registry, new_jobs) = JobRegistry::new(store.clone(), routes.clone(), upstream_wake.clone());
        let services =
            new_services(store, setup.state, setup.executor, setup.outbox, routes, registry, budget.clone());

        // This comes before the first task, which could change the releases.
        restore_routes(&services).await?;
        services.tasks.spawn(job::spawn_controllers(services.clone(), new_jobs));

        let mut reader = SourceReader {
            source: setup.source,
            selectors: setup.selectors,
            handle: source_handle.clone(),
            last_applied: Default::default(),
            store: services.store.clone(),
            state: services.state.clone(),
            registry: services.registry.clone(),
            observer: services.observer.clone(),
            announcer: services.announcer.clone(),
        };
        let is_folder = source_handle.repository.is_none();
        let has_read = is_folder && reader.read_and_apply().await.is_ok();
        services.registry.wake_all().await?;
        if !has_read {
            source_handle.request_reading();
        }
        services.tasks.spawn(reader.run(read_requests));

        let daemon = Self {
            store: services.store.clone(),
            routes: services.routes.clone(),
            state: services.state.clone(),
            artifacts: setup.artifacts,
            digests: setup.digests,
            metrics: services.metrics.clone(),
            budget,
            source: source_handle,
            uploads: services.uploads.clone(),
            upstream_wake,
            services,
        };
        daemon.start_side_tasks(setup.hub, setup.retain);
        Ok(Arc::new(daemon))
    }

    /// Starts what runs beside the jobs: the checks of the Hub, the upkeep, the uploads and the notifications.
    fn start_side_tasks(&self, hub: Arc<Hub>, retain: Duration) {
        let Services { store, state, registry, outbox, uploads, tasks, .. } = &*self.services;
        let watcher = UpstreamWatcher { store: store.clone(), hub, registry: registry.clone() };
        tasks.spawn(watcher.run(self.upstream_wake.clone()));
        let upkeep =
            Upkeep { store: store.clone(), state: state.clone(), registry: registry.clone(), retain };
        tasks.spawn(upkeep.run());
        if let Some(artifacts) = self.artifacts.clone() {
            let uploader =
                Uploader { store: store.clone(), state: state.clone(), artifacts, uploads: uploads.clone() };
            tasks.spawn(uploader.run());
        }
        for dispatcher in outbox.dispatchers(store) {
            tasks.spawn(dispatcher);
        }
    }

    /// Ends the builds and stops changing anything. Replicas go on, so that requests can drain.
    pub async fn stop(&self) {
        self.services.tasks.stop().await;
        // No task is left to start a replica, so requests must not wait for one.
        for route in self.routes.all() {
            if route.live_pool().is_none() {
                self.routes.fail(route.job, daemon_stopping());
            }
        }
    }

    /// Stops the replicas and closes the database. Call it after the requests have drained.
    pub async fn close(&self) {
        for route in self.routes.all() {
            self.routes.remove(route.job);
        }
        self.store.close().await;
        // Whatever cannot be removed now is removed at the next start.
        let _ = self.state.clean_staging();
    }

    /// Makes the job's controller observe the job again.
    pub fn wake(&self, job: JobId) {
        self.services.registry.wake(job);
    }

    /// See [`SourceHandle::read_now`].
    pub async fn read_source_now(&self, job: Option<&str>) -> Result<bool> {
        self.source.read_now(&self.store, job).await
    }

    /// Lifts the job's suspension, unblocks all of its engines, and forgets its replicas' failures.
    pub async fn resume(&self, job: JobId) -> Result<()> {
        let transient = self.services.registry.get_or_start(job);
        transient.rollback.cancel("somebody has run `enginery resume`");
        transient.forget_replica_failures();
        self.store.resume(job).await?;
        self.wake(job);
        Ok(())
    }

    /// Rolls the job back to the engine whose id starts with `engine`, or else to its previous release. Returns once
    /// requests go to that release.
    pub async fn roll_back(&self, job: JobId, engine: Option<String>) -> Result<()> {
        let current = self.store.job_rows(job).await?.release;
        let request = RollbackRequest { from: current.map(|current| current.release.content), to: engine };
        let reply = self.services.registry.get_or_start(job).rollback.submit(request);
        self.wake(job);
        match self.services.tasks.unless_stopped(reply).await {
            Some(Ok(outcome)) => outcome,
            _ => Err(rollback_cancelled("the job or the daemon is stopping")),
        }
    }

    /// Cancels the job's rollback. Returns whether one was under way.
    pub fn cancel_rollback(&self, job: JobId) -> bool {
        self.services.registry.get_or_start(job).rollback.cancel("somebody has run `enginery cancel`")
    }

    pub async fn status(&self, job: JobId) -> Result<JobStatus> {
        Ok(self.status_from_rows(self.store.job_rows(job).await?))
    }

    /// Returns the status of a job whose rows the caller has read already.
    pub fn status_from_rows(&self, recorded: JobRows) -> JobStatus {
        self.services.observer.status(recorded)
    }

    /// See [`Store::log`].
    pub async fn log(&self, job: JobId, name: &str, build: Option<i64>, text: &str) {
        self.store.log(job, name, build, text).await;
    }
}

/// Retries what failed in the last run, and removes the temporary files that it left. A failure is only logged,
/// because the releases must be served even if nothing can be written.
async fn clean_up_last_run(store: &Store, state: &StateFolder, executor: &Executor) {
    let retried = store.retry_failures_after_restart(executor.builds.is_reconfigured()).await;
    if let Err(error) = retried.and_then(|()| state.clean_staging().map(drop)) {
        tracing::warn!("{error}");
    }
    // The empty list means that no folder outside the state folder is cleaned.
    state.clean_temporary_files([]);
    sweep_sockets(state);
}

/// Gives each recorded release a route without replicas, so that its requests wait and are not refused.
async fn restore_routes(services: &Services) -> Result<()> {
    for recorded in services.store.all_job_rows().await? {
        let observed = services.observer.observe_rows(recorded);
        services.retain_needed_work(&observed);
        let Some(release) = &observed.release else { continue };
        services.routes.set(&observed.job, release, None);
        let loads_on_demand = release.serve.as_ref().is_some_and(|serve| serve.idle_unload.is_some());
        if loads_on_demand && !observed.has_ready_replicas {
            services.routes.unload(observed.job.id);
        }
    }
    Ok(())
}

/// Puts together what the jobs' controllers share.
fn new_services(
    store: Store,
    state: StateFolder,
    executor: Executor,
    outbox: Outbox,
    routes: Arc<Routes>,
    registry: Arc<JobRegistry>,
    budget: Arc<MemoryBudget>,
) -> Arc<Services> {
    let outbox = Arc::new(outbox);
    let observer = Observer {
        store: store.clone(),
        state: state.clone(),
        routes: routes.clone(),
        executor: executor.clone(),
        registry: registry.clone(),
    };
    Arc::new(Services {
        observer,
        announcer: Announcer { store: store.clone(), outbox: outbox.clone() },
        memory: MemoryAdmission::new(budget, routes.clone(), store.clone()),
        metrics: Arc::default(),
        uploads: Arc::default(),
        tasks: BackgroundTasks::default(),
        store,
        state,
        routes,
        executor,
        outbox,
        registry,
    })
}
