//! Picks a job's next step.
//!
//! Throughout this file, `running_build` is the id of the build that this process is working on for the job.

use super::observed::{Observed, Residency};
use super::retry::next_attempt_at;
use super::step::JobStep;
use crate::store::{BuildState, Release};

/// A step, with the time from which it may be taken. A time of 0 means at once.
struct ScheduledStep {
    due_at: i64,
    step: JobStep,
}

/// The work that an executor must keep for a job. It may stop all the job's other builds and replicas.
#[derive(Default)]
pub struct NeededWork<'a> {
    /// The goal whose build is to go on, also between its attempts.
    pub build_goal: Option<&'a str>,
    /// The releases whose replicas are to go on.
    pub releases: Vec<Release>,
}

pub fn next_step(observed: &Observed, running_build: Option<i64>) -> JobStep {
    if let Some(step) = urgent_step(observed, running_build) {
        return step;
    }
    let schedule = scheduled_steps(observed, running_build);
    let soonest = schedule.iter().map(|scheduled| scheduled.due_at).min();
    match schedule.into_iter().find(|scheduled| observed.is_due(scheduled.due_at)) {
        Some(scheduled) => scheduled.step,
        None => JobStep::Wait(soonest),
    }
}

/// Whether a `step` that is waiting for replicas should be abandoned. It was picked from the observation `before`.
pub fn is_superseded(
    step: &JobStep,
    before: &Observed,
    latest: &Observed,
    running_build: Option<i64>,
) -> bool {
    if latest.job.name != before.job.name {
        return true;
    }
    if matches!(step, JobStep::Release(_) | JobStep::RollBack(_)) {
        return next_step(latest, running_build) != *step;
    }
    // The other steps do not yield to a step that merely became due. If they did, a build that is retried again and
    // again would keep them from ever finishing.
    let is_edited = latest.goal != before.goal || latest.job.serve != before.job.serve;
    let is_still_wanted = match step {
        // The request that caused the start may have left, but the next one would need the replica too.
        JobStep::Serve(_) => true,
        _ => scheduled_steps(latest, running_build).iter().any(|scheduled| scheduled.step == *step),
    };
    is_edited || !is_still_wanted || urgent_step(latest, running_build).is_some()
}

pub fn needed_work(observed: &Observed) -> NeededWork<'_> {
    let mut needed = NeededWork::default();
    if observed.job.removed_at.is_some() {
        return needed;
    }
    let build_goes_on = observed.current_build().is_some_and(|build| {
        matches!(build.state, BuildState::Running | BuildState::Interrupted) || build.retry_at.is_some()
    });
    if build_goes_on && !observed.job.is_suspended() {
        needed.build_goal = observed.goal.as_deref();
    }
    if observed.residency != Residency::Unloaded {
        needed.releases.extend(observed.release.clone());
    }
    if let Some(candidate) = observed.releasable_candidate()
        && candidate.launch() != observed.release.as_ref().and_then(Release::launch)
    {
        needed.releases.push(candidate);
    }
    if let Some(fallback) = observed.plan_fallback() {
        needed.releases.push(fallback.target);
    }
    if let Some(JobStep::RollBack(rollback)) = observed.rollback_step() {
        needed.releases.push(rollback.target);
    }
    needed
}

/// Returns a step that comes before all scheduled ones, and has no backoff.
fn urgent_step(observed: &Observed, running_build: Option<i64>) -> Option<JobStep> {
    let is_removed = observed.job.removed_at.is_some();
    if !is_removed {
        if observed.has_wrong_model() && (observed.serving.is_some() || observed.is_unloaded()) {
            return Some(JobStep::Withdraw);
        }
        if let Some(step) = observed.rollback_step() {
            return Some(step);
        }
    }
    if let Some(step) = end_build_step(observed, running_build) {
        return Some(step);
    }
    if is_removed {
        return Some(JobStep::Retire);
    }
    if observed.job.leaving && observed.handovers.is_empty() {
        return Some(JobStep::Remove);
    }
    // A repair or a regate is pointless once the job has another release.
    let is_repairing = observed.repair.as_ref().is_some_and(|repair| repair.is_running);
    if is_repairing && observed.current_repair().is_none() {
        return Some(JobStep::EndRepair);
    }
    let is_regating = observed.regate.as_ref().is_some_and(|regate| regate.is_running);
    if is_regating && observed.current_regate().is_none() {
        return Some(JobStep::EndRegate);
    }
    if has_dead_route(observed) {
        return Some(JobStep::Unroute);
    }
    None
}

/// Ends a build that is no longer wanted, or on which the database and this process disagree.
fn end_build_step(observed: &Observed, running_build: Option<i64>) -> Option<JobStep> {
    let recorded_as_running = observed.build.as_ref().filter(|build| build.state == BuildState::Running);
    let is_unwanted = observed.job.removed_at.is_some()
        || observed.job.is_suspended()
        || observed.current_build().is_none();
    match (recorded_as_running, running_build) {
        (Some(build), None) => Some(JobStep::EndBuild(build.id, BuildState::Interrupted)),
        (Some(build), Some(_)) if is_unwanted => Some(JobStep::EndBuild(build.id, BuildState::Outdated)),
        // `enginery cancel` only marks the build's row, so the task must be stopped here.
        (None, Some(id)) => Some(JobStep::EndBuild(id, BuildState::Cancelled)),
        _ => None,
    }
}

/// Whether the job has a route, but no release to answer it and no fallback that could start now.
fn has_dead_route(observed: &Observed) -> bool {
    let is_down = observed.release.is_none() && (observed.serving.is_none() || observed.job.serve.is_none());
    if !observed.has_route || !is_down {
        return false;
    }
    match observed.plan_fallback() {
        Some(fallback) => !observed.is_due(observed.earliest_start(&fallback.target)),
        None => true,
    }
}

/// Returns the steps that the job needs, by priority. The first one that is due is taken next.
fn scheduled_steps(observed: &Observed, running_build: Option<i64>) -> Vec<ScheduledStep> {
    let mut steps = Vec::new();
    // Routing to replicas that are ready takes no time, while a candidate's start may take long.
    if observed.has_ready_replicas {
        steps.extend(serve_step(observed));
    }
    steps.extend(release_step(observed));
    if running_build.is_none() {
        steps.extend(build_step(observed));
    }
    steps.extend(repair_step(observed));
    steps.extend(fallback_step(observed));
    steps.extend(serve_step(observed));
    if observed.release.is_some()
        && let Some(due_at) = observed.replace_at
    {
        steps.push(ScheduledStep { due_at, step: JobStep::ReplaceReplicas });
    }
    // A regate comes last and waits for the spec's own build, because that build usually replaces the release and makes
    // the regate needless.
    if running_build.is_none() {
        steps.extend(regate_step(observed));
    }
    steps
}

fn serve_step(observed: &Observed) -> Option<ScheduledStep> {
    let release = observed.release_without_replicas()?;
    Some(ScheduledStep { due_at: observed.earliest_start(release), step: JobStep::Serve(release.clone()) })
}

fn release_step(observed: &Observed) -> Option<ScheduledStep> {
    let next = observed.releasable_candidate().or_else(|| observed.release_with_immediate_edits())?;
    if observed.release.as_ref() == Some(&next) {
        return None;
    }
    Some(ScheduledStep { due_at: observed.earliest_start(&next), step: JobStep::Release(next) })
}

fn build_step(observed: &Observed) -> Option<ScheduledStep> {
    let goal = observed.active_goal()?;
    if observed.candidate().is_some() {
        return None;
    }
    let build_at =
        |due_at, attempt| ScheduledStep { due_at, step: JobStep::Build { goal: goal.into(), attempt } };
    let Some(build) = observed.current_build() else { return Some(build_at(0, 1)) };
    match build.state {
        BuildState::Interrupted => Some(build_at(0, build.attempt)),
        // A passed build that yields no candidate needs a new gate.
        BuildState::Outdated | BuildState::Passed => Some(build_at(0, 1)),
        BuildState::Failed => Some(build_at(build.retry_at?, build.attempt + 1)),
        BuildState::Running | BuildState::Cancelled => None,
    }
}

fn repair_step(observed: &Observed) -> Option<ScheduledStep> {
    let unusable = observed.unusable.as_ref()?;
    if unusable.is_wrong_model() || observed.is_rebuilt_by_spec(unusable) {
        return None;
    }
    let due_at = next_attempt_at(observed.current_repair())?;
    Some(ScheduledStep { due_at, step: JobStep::Repair(unusable.release.clone()) })
}

fn fallback_step(observed: &Observed) -> Option<ScheduledStep> {
    let fallback = observed.plan_fallback()?;
    let due_at = observed.earliest_start(&fallback.target);
    Some(ScheduledStep { due_at, step: JobStep::FallBack(fallback.into()) })
}

fn regate_step(observed: &Observed) -> Option<ScheduledStep> {
    if !observed.needs_regate {
        return None;
    }
    let due_at = next_attempt_at(observed.current_regate())?;
    Some(ScheduledStep { due_at, step: JobStep::Regate(observed.release.clone()?) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::BuildRecord;

    /// Returns a job at the time 1000 whose build 7 is the second attempt at the goal `a`.
    fn job_with_build(state: BuildState, retry_at: Option<i64>) -> Observed {
        let build = BuildRecord {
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

    fn build(goal: &str, attempt: u32) -> JobStep {
        JobStep::Build { goal: goal.into(), attempt }
    }

    #[test]
    fn a_failure_is_tried_again_only_when_due() {
        let after_failure = |retry_at| next_step(&job_with_build(BuildState::Failed, retry_at), None);
        assert_eq!(after_failure(None), JobStep::Wait(None));
        assert_eq!(after_failure(Some(3000)), JobStep::Wait(Some(3000)));
        assert_eq!(after_failure(Some(1000)), build("a", 3));
        // The clock was set back.
        assert_eq!(after_failure(Some(9_000_000)), build("a", 3));
    }

    #[test]
    fn a_new_goal_ends_the_old_build_and_starts_afresh() {
        let edited = |state| Observed { goal: Some("b".into()), ..job_with_build(state, None) };
        assert_eq!(
            next_step(&edited(BuildState::Running), Some(7)),
            JobStep::EndBuild(7, BuildState::Outdated)
        );
        assert_eq!(next_step(&edited(BuildState::Cancelled), None), build("b", 1));
    }

    #[test]
    fn a_build_without_its_process_is_redone() {
        let orphaned = job_with_build(BuildState::Running, None);
        assert_eq!(next_step(&orphaned, None), JobStep::EndBuild(7, BuildState::Interrupted));
        assert_eq!(next_step(&job_with_build(BuildState::Interrupted, None), None), build("a", 2));
    }

    #[test]
    fn a_removed_job_ends_its_build_before_it_retires() {
        let mut observed = job_with_build(BuildState::Running, None);
        observed.job.removed_at = Some(1);
        assert_eq!(next_step(&observed, Some(7)), JobStep::EndBuild(7, BuildState::Outdated));
        assert_eq!(needed_work(&observed).build_goal, None);
        observed.build = None;
        assert_eq!(next_step(&observed, None), JobStep::Retire);
    }
}
