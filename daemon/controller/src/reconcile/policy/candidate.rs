//! Works out which release a job's spec asks for, and whether it may be released.

use enginery_spec::Serve;

use super::observed::Observed;
use super::retry::MAX_ATTEMPTS;
use crate::store::{Blocker, BuildRecord, BuildState, Release};

impl Observed {
    /// Returns the release that the spec asks for, if its engine has passed a gate that still counts. It may be the
    /// current release, and it may be blocked.
    pub fn candidate(&self) -> Option<Release> {
        let mut candidate = self.passed_for_goal()?;
        if candidate.report.can_be_served() {
            candidate.serve.clone_from(&self.job.serve);
        }
        self.keep_moving_aliases(&mut candidate);

        let is_outdated = self.outdated_builds.contains(&candidate.build);
        let needs_new_gate = match self.blocker_for(&candidate) {
            Some(Blocker::Rollback(_)) => false,
            // An engine that crashed may well run on another pod image, so it gets a new gate if the image has changed.
            Some(Blocker::Crash { .. }) => is_outdated,
            None => is_outdated || self.has_stale_baseline(&candidate),
        };
        if needs_new_gate { None } else { Some(candidate) }
    }

    /// Returns the candidate, if it may be released now.
    pub(super) fn releasable_candidate(&self) -> Option<Release> {
        self.active_goal()?;
        let candidate = self.candidate()?;
        if self.blocker_for(&candidate).is_some() || self.has_given_up_on(&candidate) {
            return None;
        }
        Some(candidate)
    }

    /// Returns what keeps a candidate from being released.
    pub fn blocker_for(&self, candidate: &Release) -> Option<&Blocker> {
        let released = self.recorded_release().map(|release| &*release.content);
        self.job.blockers().iter().find(|blocker| match blocker {
            Blocker::Rollback(hold) => {
                let blocks_update = |settings| hold.blocks_update(&candidate.content, settings, released);
                hold.blocks(&candidate.content) || self.job.settings.as_ref().is_some_and(blocks_update)
            }
            Blocker::Crash { launch, .. } => candidate.launch().as_ref() == Some(&**launch),
        })
    }

    /// Returns the current release with those edits to `serve` that apply at once, since the spec's build may never
    /// pass. New aliases and defaults do wait for the build, because they may be meant for the new model.
    pub(super) fn release_with_immediate_edits(&self) -> Option<Release> {
        self.active_goal()?;
        let mut release = self.release.clone()?;
        release.serve = match (release.serve.take(), &self.job.serve) {
            (Some(Serve { mut aliases, defaults, .. }), Some(in_spec)) => {
                aliases.retain(|alias| in_spec.aliases.contains(alias));
                Some(Serve { aliases, defaults, ..in_spec.clone() })
            }
            _ => None,
        };
        self.keep_moving_aliases(&mut release);
        Some(release)
    }

    /// Returns the engine that has passed the gate for the current goal, as a release without serving settings. It
    /// is that of the latest build, or else that of the current release.
    fn passed_for_goal(&self) -> Option<Release> {
        let goal = self.goal.clone()?;
        if let Some(BuildRecord {
            id,
            state: BuildState::Passed,
            report: Some(report),
            content: Some(content),
            ..
        }) = self.current_build()
        {
            return Some(Release {
                build: *id,
                goal,
                report: report.clone(),
                content: content.clone().into(),
                refutation: None,
                serve: None,
            });
        }
        let release = self.release.as_ref().filter(|release| release.goal == goal)?;
        Some(Release { refutation: None, serve: None, ..release.clone() })
    }

    /// Gives `next` the aliases that are moving to other jobs. Whatever the spec says, this job must answer to them
    /// until those jobs do.
    fn keep_moving_aliases(&self, next: &mut Release) {
        let Some(current) = self.release.as_ref().and_then(|release| release.serve.as_ref()) else { return };
        let mut moving = current.aliases.clone();
        moving.retain(|alias| self.handovers.iter().any(|claim| claim.name == *alias));
        if !moving.is_empty() && next.report.can_be_served() {
            let serve = next.serve.get_or_insert_with(|| Serve { aliases: Vec::new(), ..current.clone() });
            serve.aliases.extend(moving);
        }
    }

    /// Whether `validate.eval` compared the candidate with a release that is no longer the current one.
    fn has_stale_baseline(&self, candidate: &Release) -> bool {
        let Some(eval) = &candidate.report.verdict.eval else { return false };
        let Some(release) = &self.release else { return false };
        if !release.report.can_be_baseline() {
            return false;
        }
        let current_engine = &release.report.engine;
        *current_engine != candidate.report.engine && eval.baseline.as_ref() != Some(current_engine)
    }

    /// Whether the candidate's replicas have failed too often. Each start may unload the current release, so a
    /// candidate gets no more attempts than a build does.
    fn has_given_up_on(&self, candidate: &Release) -> bool {
        let needs_other_replicas =
            self.release.as_ref().is_some_and(|release| release.launch() != candidate.launch());
        if !needs_other_replicas {
            return false;
        }
        let Some(failure) = self.replica_failure(candidate) else { return false };
        failure.count > MAX_ATTEMPTS && !failure.error.class.is_transient()
    }
}
