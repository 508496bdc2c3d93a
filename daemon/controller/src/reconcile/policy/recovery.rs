//! Plans the returns to an earlier release: a rollback that a user asks for, and an automatic fallback.

use enginery_base::error::{Error, Result};
use enginery_spec::Serve;

use super::observed::{Observed, RollbackRequest, UnusableRelease};
use super::retry::ReplicaFailure;
use super::step::{Fallback, JobStep, Rollback};
use crate::store::{Blocker, BuildState, EarlierRelease, Provenance, Release, ReleaseCause};

/// After this many crashes in a row, the job falls back to an earlier release.
const CRASHES_BEFORE_FALLBACK: u32 = 3;

impl Observed {
    /// Whether the next step can depend on [`Observed::past_releases`], which are too slow to read every time.
    pub fn needs_past_releases(&self) -> bool {
        self.rollback.is_some() || self.unusable.is_some() || self.crash_loop().is_some()
    }

    /// Returns the step that answers the pending rollback request, if there is one.
    pub(super) fn rollback_step(&self) -> Option<JobStep> {
        let request = self.rollback.clone()?;
        Some(match self.plan_rollback(&request) {
            Ok(rollback) => JobStep::RollBack(rollback.into()),
            Err(error) => JobStep::RefuseRollback(request, error),
        })
    }

    fn plan_rollback(&self, request: &RollbackRequest) -> Result<Rollback> {
        let name = &self.job.name;
        let Some(current) = self.recorded_release() else {
            return Err(self.rollback_refusal(format!("`{name}` has no release")));
        };
        let engine = &current.report.engine;
        // If the release has changed since the request, "the previous release" now means the one that the user wants to
        // leave, so the request is refused.
        let has_changed = !request.from.as_ref().is_some_and(|from| from.is_same(&current.content));
        if request.to.is_none() && has_changed {
            let hint = format!("see `enginery history {name}`, and name the engine to go back to");
            return Err(Error::stall(format!("the engine {engine} has just been released"), hint));
        }
        let requested = match &request.to {
            Some(prefix) => Some(self.find_release_by_prefix(prefix)?),
            None => self.job.rollback_target(current, &self.past_releases),
        };
        let is_released_already = |target: &EarlierRelease| {
            let names_current_engine = request.to.is_some() && target.release.report.engine == *engine;
            let has_same_bytes = target.release.content.is_same(&current.content);
            self.release.is_some() && (names_current_engine || has_same_bytes)
        };
        let (target, abandoned) = match (requested, self.release_abandoned_by_fallback()) {
            (Some(target), _) if !is_released_already(target) => (target, current),
            // The job has fallen back by itself before the user could ask. The rollback keeps it on the current
            // release, which is the first of the list.
            (_, Some(abandoned)) => (&self.past_releases[0], abandoned),
            (Some(_), None) => {
                return Err(self.rollback_refusal(format!("the engine {engine} is the release already")));
            }
            (None, None) => {
                let message =
                    format!("`{name}` has no earlier engine to go back to that is kept and not blocked");
                return Err(self.rollback_refusal(message));
            }
        };
        Ok(Rollback {
            request: request.clone(),
            target: self.with_current_serve(target),
            provenance: Provenance {
                commit: target.commit.clone(),
                cause: ReleaseCause::Rollback,
                reason: None,
            },
            abandoned: abandoned.clone(),
        })
    }

    /// Returns the latest usable release of the engine whose id starts with `prefix`. It prefers one that is not
    /// blocked.
    fn find_release_by_prefix(&self, prefix: &str) -> Result<&EarlierRelease> {
        let name = &self.job.name;
        let mut matching: Vec<&EarlierRelease> = self.past_releases.iter().collect();
        matching.retain(|earlier| earlier.engine().starts_with(prefix));
        let mut usable = matching.clone();
        usable.retain(|earlier| earlier.is_usable());
        if usable.iter().any(|earlier| earlier.engine() == prefix) {
            usable.retain(|earlier| earlier.engine() == prefix);
        }
        let Some(latest) = usable.first() else {
            let message = match matching.iter().find_map(|earlier| earlier.release.refutation.as_ref()) {
                Some(refusal) => format!("the engine `{prefix}` is a wrong model, as {refusal}"),
                None => {
                    format!("`{name}` has released no engine `{prefix}`, or it is damaged or no longer kept")
                }
            };
            return Err(self.rollback_refusal(message));
        };
        if usable.iter().any(|earlier| earlier.engine() != latest.engine()) {
            return Err(self.rollback_refusal(format!("several engines of `{name}` start with `{prefix}`")));
        }
        Ok(usable.iter().find(|earlier| !self.job.blocks(&earlier.release)).unwrap_or(latest))
    }

    fn rollback_refusal(&self, message: String) -> Error {
        Error::stall(message, format!("`enginery history {}` lists the engines that are kept", self.job.name))
    }

    /// If the current release stands in for a damaged or wrong one, returns that one.
    fn release_abandoned_by_fallback(&self) -> Option<&Release> {
        // Only such a fallback records a reason.
        self.provenance.as_ref()?.reason.as_ref()?;
        // The list is newest first, so the second entry is the release before the current one.
        Some(&self.past_releases.get(1)?.release)
    }

    /// Returns an earlier release as it would be served now. It keeps its own `serve.defaults`, and takes the rest
    /// of `serve`, such as the aliases, from the present.
    fn with_current_serve(&self, earlier: &EarlierRelease) -> Release {
        let mut release = earlier.release.clone();
        let defaults = release.serve.take().unwrap_or_default().defaults;
        if release.report.can_be_served() {
            let current_serve = match self.recorded_release() {
                Some(current) if current.report.can_be_served() => current.serve.clone(),
                _ => self.job.serve.clone(),
            };
            release.serve = current_serve.map(|serve| Serve { defaults, ..serve });
        }
        release
    }

    /// Returns the fallback that the job needs, if it has a release to fall back to.
    pub(super) fn plan_fallback(&self) -> Option<Fallback> {
        if self.job.is_suspended() {
            return None;
        }
        match &self.unusable {
            Some(unusable) => self.fallback_from_unusable(unusable),
            None => self.fallback_from_crashes(),
        }
    }

    fn fallback_from_unusable(&self, unusable: &UnusableRelease) -> Option<Fallback> {
        let is_beyond_repair =
            unusable.is_wrong_model() || (self.serving.is_none() && self.has_failed_to_restore(unusable));
        if !is_beyond_repair {
            return None;
        }
        let target = self.fallback_targets().next()?;
        let explanation = unusable.to_string();
        let reason = Some(explanation.clone());
        Some(Fallback {
            target: self.with_current_serve(target),
            provenance: Provenance { commit: target.commit.clone(), cause: ReleaseCause::Fallback, reason },
            blocker: None,
            explanation,
        })
    }

    fn fallback_from_crashes(&self) -> Option<Fallback> {
        let ReplicaFailure { launch, error, .. } = self.crash_loop()?;
        // The target may have the same engine, which may well run under its earlier settings.
        let target = self
            .fallback_targets()
            .find(|earlier| self.with_current_serve(earlier).launch().as_ref() != Some(launch))?;
        Some(Fallback {
            target: self.with_current_serve(target),
            provenance: Provenance {
                commit: target.commit.clone(),
                cause: ReleaseCause::Fallback,
                reason: None,
            },
            blocker: Some(Blocker::Crash { launch: launch.clone().into(), error: error.to_string() }),
            explanation: format!("the engine {} kept failing", launch.engine),
        })
    }

    /// Returns the releases that are usable and not blocked, newest first.
    fn fallback_targets(&self) -> impl Iterator<Item = &EarlierRelease> {
        self.past_releases.iter().filter(|earlier| earlier.is_usable() && !self.job.blocks(&earlier.release))
    }

    /// Returns the failure of a release that crashes so often that the job should fall back. A release that is a
    /// fallback itself is exempt: the fault is then the host's, and no older release would do better.
    fn crash_loop(&self) -> Option<&ReplicaFailure> {
        if self.is_unloaded() || self.provenance.as_ref()?.cause == ReleaseCause::Fallback {
            return None;
        }
        let failure = self.replica_failure(self.release.as_ref()?)?;
        let is_loop = failure.count >= CRASHES_BEFORE_FALLBACK && !failure.error.class.is_transient();
        is_loop.then_some(failure)
    }

    /// Whether the spec asks for this very release, so that the job's ordinary build restores its files.
    pub(super) fn is_rebuilt_by_spec(&self, unusable: &UnusableRelease) -> bool {
        self.active_goal() == Some(unusable.release.goal.as_str())
    }

    /// Whether an attempt to restore the release's files has failed. One failure is enough to fall back, because no
    /// request is answered meanwhile.
    fn has_failed_to_restore(&self, unusable: &UnusableRelease) -> bool {
        if !self.is_rebuilt_by_spec(unusable) {
            return self.current_repair().is_some_and(|repair| repair.failures > 0);
        }
        let Some(build) = self.current_build() else { return false };
        match build.state {
            BuildState::Failed | BuildState::Cancelled => true,
            BuildState::Passed => self.releasable_candidate().is_none(),
            BuildState::Running | BuildState::Interrupted | BuildState::Outdated => build.attempt > 1,
        }
    }
}
