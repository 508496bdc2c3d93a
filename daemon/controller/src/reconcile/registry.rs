//! Knows which jobs have a controller, holds their in-memory state, and wakes them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use enginery_artifact::Progress;
use enginery_base::error::Result;
use enginery_executor::JobId;
use tokio::sync::{Notify, mpsc};

use super::policy::{Attempts, ReplacementBackoff, ReplicaFailure};
use super::rollback_slot::RollbackSlot;
use crate::routes::Routes;
use crate::store::Store;

/// The part of a job's state that is not worth recording. A restart of the daemon resets it.
#[derive(Default)]
pub struct TransientState {
    /// Wakes the job's controller.
    pub wake: Notify,
    /// How far the running build's current step is.
    pub progress: Mutex<Option<Progress>>,
    pub replica_failures: Mutex<Vec<ReplicaFailure>>,
    pub rollback: RollbackSlot,
    pub repair: Mutex<Option<Attempts>>,
    pub regate: Mutex<Option<Attempts>>,
    pub replacements: Mutex<ReplacementBackoff>,
}

impl TransientState {
    pub fn forget_replica_failures(&self) {
        self.replica_failures.lock().unwrap().clear();
    }
}

/// A job that has just been registered, and needs a controller.
pub struct NewJob {
    pub id: JobId,
    pub transient: Arc<TransientState>,
}

pub struct JobRegistry {
    jobs: Mutex<HashMap<JobId, Arc<TransientState>>>,
    new_jobs: mpsc::UnboundedSender<NewJob>,
    upstream_wake: Arc<Notify>,
    store: Store,
    routes: Arc<Routes>,
}

impl JobRegistry {
    /// The caller must start a controller for each job that comes out of the returned channel.
    pub fn new(
        store: Store,
        routes: Arc<Routes>,
        upstream_wake: Arc<Notify>,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<NewJob>) {
        let (new_jobs, receiver) = mpsc::unbounded_channel();
        let registry = Self { jobs: Mutex::default(), new_jobs, upstream_wake, store, routes };
        (Arc::new(registry), receiver)
    }

    /// Returns `None` for a job that has no controller.
    pub fn get(&self, job: JobId) -> Option<Arc<TransientState>> {
        self.jobs.lock().unwrap().get(&job).cloned()
    }

    /// Returns the job's state, and has a controller started for the job if it has none.
    pub fn get_or_start(&self, job: JobId) -> Arc<TransientState> {
        let mut jobs = self.jobs.lock().unwrap();
        let transient = jobs.entry(job).or_insert_with(|| {
            let transient = Arc::new(TransientState::default());
            // Sending fails only while the daemon stops, and then no controller is wanted.
            let _ = self.new_jobs.send(NewJob { id: job, transient: transient.clone() });
            transient
        });
        transient.clone()
    }

    /// Forgets a job whose controller is ending. The next wake starts a new controller.
    pub fn remove(&self, job: JobId) {
        self.jobs.lock().unwrap().remove(&job);
    }

    /// Makes the job's controller observe the job again.
    pub fn wake(&self, job: JobId) {
        self.get_or_start(job).wake.notify_one();
        // Whatever changed the job may also have made a check of the Hub due.
        self.upstream_wake.notify_one();
    }

    pub async fn wake_all(&self) -> Result<()> {
        for job in self.store.job_ids().await?.into_values() {
            self.wake(job);
        }
        Ok(())
    }

    /// Wakes the jobs that still answer to a name which is moving to another job, as they may now be able to drop it.
    pub fn wake_handovers(&self) {
        for route in self.routes.all() {
            if route.has_unclaimed_name() {
                self.wake(route.job);
            }
        }
    }
}
