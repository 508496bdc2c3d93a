//! The next step for a job, from what was observed. No I/O and no clock.

use crate::error::{Class, Error};
use crate::spec::Serve;
use crate::store::{Bar, Build, BuildState, Cause, Provenance, Record, Release};
use crate::supervisor::Launch;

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
    pub release: Option<Release>,
    pub provenance: Option<Provenance>,
    /// The release that the gateway sends requests to, if its replica lives or it rests.
    pub serving: Option<Release>,
    pub rests: bool,
    /// It rests, and a request is waiting or it is pinned.
    pub is_wanted_back: bool,
    pub has_route: bool,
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
    Retire,
    /// Removes the route of a release whose engine has been deleted.
    Unroute,
    /// Starts the current release's replica.
    Serve(Release),
    Release(Release),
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
    /// The latest build, if it is of the current spec.
    pub fn current_build(&self) -> Option<&Build> {
        self.build.as_ref().filter(|build| Some(&build.goal) == self.goal.as_ref())
    }

    /// The release that the spec asks for, if its engine has passed the gate.
    pub fn candidate(&self) -> Option<Release> {
        let (goal, serve) = (self.goal.clone()?, self.job.serve.clone());
        let passed = self.current_build().filter(|build| build.state == BuildState::Passed);
        let built = passed.and_then(|build| Some((build.id, build.report.clone()?)));
        let released = self.release.clone().filter(|release| release.goal == goal);
        let (build, report) = built.or(released.map(|release| (release.build, release.report)))?;
        let serve = serve.filter(|_| report.can_be_served());
        Some(Release { build, goal, report, serve }).filter(|found| match self.bar(found) {
            Some(Bar::Rollback { .. }) => true,
            // It may well run on another image.
            Some(Bar::Crash { .. }) => !self.outdated.contains(&found.build),
            None => !self.outdated.contains(&found.build) && !self.is_stale(found),
        })
    }

    /// The candidate, if it may be released.
    fn allowed(&self) -> Option<Release> {
        let is_allowed = |candidate: &Release| self.bar(candidate).is_none() && !self.has_given_up(candidate);
        self.candidate().filter(|candidate| self.valid_goal().is_some() && is_allowed(candidate))
    }

    fn valid_goal(&self) -> Option<String> {
        self.goal.clone().filter(|_| self.job.problems.is_none() && !self.job.is_suspended())
    }

    /// The goal whose build is to go on, between attempts too, and the replicas that are to.
    pub fn needs(&self) -> (Option<&str>, Vec<Launch>) {
        if self.job.removed_at.is_some() {
            return (None, Vec::new());
        }
        let goes_on = self.current_build().is_some_and(|build| {
            matches!(build.state, BuildState::Running | BuildState::Interrupted) || build.retry_at.is_some()
        });
        let current = self.release.as_ref().and_then(Release::launch);
        let next =
            self.allowed().and_then(|next| next.launch()).filter(|next| Some(next) != current.as_ref());
        let current = current.filter(|_| !self.rests || self.is_wanted_back);
        (
            self.goal.as_deref().filter(|_| goes_on && !self.job.is_suspended()),
            current.into_iter().chain(next).collect(),
        )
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
        let is_released =
            self.release.as_ref().is_some_and(|release| release.report.engine == candidate.report.engine);
        let current = self.job.settings.as_ref().map(|settings| &settings.shape);
        self.job.bars.iter().flatten().find(|bar| match bar {
            Bar::Rollback { engine, shape } => {
                *engine == candidate.report.engine
                    || (shape.is_some() && shape.as_ref() == current && !is_released)
            }
            Bar::Crash { launch, .. } => candidate.launch().as_ref() == Some(&**launch),
        })
    }

    /// The trouble of a release that should make way for the one before it. One that is a fallback
    /// itself does not: the fault is then the host's, and no older release would fare better.
    pub fn keeps_crashing(&self) -> Option<&Trouble> {
        let may = !self.rests
            && !self.job.is_suspended()
            && self.job.removed_at.is_none()
            && self.provenance.as_ref()?.cause != Cause::Fallback;
        let trouble = self.trouble(self.release.as_ref()?)?;
        (may && trouble.count >= CRASHES && !trouble.error.class.passes()).then_some(trouble)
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
    let removed = seen.job.removed_at.is_some();
    match (seen.build.as_ref().filter(|build| build.state == BuildState::Running), running) {
        (Some(build), None) => return Step::EndBuild(build.id, BuildState::Interrupted),
        (Some(build), _) if removed || seen.job.is_suspended() || seen.current_build().is_none() => {
            return Step::EndBuild(build.id, BuildState::Outdated);
        }
        (None, Some(build)) => return Step::EndBuild(build, BuildState::Cancelled),
        _ => {}
    }
    if removed {
        return Step::Retire;
    }
    if seen.has_route && seen.release.is_none() && (seen.serving.is_none() || seen.job.serve.is_none()) {
        return Step::Unroute;
    }

    // Each with the time from which it may be taken; the first that is due is next.
    let mut steps = Vec::new();
    // It takes no time, and a candidate's start may take long.
    steps.extend(
        seen.unserved().filter(|_| seen.has_ready_replicas).map(|(due, release)| (due, Step::Serve(release))),
    );
    let valid = seen.valid_goal();
    let candidate = seen.candidate().filter(|_| valid.is_some());
    let narrowed = seen.release.clone().filter(|_| valid.is_some());
    let wanted = seen.allowed().or(narrowed.map(|release| release.within(seen.job.serve.as_ref())));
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
    steps.extend(seen.unserved().map(|(due, release)| (due, Step::Serve(release))));

    let soonest = steps.iter().map(|(due, _)| *due).min();
    steps.into_iter().find(|(due, _)| seen.is_due(*due)).map_or(Step::Rest(soonest), |(_, step)| step)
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
