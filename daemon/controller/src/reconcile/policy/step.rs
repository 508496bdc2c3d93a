//! The steps that a job's controller can take.

use enginery_base::error::Error;

use super::observed::RollbackRequest;
use crate::store::{Blocker, BuildState, Provenance, Release};

#[derive(Debug, PartialEq)]
pub enum JobStep {
    Build {
        goal: String,
        attempt: u32,
    },
    /// Stops the build with this id, and records the state unless its row has ended already.
    EndBuild(i64, BuildState),
    /// Marks the job as removed. Its spec is gone, and other jobs have now taken over its names.
    Remove,
    /// Stops a removed job's replicas and its controller.
    Retire,
    /// Takes a wrong model's replicas off the route. Requests wait for the next release.
    Withdraw,
    /// Removes the route of a release that cannot be served.
    Unroute,
    /// Starts the current release's replicas.
    Serve(Release),
    /// Starts this release's replicas, and then switches to it.
    Release(Release),
    RollBack(Box<Rollback>),
    RefuseRollback(RollbackRequest, Error),
    FallBack(Box<Fallback>),
    /// Starts replicas in place of those that have died while others serve.
    ReplaceReplicas,
    /// Builds the current release's damaged or missing files again.
    Repair(Release),
    EndRepair,
    /// Gates the current release again while it serves.
    Regate(Release),
    EndRegate,
    /// Waits until something happens, or at most until this time.
    Wait(Option<i64>),
}

/// A return to an earlier release that a user has asked for.
#[derive(Debug, Clone, PartialEq)]
pub struct Rollback {
    pub request: RollbackRequest,
    pub target: Release,
    pub provenance: Provenance,
    /// The release that the user rolls back from. Its bytes are to be blocked.
    pub abandoned: Release,
}

/// An automatic return to an earlier release, because the current one cannot be served.
#[derive(Debug, Clone, PartialEq)]
pub struct Fallback {
    pub target: Release,
    pub provenance: Provenance,
    /// Keeps a release that crashes from being released again.
    pub blocker: Option<Blocker>,
    /// The cause, in words for the job's log.
    pub explanation: String,
}
