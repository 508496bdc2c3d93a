//! The two traits through which the reconciler runs builds and replicas, wherever that is.

use std::sync::Arc;

use enginery_artifact::{Journal, LaunchSettings, Report};
use enginery_base::error::Result;
use enginery_base::state::claims::Claims;
use enginery_build::BuildHistory;
use enginery_spec::Job;
use futures_util::future::BoxFuture;

use crate::supervisor::{MemoryLease, ReplicaListener, ReplicaPool};

/// A job's row in the database. It stays the same when the job is renamed.
pub type JobId = i64;

#[derive(Clone)]
pub struct Executor {
    pub builds: Arc<dyn BuildRunner>,
    pub replicas: Arc<dyn ReplicaRunner>,
}

impl Executor {
    pub fn new(runner: Arc<impl BuildRunner + ReplicaRunner + 'static>) -> Self {
        Self { builds: runner.clone(), replicas: runner }
    }
}

pub trait BuildRunner: Send + Sync {
    /// Builds and gates a job's engine. A refused engine gives a report; an error means that there is none.
    ///
    /// `goal` is the digest of all that the build depends on. If an earlier call has left work on the same goal running,
    /// this call joins that work.
    fn build<'a>(
        &'a self,
        job: &'a Job,
        goal: &'a str,
        history: BuildHistory,
        claims: &'a Claims,
        journal: &'a Journal,
    ) -> BoxFuture<'a, Result<Report>>;

    /// Whether the engine would run now as it did in this report's gate. If not, it must be gated again.
    fn is_current(&self, report: &Report) -> bool;

    /// Says where a user finds the engine's files.
    fn folder(&self, engine: &str) -> String;

    /// Whether the daemon has other settings than at its last start, so that a failed build is worth another try.
    fn is_reconfigured(&self) -> bool {
        false
    }

    /// Declares the goal that a job wants. Any build of the job that has outlived its call, and is for another goal, is
    /// then stopped.
    fn keep(&self, _job: JobId, _name: &str, _goal: Option<&str>) {}
}

pub trait ReplicaRunner: Send + Sync {
    /// Starts a release's replicas. Returns once they take requests, or fails at a deadline. Dropping the future
    /// cancels the start.
    fn start<'a>(&'a self, request: StartRequest<'a>) -> BoxFuture<'a, Result<Arc<ReplicaPool>>>;

    /// Starts a replica in place of the pool's member of this index, which has died while others serve.
    fn replace<'a>(
        &'a self,
        pool: &'a ReplicaPool,
        member: usize,
        owner: Arc<dyn ReplicaListener>,
    ) -> BoxFuture<'a, Result<()>>;

    /// Whether such replicas have outlived their pool and take requests, so that a start would return at once.
    fn are_ready(&self, _replicas: &ReplicaSet) -> bool {
        false
    }

    /// Declares the replicas that a job wants. Its others are stopped once they have no pool.
    fn keep(&self, _job: JobId, _wanted: &[ReplicaSet]) {}
}

/// A request to start the replicas of a release.
pub struct StartRequest<'a> {
    /// The job's name when the release was built. A rename must not give its replicas another.
    pub job: &'a str,
    pub launch: LaunchSettings,
    pub lease: MemoryLease,
    pub owner: Arc<dyn ReplicaListener>,
    /// Whether requests already wait for this release. The start then returns as soon as one replica is ready.
    pub is_urgent: bool,
}

/// The replicas of one release, as an executor tells them from others.
pub struct ReplicaSet {
    /// The job's name when the release was built.
    pub job: String,
    pub launch: LaunchSettings,
}
