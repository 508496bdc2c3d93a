//! What the steps of a job's controller work with.

use std::sync::Arc;
use std::time::Duration;

use enginery_base::error::Error;
use enginery_base::state::StateFolder;
use enginery_executor::{Executor, JobId};

use crate::metrics::counters::Metrics;
use crate::outbox::Outbox;
use crate::reconcile::announce::Announcer;
use crate::reconcile::memory::MemoryAdmission;
use crate::reconcile::observer::Observer;
use crate::reconcile::policy::{Observed, needed_work};
use crate::reconcile::registry::{JobRegistry, TransientState};
use crate::reconcile::tasks::BackgroundTasks;
use crate::reconcile::uploads::Uploads;
use crate::routes::{Route, Routes};
use crate::store::{JobRecord, Release, Store};

/// A killed worker holds the lock of its half-written engine until its process is gone, so a sweep waits this long.
const SWEEP_DELAY: Duration = Duration::from_secs(1);

/// Handles to the parts of the daemon that the controllers of all jobs share.
pub struct Services {
    pub store: Store,
    pub state: StateFolder,
    pub routes: Arc<Routes>,
    pub executor: Executor,
    pub metrics: Arc<Metrics>,
    pub outbox: Arc<Outbox>,
    pub registry: Arc<JobRegistry>,
    pub observer: Observer,
    pub announcer: Announcer,
    pub memory: MemoryAdmission,
    pub uploads: Arc<Uploads>,
    pub tasks: BackgroundTasks,
}

impl Services {
    /// Tells the executor which of the job's builds and replicas are still needed, so that it can stop the others.
    pub fn retain_needed_work(&self, observed: &Observed) {
        let job = &observed.job;
        let needed = needed_work(observed);
        self.executor.builds.keep(job.id, &job.name, needed.build_goal);
        let replica_sets: Vec<_> = needed.releases.iter().filter_map(Release::replica_set).collect();
        self.executor.replicas.keep(job.id, &replica_sets);
    }

    /// Starts a background task that removes the half-written files of builds that have ended.
    pub fn sweep_soon(&self) {
        let state = self.state.clone();
        self.tasks.spawn(async move {
            tokio::time::sleep(SWEEP_DELAY).await;
            // Whatever cannot be removed now is removed by the next sweep.
            let _ = tokio::task::spawn_blocking(move || state.clean_staging().map(drop)).await;
        });
    }
}

/// One job, as its controller's steps see it.
#[derive(Clone)]
pub struct JobContext {
    pub services: Arc<Services>,
    pub id: JobId,
    /// The job's row, as it was last observed.
    pub record: JobRecord,
    pub transient: Arc<TransientState>,
}

impl JobContext {
    pub fn name(&self) -> &str {
        &self.record.name
    }

    pub fn route(&self) -> Option<Arc<Route>> {
        self.services.routes.get(self.id)
    }

    /// Routes the job to `release` without any replica, so that its requests wait.
    pub fn route_without_replicas(&self, release: &Release) {
        self.services.routes.set(&self.record, release, None);
    }

    /// Writes to the job's log. `build` is the build that the text is about.
    pub async fn log(&self, build: Option<i64>, text: &str) {
        self.services.store.log(self.id, self.name(), build, text).await;
    }

    pub async fn log_error(&self, error: &Error) {
        self.log(None, &format!("error: {error}\nhint: {}", error.hint())).await;
    }
}
