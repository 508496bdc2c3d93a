//! The next step for a job, from what was observed. No I/O and no clock.

use enginery_artifact::Launch;
use enginery_base::error::{Class, Error};
use enginery_spec::Serve;

use super::recovery::{Attempts, Fallback, Rollback, RollbackRequest, Unusable};
use crate::store::{Bar, Build, BuildState, EarlierRelease, NameClaim, Provenance, Record, Release};

/// After this many, a job shows as failed.
pub const ATTEMPTS: u32 = 5;
/// After this many in a row, the job falls back to the release before.
pub const CRASHES: u32 = 3;
const MAX_BACKOFF_MILLISECONDS: i64 = 60_000;

#[derive(Debug, Default)]
pub struct Observed {
    pub job: Record,
    /// Of the last valid spec.
    pub goal: Option<String>,
    /// The latest.
    pub build: Option<Build>,
    /// The current release, if it can be served. If not, it is `unusable`.
    pub release: Option<Release>,
    pub provenance: Option<Provenance>,
    pub unusable: Option<Unusable>,
    /// The job's releases, the newest first. It is empty unless [`Observed::needs_past`].
    pub past: Vec<EarlierRelease>,
    /// The one that a user waits for.
    pub rollback: Option<RollbackRequest>,
    pub repair: Option<Attempts>,
    /// The release has passed only an earlier version's gate.
    pub is_unproven: bool,
    pub regate: Option<Attempts>,
    /// The release's names that have moved to the specs of jobs which do not answer to them yet.
    pub handovers: Vec<NameClaim>,
    /// The release that the gateway sends requests to, if its replica lives or it rests.
    pub serving: Option<Release>,
    pub rests: bool,
    /// It rests, and a request is waiting or it is pinned.
    pub is_wanted_back: bool,
    pub has_route: bool,
    /// The route has yet to follow a rename.
    pub has_misnamed_route: bool,
    /// From when the replicas that have died while others serve may be replaced.
    pub replace_at: Option<i64>,
    /// The release has replicas that need no start, as pods after a restart of the daemon.
    pub has_ready_replicas: bool,
    pub troubles: Vec<Trouble>,
    /// The builds whose engines would not run as they did in their gate.
    pub outdated: Vec<i64>,
    pub now: i64,
}

/// A replica that did not start, or did not last.
#[derive(Debug, Clone)]
pub struct Trouble {
    pub launch: Launch,
    pub error: Error,
    pub count: u32,
    pub at: i64,
    pub retry_at: i64,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Stops the running build, and records why unless that is done.
    EndBuild(i64, BuildState),
    /// Removes a job whose spec is gone, now that other jobs have taken over its names.
    Remove,
    Retire,
    /// Takes a wrong model's replicas off the route. Requests wait for what comes next.
    Withdraw,
    /// Removes the route of a release that cannot be served.
    Unroute,
    /// Starts the current release's replica.
    Serve(Release),
    Release(Release),
    RollBack(Box<Rollback>),
    RefuseRollback(RollbackRequest, Error),
    FallBack(Box<Fallback>),
    /// Starts replicas in place of those that have died while others serve.
    ReplaceReplicas,
    Repair(Release),
    EndRepair,
    /// Gates the current release again, while it serves.
    Regate(Release),
    EndRegate,
    Build {
        goal: String,
        attempt: u32,
    },
    /// Until something happens, or until this time.
    Rest(Option<i64>),
}

impl Release {
    pub fn launch(&self) -> Option<Launch> {
        let serve = self.serve.as_ref()?;
        Some(Launch::new(&self.report, serve.defaults.clone(), serve.tokenization()))
    }

    /// Without the names that the spec has given up: that does not wait for a build that may never
    /// pass. New names and defaults do, as they may be meant for the new model.
    fn within(self, spec: Option<&Serve>) -> Self {
        let serve = self.serve.zip(spec).map(|(mut serve, spec)| {
            serve.aliases.retain(|alias| spec.aliases.contains(alias));
            Serve { aliases: serve.aliases, defaults: serve.defaults, ..spec.clone() }
        });
        Self { serve, ..self }
    }
}

impl Observed {
    /// A name that moves to another job stays until that job answers to it, whatever else the spec says.
    fn with_handovers(&self, mut wanted: Release) -> Release {
        let Some(current) = self.release.as_ref().and_then(|release| release.serve.as_ref()) else {
            return wanted;
        };
        let is_moving = |alias: &&String| self.handovers.iter().any(|claim| claim.name == **alias);
        let moving: Vec<String> = current.aliases.iter().filter(is_moving).cloned().collect();
        if !moving.is_empty() && wanted.report.can_be_served() {
            let serve = wanted.serve.get_or_insert_with(|| Serve { aliases: Vec::new(), ..current.clone() });
            serve.aliases.extend(moving);
        }
        wanted
    }

    /// The latest build, if it is of the current spec.
    pub fn current_build(&self) -> Option<&Build> {
        self.build.as_ref().filter(|build| Some(&build.goal) == self.goal.as_ref())
    }

    /// The release that the spec asks for, if its engine has passed the gate.
    pub fn candidate(&self) -> Option<Release> {
        let (goal, serve) = (self.goal.clone()?, self.job.serve.clone());
        let passed = self.current_build().filter(|build| build.state == BuildState::Passed);
        let built =
            passed.and_then(|build| Some((build.id, build.report.clone()?, build.content.clone()?.into())));
        let released = self.release.clone().filter(|release| release.goal == goal);
        let (build, report, content) =
            built.or(released.map(|release| (release.build, release.report, release.content)))?;
        let serve = serve.filter(|_| report.can_be_served());
        let found = self.with_handovers(Release { build, goal, report, content, refutation: None, serve });
        Some(found).filter(|found| match self.bar(found) {
            Some(Bar::Rollback(_)) => true,
            // It may well run on another image.
            Some(Bar::Crash { .. }) => !self.outdated.contains(&found.build),
            None => !self.outdated.contains(&found.build) && !self.is_stale(found),
        })
    }

    /// The candidate, if it may be released.
    pub(super) fn allowed(&self) -> Option<Release> {
        let is_allowed = |candidate: &Release| self.bar(candidate).is_none() && !self.has_given_up(candidate);
        self.candidate().filter(|candidate| self.valid_goal().is_some() && is_allowed(candidate))
    }

    pub(super) fn valid_goal(&self) -> Option<String> {
        self.goal.clone().filter(|_| self.job.problems.is_none() && !self.job.is_suspended())
    }

    /// The goal whose build is to go on, between attempts too, and the replicas that are to.
    pub fn needs(&self) -> (Option<&str>, Vec<Release>) {
        if self.job.removed_at.is_some() {
            return (None, Vec::new());
        }
        let goes_on = self.current_build().is_some_and(|build| {
            matches!(build.state, BuildState::Running | BuildState::Interrupted) || build.retry_at.is_some()
        });
        let mut releases = Vec::new();
        if !self.rests || self.is_wanted_back {
            releases.extend(self.release.clone());
        }
        let current = self.release.as_ref().and_then(Release::launch);
        releases.extend(self.allowed().filter(|next| next.launch() != current));
        releases.extend(self.fallback().map(|fallback| fallback.target));
        if let Some(Step::RollBack(rollback)) = self.rollback_step() {
            releases.push(rollback.target);
        }
        (self.goal.as_deref().filter(|_| goes_on && !self.job.is_suspended()), releases)
    }

    /// `validate.eval` compared it with a release that has been left since.
    fn is_stale(&self, candidate: &Release) -> bool {
        let Some((eval, release)) = candidate.report.verdict.eval.as_ref().zip(self.release.as_ref()) else {
            return false;
        };
        let current = &release.report.engine;
        // An export is no baseline.
        release.report.export.is_none()
            && *current != candidate.report.engine
            && eval.baseline.as_ref() != Some(current)
    }

    /// Each start of a candidate may unload the release, so it gets no more tries than a build does.
    fn has_given_up(&self, candidate: &Release) -> bool {
        let is_other = self.release.as_ref().is_some_and(|release| release.launch() != candidate.launch());
        is_other
            && self
                .trouble(candidate)
                .is_some_and(|trouble| trouble.count > ATTEMPTS && !trouble.error.class.passes())
    }

    /// Why a candidate is not to be released.
    pub fn bar(&self, candidate: &Release) -> Option<&Bar> {
        let released = self.recorded_release().map(|release| &*release.content);
        self.job.bars.iter().flatten().find(|bar| match (bar, &self.job.settings) {
            (Bar::Rollback(hold), Some(settings)) => {
                hold.blocks(&candidate.content) || hold.blocks_update(&candidate.content, settings, released)
            }
            (Bar::Rollback(hold), None) => hold.blocks(&candidate.content),
            (Bar::Crash { launch, .. }, _) => candidate.launch().as_ref() == Some(&**launch),
        })
    }

    /// The release, if it lacks a replica, and from when one may be started.
    pub fn unserved(&self) -> Option<(i64, Release)> {
        let release =
            self.release.clone().filter(|release| !self.is_served(release) || self.is_wanted_back)?;
        Some((self.held_until(&release), release))
    }

    fn held_until(&self, release: &Release) -> i64 {
        let launch = release.launch();
        let trouble = self.troubles.iter().find(|trouble| Some(&trouble.launch) == launch.as_ref());
        trouble.map_or(0, |trouble| trouble.retry_at)
    }

    /// A time further off than any backoff means that the clock was set back.
    pub fn is_due(&self, due: i64) -> bool {
        due <= self.now || due > self.now + MAX_BACKOFF_MILLISECONDS
    }

    pub fn trouble(&self, release: &Release) -> Option<&Trouble> {
        let launch = release.launch()?;
        let lives = !self.rests && self.serving.as_ref().and_then(Release::launch).as_ref() == Some(&launch);
        self.troubles.iter().find(|trouble| trouble.launch == launch && !lives)
    }

    pub fn is_served(&self, release: &Release) -> bool {
        release.serve.is_none() || self.serving.as_ref() == Some(release)
    }
}

/// `running` is the build that this process is working on.
pub fn next_step(seen: &Observed, running: Option<i64>) -> Step {
    if let Some(step) = urgent_step(seen, running) {
        return step;
    }
    let steps = scheduled_steps(seen, running);
    let soonest = steps.iter().map(|(due, _)| *due).min();
    steps.into_iter().find(|(due, _)| seen.is_due(*due)).map_or(Step::Rest(soonest), |(_, step)| step)
}

/// Whether a `step` that waits for replicas, and was picked from `before`, should give way by `now`.
pub fn is_superseded(step: &Step, before: &Observed, now: &Observed, running: Option<i64>) -> bool {
    if now.job.name != before.job.name {
        return true;
    }
    if matches!(step, Step::Release(_) | Step::RollBack(_)) {
        return next_step(now, running) != *step;
    }
    // The others give way only to news, or a build that is tried again and again would keep them from ever ending.
    let is_edited = now.goal != before.goal || now.job.serve != before.job.serve;
    let is_wanted = match step {
        // The request that it was for may have left, but the next would need the replica too.
        Step::Serve(_) => true,
        _ => scheduled_steps(now, running).iter().any(|(_, other)| other == step),
    };
    is_edited || !is_wanted || urgent_step(now, running).is_some()
}

/// A step that waits for no other, and for no time.
fn urgent_step(seen: &Observed, running: Option<i64>) -> Option<Step> {
    let removed = seen.job.removed_at.is_some();
    if !removed {
        if seen.unusable.as_ref().is_some_and(Unusable::is_wrong) && (seen.serving.is_some() || seen.rests) {
            return Some(Step::Withdraw);
        }
        if let Some(step) = seen.rollback_step() {
            return Some(step);
        }
    }
    match (seen.build.as_ref().filter(|build| build.state == BuildState::Running), running) {
        (Some(build), None) => return Some(Step::EndBuild(build.id, BuildState::Interrupted)),
        (Some(build), _) if removed || seen.job.is_suspended() || seen.current_build().is_none() => {
            return Some(Step::EndBuild(build.id, BuildState::Outdated));
        }
        (None, Some(build)) => return Some(Step::EndBuild(build, BuildState::Cancelled)),
        _ => {}
    }
    if removed {
        return Some(Step::Retire);
    }
    if seen.job.leaving && seen.handovers.is_empty() {
        return Some(Step::Remove);
    }
    if seen.has_needless_repair() {
        return Some(Step::EndRepair);
    }
    if seen.has_needless_regate() {
        return Some(Step::EndRegate);
    }
    let is_down = seen.release.is_none() && (seen.serving.is_none() || seen.job.serve.is_none());
    let falls_back_now =
        || seen.fallback().is_some_and(|fallback| seen.is_due(seen.held_until(&fallback.target)));
    if seen.has_route && is_down && !falls_back_now() {
        return Some(Step::Unroute);
    }
    None
}

/// Each with the time from which it may be taken. The first that is due is next.
fn scheduled_steps(seen: &Observed, running: Option<i64>) -> Vec<(i64, Step)> {
    let mut steps = Vec::new();
    // It takes no time, and a candidate's start may take long.
    steps.extend(
        seen.unserved().filter(|_| seen.has_ready_replicas).map(|(due, release)| (due, Step::Serve(release))),
    );
    let valid = seen.valid_goal();
    let candidate = seen.candidate().filter(|_| valid.is_some());
    let narrowed = seen.release.clone().filter(|_| valid.is_some());
    let wanted = seen
        .allowed()
        .or(narrowed.map(|release| seen.with_handovers(release.within(seen.job.serve.as_ref()))));
    if let Some(wanted) = wanted.filter(|wanted| seen.release.as_ref() != Some(wanted)) {
        steps.push((seen.held_until(&wanted), Step::Release(wanted)));
    }
    if let (Some(goal), None, None) = (valid, candidate, running) {
        let next = match seen.current_build() {
            None => Some((0, 1)),
            Some(build) => match build.state {
                BuildState::Interrupted => Some((0, build.attempt)),
                // One that has passed is no candidate only if it is stale.
                BuildState::Outdated | BuildState::Passed => Some((0, 1)),
                BuildState::Failed => build.retry_at.map(|due| (due, build.attempt + 1)),
                BuildState::Running | BuildState::Cancelled => None,
            },
        };
        steps.extend(next.map(|(due, attempt)| (due, Step::Build { goal, attempt })));
    }
    steps.extend(seen.due_repair());
    if let Some(fallback) = seen.fallback() {
        steps.push((seen.held_until(&fallback.target), Step::FallBack(fallback.into())));
    }
    steps.extend(seen.unserved().map(|(due, release)| (due, Step::Serve(release))));
    if seen.release.is_some() {
        steps.extend(seen.replace_at.map(|due| (due, Step::ReplaceReplicas)));
    }
    // This comes last, and waits for the spec's own build, which most often replaces the release.
    if running.is_none() {
        steps.extend(seen.due_regate());
    }
    steps
}

/// 1 s after the first failure, and twice as long after each further one.
pub fn backoff(failures: u32) -> i64 {
    (500 << failures.min(10)).min(MAX_BACKOFF_MILLISECONDS)
}

/// How long after a failed attempt the next one starts, if there is one.
pub fn retry_delay(class: Class, attempt: u32) -> Option<i64> {
    match class {
        Class::Stall | Class::Denied | Class::Usage => None,
        Class::Retry if attempt >= ATTEMPTS => None,
        Class::Retry | Class::Wait | Class::Unreachable => Some(backoff(attempt)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seen(state: BuildState, retry_at: Option<i64>) -> Observed {
        let build = Build {
            id: 7,
            goal: "a".into(),
            attempt: 2,
            state,
            error: None,
            report: None,
            content: None,
            refutation: None,
            commit: None,
            step: None,
            started_at: 0,
            retry_at,
        };
        Observed { goal: Some("a".into()), build: Some(build), now: 1000, ..Observed::default() }
    }

    fn build(goal: &str, attempt: u32) -> Step {
        Step::Build { goal: goal.into(), attempt }
    }

    #[test]
    fn a_failure_is_tried_again_only_when_due() {
        assert_eq!(next_step(&seen(BuildState::Failed, None), None), Step::Rest(None));
        assert_eq!(next_step(&seen(BuildState::Failed, Some(3000)), None), Step::Rest(Some(3000)));
        assert_eq!(next_step(&seen(BuildState::Failed, Some(1000)), None), build("a", 3));
        assert_eq!(next_step(&seen(BuildState::Failed, Some(9_000_000)), None), build("a", 3));
    }

    #[test]
    fn a_new_goal_ends_the_old_build_and_starts_afresh() {
        let edited = |state| Observed { goal: Some("b".into()), ..seen(state, None) };
        assert_eq!(next_step(&edited(BuildState::Running), Some(7)), Step::EndBuild(7, BuildState::Outdated));
        assert_eq!(next_step(&edited(BuildState::Cancelled), None), build("b", 1));
    }

    #[test]
    fn a_build_without_its_process_is_redone() {
        assert_eq!(
            next_step(&seen(BuildState::Running, None), None),
            Step::EndBuild(7, BuildState::Interrupted)
        );
        assert_eq!(next_step(&seen(BuildState::Interrupted, None), None), build("a", 2));
    }

    #[test]
    fn only_passing_faults_are_retried() {
        let delays = |class| {
            (1..=8).map(|attempt| retry_delay(class, attempt).unwrap_or(0) / 1000).collect::<Vec<_>>()
        };
        assert_eq!(delays(Class::Stall), [0; 8]);
        assert_eq!(delays(Class::Retry), [1, 2, 4, 8, 0, 0, 0, 0]);
        assert_eq!(delays(Class::Unreachable), [1, 2, 4, 8, 16, 32, 60, 60]);
    }
}
