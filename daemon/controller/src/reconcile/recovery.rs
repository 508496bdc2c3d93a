//! The steps that take a job off its release or restore it: a rollback, a fallback, the repair of a damaged engine, and
//! the second gate of a release from before an upgrade.
//! They are part of [`super::decide::next_step`], so they have no I/O and no clock.

use std::fmt;
use std::sync::Arc;

use enginery_base::error::Error;
use enginery_spec::Serve;

use super::decide::{CRASHES, Observed, Step, Trouble, retry_delay};
use crate::store::{Bar, BuildState, Cause, Content, EarlierRelease, Provenance, Release};

/// A job's current release, where that cannot be served.
#[derive(Debug, Clone)]
pub struct Unusable {
    pub release: Release,
    pub fault: Fault,
}

#[derive(Debug, Clone)]
pub enum Fault {
    /// This and the next have the id of the engine, the adapter or the draft.
    Damaged(String),
    Missing(String),
    /// A later gate has refused it.
    Wrong(Error),
}

#[derive(Debug, Clone, PartialEq)]
pub struct RollbackRequest {
    /// What was released when the user asked.
    pub from: Option<Arc<Content>>,
    /// The start of an engine's id.
    pub to: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Rollback {
    pub request: RollbackRequest,
    pub target: Release,
    pub provenance: Provenance,
    /// The release whose bytes are to be blocked.
    pub left: Release,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Fallback {
    pub target: Release,
    pub provenance: Provenance,
    /// Keeps a release that crashes from coming back.
    pub bar: Option<Bar>,
    /// For the log.
    pub why: String,
}

/// The attempts to repair a release or to gate it again, from the spec that it came from.
#[derive(Debug, Clone)]
pub struct Attempts {
    pub build: i64,
    /// The job's when they began. `rebuild` changes it, and so starts them afresh.
    pub goal: Option<String>,
    pub is_running: bool,
    pub failures: u32,
    pub error: Option<Error>,
    pub retry_at: Option<i64>,
}

impl Attempts {
    /// With one more that is running.
    pub fn begin(release: &Release, seen: &Observed, earlier: Option<&Self>) -> Self {
        Self {
            build: release.build,
            goal: seen.goal.clone(),
            is_running: true,
            failures: earlier.map_or(0, |earlier| earlier.failures),
            error: earlier.and_then(|earlier| earlier.error.clone()),
            retry_at: None,
        }
    }

    pub fn fail(&mut self, error: Error, now: i64) {
        self.is_running = false;
        self.failures += 1;
        self.retry_at = retry_delay(error.class, self.failures).map(|delay| now + delay);
        self.error = Some(error);
    }

    fn are_for(&self, release: &Release, goal: &Option<String>) -> bool {
        self.build == release.build && (self.is_running || self.goal == *goal)
    }
}

/// From when an attempt may start after these, if one is to.
fn next_attempt_at(attempts: Option<&Attempts>) -> Option<i64> {
    match attempts {
        None => Some(0),
        Some(attempts) if attempts.is_running => None,
        Some(attempts) => attempts.retry_at,
    }
}

impl Unusable {
    pub fn is_wrong(&self) -> bool {
        matches!(self.fault, Fault::Wrong(_))
    }
}

impl fmt::Display for Unusable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let engine = &self.release.report.engine;
        let (id, state) = match &self.fault {
            Fault::Damaged(id) => (id, "damaged"),
            Fault::Missing(id) => (id, "missing from the state folder"),
            Fault::Wrong(refusal) => return write!(f, "the release {engine} is a wrong model, as {refusal}"),
        };
        if id == engine {
            write!(f, "the release {engine} is {state}")
        } else {
            write!(f, "the adapter or draft {id} of the release {engine} is {state}")
        }
    }
}

impl Observed {
    /// The job's current release, whether or not it can be served.
    pub fn recorded_release(&self) -> Option<&Release> {
        self.release.as_ref().or(self.unusable.as_ref().map(|unusable| &unusable.release))
    }

    /// Whether the next step can depend on [`Observed::past`], which is too dear to read each time.
    pub fn needs_past(&self) -> bool {
        self.rollback.is_some() || self.unusable.is_some() || self.keeps_crashing().is_some()
    }

    /// The step that answers the rollback which a user waits for.
    pub(super) fn rollback_step(&self) -> Option<Step> {
        let request = self.rollback.clone()?;
        Some(match self.plan_rollback(&request) {
            Ok(rollback) => Step::RollBack(rollback.into()),
            Err(error) => Step::RefuseRollback(request, error),
        })
    }

    fn plan_rollback(&self, request: &RollbackRequest) -> Result<Rollback, Error> {
        let name = &self.job.name;
        let Some(current) = self.recorded_release() else {
            return Err(self.refusal(format!("`{name}` has no release")));
        };
        let engine = &current.report.engine;
        // "The previous release" would now be the very one that the user wants to leave.
        let has_changed = !request.from.as_ref().is_some_and(|from| from.is_same(&current.content));
        if request.to.is_none() && has_changed {
            let hint = format!("see `enginery history {name}`, and name the engine to go back to");
            return Err(Error::stall(format!("the engine {engine} has just been released"), hint));
        }
        let target = match &request.to {
            Some(start) => Some(self.named_release(start)?),
            None => self.job.rollback_target(current, &self.past),
        };
        let is_current = |target: &EarlierRelease| {
            let is_same_engine = request.to.is_some() && target.release.report.engine == *engine;
            self.release.is_some() && (is_same_engine || target.release.content.is_same(&current.content))
        };
        let (target, left) = match (target, self.left_by_fallback()) {
            (Some(target), _) if !is_current(target) => (target, current),
            // The job has gone back by itself before the user could ask. The rollback makes that hold.
            (_, Some(left)) => (&self.past[0], left),
            (Some(_), None) => {
                return Err(self.refusal(format!("the engine {engine} is the release already")));
            }
            (None, None) => {
                let message =
                    format!("`{name}` has no earlier engine to go back to that is kept and not barred");
                return Err(self.refusal(message));
            }
        };
        Ok(Rollback {
            request: request.clone(),
            target: self.under_current_names(target),
            provenance: Provenance { commit: target.commit.clone(), cause: Cause::Rollback, reason: None },
            left: left.clone(),
        })
    }

    /// The latest release of the engine whose id starts so, and if possible one that is not blocked.
    fn named_release(&self, start: &str) -> Result<&EarlierRelease, Error> {
        let name = &self.job.name;
        let named = || self.past.iter().filter(|earlier| earlier.release.report.engine.starts_with(start));
        let mut usable: Vec<&EarlierRelease> = named().filter(|earlier| earlier.is_usable()).collect();
        let is_exact = |earlier: &&EarlierRelease| earlier.release.report.engine == start;
        if usable.iter().any(is_exact) {
            usable.retain(is_exact);
        }
        let Some(latest) = usable.first() else {
            return Err(self.refusal(
                match named().find_map(|earlier| earlier.release.refutation.as_ref()) {
                    Some(refusal) => format!("the engine `{start}` is a wrong model, as {refusal}"),
                    None => format!(
                        "`{name}` has released no engine `{start}`, or it is damaged or no longer kept"
                    ),
                },
            ));
        };
        if usable.iter().any(|other| other.release.report.engine != latest.release.report.engine) {
            return Err(self.refusal(format!("several engines of `{name}` start with `{start}`")));
        }
        Ok(usable.iter().find(|earlier| !self.job.blocks(&earlier.release)).unwrap_or(latest))
    }

    fn refusal(&self, message: String) -> Error {
        Error::stall(message, format!("`enginery history {}` lists the engines that are kept", self.job.name))
    }

    /// The damaged or wrong release that the current one stands in for.
    fn left_by_fallback(&self) -> Option<&Release> {
        self.provenance.as_ref()?.reason.as_ref()?;
        Some(&self.past.get(1)?.release)
    }

    /// An earlier release keeps its own defaults, and gets all else of `serve` as it is today.
    fn under_current_names(&self, earlier: &EarlierRelease) -> Release {
        let mut release = earlier.release.clone();
        let defaults = release.serve.take().unwrap_or_default().defaults;
        if release.report.can_be_served() {
            let today = match self.recorded_release() {
                Some(current) if current.report.can_be_served() => current.serve.clone(),
                _ => self.job.serve.clone(),
            };
            release.serve = today.map(|today| Serve { defaults, ..today });
        }
        release
    }

    /// The fallback that the job needs, if there is a release to fall back to.
    pub(super) fn fallback(&self) -> Option<Fallback> {
        if self.job.is_suspended() {
            return None;
        }
        let mut sound =
            self.past.iter().filter(|earlier| earlier.is_usable() && !self.job.blocks(&earlier.release));
        if let Some(unusable) = &self.unusable {
            let is_lost =
                unusable.is_wrong() || (self.serving.is_none() && self.has_failed_to_mend(unusable));
            if !is_lost {
                return None;
            }
            let why = unusable.to_string();
            return Some(self.fallback_to(sound.next()?, Some(why.clone()), None, why));
        }
        let Trouble { launch, error, .. } = self.keeps_crashing()?;
        // The same engine under its earlier settings may well run.
        let target =
            sound.find(|earlier| self.under_current_names(earlier).launch().as_ref() != Some(launch))?;
        let bar = Bar::Crash { launch: launch.clone().into(), error: error.to_string() };
        Some(self.fallback_to(target, None, Some(bar), format!("the engine {} kept failing", launch.engine)))
    }

    fn fallback_to(
        &self,
        target: &EarlierRelease,
        reason: Option<String>,
        bar: Option<Bar>,
        why: String,
    ) -> Fallback {
        let provenance = Provenance { commit: target.commit.clone(), cause: Cause::Fallback, reason };
        Fallback { target: self.under_current_names(target), provenance, bar, why }
    }

    /// The trouble of a release that should make way for the one before it. One that is a fallback
    /// itself does not: the fault is then the host's, and no older release would fare better.
    fn keeps_crashing(&self) -> Option<&Trouble> {
        if self.rests || self.provenance.as_ref()?.cause == Cause::Fallback {
            return None;
        }
        let trouble = self.trouble(self.release.as_ref()?)?;
        (trouble.count >= CRASHES && !trouble.error.class.passes()).then_some(trouble)
    }

    /// Whether the spec asks for this very release, so that the job's ordinary build makes its files again.
    pub fn is_built_by_spec(&self, unusable: &Unusable) -> bool {
        self.valid_goal().as_ref() == Some(&unusable.release.goal)
    }

    /// One failure is enough, as no request is answered meanwhile.
    fn has_failed_to_mend(&self, unusable: &Unusable) -> bool {
        if !self.is_built_by_spec(unusable) {
            return self.current_repair().is_some_and(|repair| repair.failures > 0);
        }
        self.current_build().is_some_and(|build| match build.state {
            BuildState::Failed | BuildState::Cancelled => true,
            BuildState::Passed => self.allowed().is_none(),
            BuildState::Running | BuildState::Interrupted | BuildState::Outdated => build.attempt > 1,
        })
    }

    pub fn current_repair(&self) -> Option<&Attempts> {
        let (repair, release) = (self.repair.as_ref()?, self.recorded_release()?);
        repair.are_for(release, &self.goal).then_some(repair)
    }

    pub(super) fn has_needless_repair(&self) -> bool {
        self.repair.as_ref().is_some_and(|repair| repair.is_running) && self.current_repair().is_none()
    }

    /// The repair that the release needs, and from when it may start.
    pub(super) fn due_repair(&self) -> Option<(i64, Step)> {
        let unusable = self.unusable.as_ref()?;
        if unusable.is_wrong() || self.is_built_by_spec(unusable) {
            return None;
        }
        Some((next_attempt_at(self.current_repair())?, Step::Repair(unusable.release.clone())))
    }

    pub fn current_regate(&self) -> Option<&Attempts> {
        let (regate, release) = (self.regate.as_ref()?, self.release.as_ref()?);
        regate.are_for(release, &self.goal).then_some(regate)
    }

    pub(super) fn has_needless_regate(&self) -> bool {
        self.regate.as_ref().is_some_and(|regate| regate.is_running) && self.current_regate().is_none()
    }

    /// The second gate that the release needs, and from when it may start.
    pub(super) fn due_regate(&self) -> Option<(i64, Step)> {
        if !self.is_unproven {
            return None;
        }
        Some((next_attempt_at(self.current_regate())?, Step::Regate(self.release.clone()?)))
    }
}
