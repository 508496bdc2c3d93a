//! The facts about one job at one moment, and simple questions about them.

use std::fmt;
use std::sync::Arc;

use enginery_base::error::Error;

use super::retry::{Attempts, MAX_BACKOFF_MILLISECONDS, ReplicaFailure};
use crate::store::{BuildRecord, EarlierRelease, JobRecord, NameClaim, Provenance, Release, ReleaseContent};

#[derive(Debug, Default)]
pub struct Observed {
    pub job: JobRecord,
    /// The goal of the job's last valid spec. See [`JobRecord::goal`].
    pub goal: Option<String>,
    /// The job's latest build.
    pub build: Option<BuildRecord>,
    /// The current release, if it can be served. Otherwise it is in `unusable`.
    pub release: Option<Release>,
    /// How `release` came to be.
    pub provenance: Option<Provenance>,
    pub unusable: Option<UnusableRelease>,
    /// The job's releases, newest first. The list is empty unless [`Observed::needs_past_releases`] is true.
    pub past_releases: Vec<EarlierRelease>,
    /// The rollback that a user is waiting for.
    pub rollback: Option<RollbackRequest>,
    pub repair: Option<Attempts>,
    /// Whether the release has passed only an earlier version's gate.
    pub needs_regate: bool,
    pub regate: Option<Attempts>,
    /// The release's names that have moved to the specs of other jobs, which do not answer to them yet.
    pub handovers: Vec<NameClaim>,
    /// The release that the gateway sends requests to, if it has a live replica or would load one on demand.
    pub serving: Option<Release>,
    pub residency: Residency,
    pub has_route: bool,
    /// Whether the job's names have changed, and the route still has the old ones.
    pub has_misnamed_route: bool,
    /// If some replicas have died while others serve, the time from which they may be replaced.
    pub replace_at: Option<i64>,
    /// Whether the release has replicas that need no start, such as pods after a restart of the daemon.
    pub has_ready_replicas: bool,
    pub replica_failures: Vec<ReplicaFailure>,
    /// The ids of the builds whose engines would not run as they did in their gate, as after a change of pod image.
    pub outdated_builds: Vec<i64>,
    /// The time of the observation, in milliseconds since the epoch.
    pub now: i64,
}

/// Whether a job's replicas are meant to be in memory.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Residency {
    /// They are, though they may be starting or have crashed.
    #[default]
    Loaded,
    /// They were stopped because the job was idle, or to free memory.
    Unloaded,
    /// They were unloaded, but a request is waiting or the job is pinned.
    ReloadRequested,
}

/// A job's current release that cannot be served.
#[derive(Debug, Clone)]
pub struct UnusableRelease {
    pub release: Release,
    pub fault: Fault,
}

#[derive(Debug, Clone)]
pub enum Fault {
    /// The files of the engine, adapter or draft with this id are damaged.
    Damaged(String),
    /// The engine, adapter or draft with this id is not in the state folder.
    Missing(String),
    /// A later gate has refused the release with this error.
    WrongModel(Error),
}

#[derive(Debug, Clone, PartialEq)]
pub struct RollbackRequest {
    /// What was released when the user asked.
    pub from: Option<Arc<ReleaseContent>>,
    /// A prefix of the id of the engine to go back to. `None` means the previous release.
    pub to: Option<String>,
}

impl UnusableRelease {
    pub fn is_wrong_model(&self) -> bool {
        matches!(self.fault, Fault::WrongModel(_))
    }
}

impl fmt::Display for UnusableRelease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let engine = &self.release.report.engine;
        let (id, state) = match &self.fault {
            Fault::Damaged(id) => (id, "damaged"),
            Fault::Missing(id) => (id, "missing from the state folder"),
            Fault::WrongModel(refusal) => {
                return write!(f, "the release {engine} is a wrong model, as {refusal}");
            }
        };
        if id == engine {
            write!(f, "the release {engine} is {state}")
        } else {
            write!(f, "the adapter or draft {id} of the release {engine} is {state}")
        }
    }
}

impl Observed {
    /// Returns the goal, unless the spec is broken or the job is suspended.
    pub fn active_goal(&self) -> Option<&str> {
        if self.job.problems.is_some() || self.job.is_suspended() {
            return None;
        }
        self.goal.as_deref()
    }

    /// Returns the latest build, if it is for the current goal.
    pub fn current_build(&self) -> Option<&BuildRecord> {
        self.build.as_ref().filter(|build| Some(&build.goal) == self.goal.as_ref())
    }

    /// Returns the job's current release, whether or not it can be served.
    pub fn recorded_release(&self) -> Option<&Release> {
        self.release.as_ref().or(self.unusable.as_ref().map(|unusable| &unusable.release))
    }

    /// Whether the current release has been shown to be a wrong model.
    pub fn has_wrong_model(&self) -> bool {
        self.unusable.as_ref().is_some_and(UnusableRelease::is_wrong_model)
    }

    pub fn is_unloaded(&self) -> bool {
        self.residency != Residency::Loaded
    }

    /// Whether the gateway sends requests to this release, or the release is not meant to be served.
    pub fn is_served(&self, release: &Release) -> bool {
        release.serve.is_none() || self.serving.as_ref() == Some(release)
    }

    /// Returns the current release, if it needs replicas and has none.
    pub fn release_without_replicas(&self) -> Option<&Release> {
        let release = self.release.as_ref()?;
        let needs_start = !self.is_served(release) || self.residency == Residency::ReloadRequested;
        needs_start.then_some(release)
    }

    /// Returns the time from which the release's replicas may be started. Recent failures postpone it, and 0 means at
    /// once.
    pub fn earliest_start(&self, release: &Release) -> i64 {
        let Some(launch) = release.launch() else { return 0 };
        let failure = self.replica_failures.iter().find(|failure| failure.launch == launch);
        failure.map_or(0, |failure| failure.retry_at)
    }

    /// Whether this time has come. A time that is further off than any backoff counts too, because it means that the
    /// clock was set back.
    pub fn is_due(&self, time: i64) -> bool {
        time <= self.now || time > self.now + MAX_BACKOFF_MILLISECONDS
    }

    /// Returns the recent failure of the release's replicas, unless they are running again.
    pub fn replica_failure(&self, release: &Release) -> Option<&ReplicaFailure> {
        let launch = release.launch()?;
        let served_launch = self.serving.as_ref().and_then(Release::launch);
        if !self.is_unloaded() && served_launch.as_ref() == Some(&launch) {
            return None;
        }
        self.replica_failures.iter().find(|failure| failure.launch == launch)
    }

    /// Returns the attempts to repair the current release.
    pub fn current_repair(&self) -> Option<&Attempts> {
        let release = self.recorded_release()?;
        self.repair.as_ref().filter(|repair| repair.apply_to(release.build, &self.goal))
    }

    /// Returns the attempts to gate the current release again.
    pub fn current_regate(&self) -> Option<&Attempts> {
        let release = self.release.as_ref()?;
        self.regate.as_ref().filter(|regate| regate.apply_to(release.build, &self.goal))
    }
}
