//! Where builds and replicas run. The reconciler sees only these two traits.

pub mod kubernetes;
mod local;
pub mod supervisor;

use std::sync::Arc;

use enginery_artifact::{Journal, Launch, Report};
use enginery_base::error::Result;
use enginery_base::state::claims::Claims;
use enginery_build::History;
use enginery_spec::Job;
use futures_util::future::BoxFuture;

pub use self::local::Local;
use self::supervisor::{Lease, Owner, Pool};

#[derive(Clone)]
pub struct Executor {
    pub builds: Arc<dyn Builds>,
    pub replicas: Arc<dyn Replicas>,
}

pub trait Builds: Send + Sync {
    /// As [`enginery_build::Builder::build`]. Work on the same `goal` that an earlier call has left is taken up.
    fn build<'a>(
        &'a self,
        job: &'a Job,
        goal: &'a str,
        history: History,
        claims: &'a Claims,
        journal: &'a Journal,
    ) -> BoxFuture<'a, Result<Report>>;

    /// Whether the engine would run as it did in this report's gate. If not, it is gated again.
    fn is_current(&self, report: &Report) -> bool;

    /// Where a user finds the engine's files.
    fn folder(&self, engine: &str) -> String;

    /// Whether this start has other settings than the last, under which any failed build may pass.
    fn is_reconfigured(&self) -> bool {
        false
    }

    /// Work that outlives its call goes on only while it is for this goal.
    fn keep(&self, _job: JobId, _name: &str, _goal: Option<&str>) {}
}

pub trait Replicas: Send + Sync {
    /// Returns once they take requests, or fails at a deadline. Dropping the future ends the start.
    fn start<'a>(&'a self, start: Start<'a>) -> BoxFuture<'a, Result<Arc<Pool>>>;

    /// Fills the place of a member that has died while others serve.
    fn replace<'a>(
        &'a self,
        pool: &'a Pool,
        member: usize,
        owner: Arc<dyn Owner>,
    ) -> BoxFuture<'a, Result<()>>;

    /// Whether some that outlived their pool take requests, so that a start would return at once.
    fn are_ready(&self, _replicas: &ReplicaSet) -> bool {
        false
    }

    /// Replicas that outlive their pool go on only while they are of these releases.
    fn keep(&self, _job: JobId, _wanted: &[ReplicaSet]) {}
}

pub struct Start<'a> {
    /// The job's name when the release was built. A rename must not give its replicas another.
    pub job: &'a str,
    pub launch: Launch,
    pub lease: Lease,
    pub owner: Arc<dyn Owner>,
    /// It is the release already, so one replica is better than none.
    pub is_urgent: bool,
}

impl Executor {
    pub fn new(both: Arc<impl Builds + Replicas + 'static>) -> Self {
        Self { builds: both.clone(), replicas: both }
    }
}

pub type JobId = i64;

/// The replicas of one release, as an executor tells them from others.
pub struct ReplicaSet {
    /// The job's name when the release was built.
    pub job: String,
    pub launch: Launch,
}
