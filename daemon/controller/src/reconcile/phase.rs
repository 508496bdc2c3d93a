//! Derives a job's phase, and the error that explains it, from what is observed.

use enginery_base::error::Error;
use enginery_model::ModelKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::policy::{Fault, MAX_ATTEMPTS, Observed, ReplicaFailure};
use crate::store::{Blocker, BuildRecord, BuildState, Release};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Pending,
    Fetching,
    Compiling,
    Validating,
    Ready,
    Built,
    /// The engine is for another runtime, whose tool is not installed here. See `left`.
    Exported,
    Failed,
    /// The job is suspended, a rollback blocks what its spec asks for, or its spec is gone and it still answers to a
    /// name until another job does.
    Suspended,
}

impl Phase {
    pub const ALL: [Self; 9] = [
        Self::Pending,
        Self::Fetching,
        Self::Compiling,
        Self::Validating,
        Self::Ready,
        Self::Built,
        Self::Exported,
        Self::Failed,
        Self::Suspended,
    ];

    /// Whether nothing more happens unless somebody acts.
    pub fn is_final(self) -> bool {
        self.is_success() || matches!(self, Self::Failed | Self::Suspended)
    }

    /// Whether the job has released what its spec asks for.
    pub(super) fn is_success(self) -> bool {
        matches!(self, Self::Ready | Self::Built | Self::Exported)
    }
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A phase, with the reason why the job is failed, suspended or still pending.
pub struct Condition {
    pub phase: Phase,
    pub error: Option<Error>,
}

impl Condition {
    fn new(phase: Phase) -> Self {
        Self { phase, error: None }
    }

    fn failed(error: Error) -> Self {
        Self { phase: Phase::Failed, error: Some(error) }
    }

    fn suspended(message: String, hint: String) -> Self {
        Self { phase: Phase::Suspended, error: Some(Error::stall(message, hint)) }
    }
}

/// Combines how far the job's spec has come with the health of its release.
pub fn job_condition(observed: &Observed) -> Condition {
    // The phase stays pending while the route is out of date, so that a client that sees a final phase can rely on the
    // routing.
    let is_withdrawing = observed.has_route && observed.has_wrong_model();
    if observed.has_misnamed_route || is_withdrawing {
        return Condition::new(Phase::Pending);
    }
    let mut condition = spec_condition(observed);
    let Some(mut loss) = lost_release_error(observed) else { return condition };
    match condition.phase {
        Phase::Ready | Phase::Built | Phase::Exported => condition,
        // The suspension's own hint is dropped. It says to resume, which would release what the user has rolled back
        // from.
        Phase::Suspended => Condition::failed(loss),
        Phase::Failed => {
            let loss_text = loss.to_string();
            let problems = condition.error.into_iter().flat_map(|error| error.problems);
            loss.problems.extend(problems.filter(|problem| !loss_text.contains(&problem.message)));
            Condition::failed(loss)
        }
        Phase::Pending | Phase::Fetching | Phase::Compiling | Phase::Validating => {
            if observed.unusable.is_some() && condition.error.is_none() {
                condition.error = Some(loss);
            }
            condition
        }
    }
}

/// Explains why the job does not serve the release that it should, whatever its spec asks for.
fn lost_release_error(observed: &Observed) -> Option<Error> {
    let name = &observed.job.name;
    let Some(unusable) = &observed.unusable else {
        let reason = observed.provenance.as_ref()?.reason.as_ref()?;
        let engine = &observed.release.as_ref()?.report.engine;
        let hint = format!(
            "release another engine with the spec, or keep this one with `enginery rollback {name} {engine}`"
        );
        return Some(Error::stall(format!("the job fell back to {engine}: {reason}"), hint));
    };
    if let Fault::WrongModel(refusal) = &unusable.fault {
        return Some(Error::stall(unusable.to_string(), refusal.hint()));
    }
    let rollback = format!("`enginery rollback {name}` goes to an earlier release, if one is kept");
    Some(match observed.current_repair().and_then(|repair| repair.error.as_ref()) {
        Some(error) => Error::stall(
            format!("{unusable}, and cannot be built again: {error}"),
            format!("{rollback}; `enginery rebuild {name}` tries again"),
        ),
        None => Error::stall(
            format!("{unusable}, and must be built again"),
            format!("check the disk; {rollback}"),
        ),
    })
}

/// Returns how far the job is with what its spec asks for.
fn spec_condition(observed: &Observed) -> Condition {
    let job = &observed.job;
    if job.leaving {
        return leaving_condition(observed);
    }
    if let Some(problems) = &job.problems {
        return Condition::failed(problems.clone().into());
    }
    // A job whose spec has come back has no final phase until requests can reach its release.
    let lacks_route = observed.release.as_ref().is_some_and(|release| {
        release.serve.is_some() && !observed.has_route && observed.replica_failure(release).is_none()
    });
    let is_held = job.is_suspended() || !job.blockers().is_empty();
    if is_held && lacks_route && job.removed_at.is_none() {
        return Condition::new(Phase::Pending);
    }
    if job.is_suspended_by_spec() {
        return Condition::suspended("the spec has `suspend: true`".into(), "remove the key".into());
    }
    if job.is_suspended() {
        let message = "`enginery suspend` has stopped its builds and releases";
        return Condition::suspended(message.into(), format!("run `enginery resume {}`", job.name));
    }
    if let Some(candidate) = observed.candidate() {
        return candidate_condition(observed, &candidate);
    }
    match observed.current_build() {
        Some(build) => build_condition(build),
        None => Condition::new(Phase::Pending),
    }
}

/// Returns the condition of a job whose spec is gone, and which is handing over its names.
fn leaving_condition(observed: &Observed) -> Condition {
    let Some(claim) = observed.handovers.first() else { return Condition::new(Phase::Pending) };
    let message = format!(
        "its spec is gone, but it answers to `{}` until the job `{}` does",
        claim.name, claim.job_name
    );
    Condition::suspended(message, format!("see `enginery status {}`", claim.job_name))
}

/// Returns the condition of a job whose spec has an engine that passed the gate.
fn candidate_condition(observed: &Observed, candidate: &Release) -> Condition {
    if let Some(key) = key_without_effect(observed, candidate) {
        let kind = candidate.model_kind();
        return Condition::failed(Error::stall(format!("`{key}` has no effect on {kind}"), "remove it"));
    }
    match observed.blocker_for(candidate) {
        Some(Blocker::Rollback(_)) => return held_condition(observed, candidate),
        Some(Blocker::Crash { error, .. }) => {
            return Condition::failed(crash_loop_error(observed, candidate, error));
        }
        None => {}
    }
    if observed.release.as_ref() == Some(candidate) && observed.is_served(candidate) {
        return Condition::new(if candidate.serve.is_some() {
            Phase::Ready
        } else if candidate.report.pending_scripts().is_empty() {
            Phase::Built
        } else {
            Phase::Exported
        });
    }
    let is_new_build = observed.release.as_ref().is_none_or(|release| release.build != candidate.build);
    match observed.replica_failure(candidate) {
        Some(failure) if keeps_failing(observed, failure) => Condition::failed(failure.error.clone()),
        Some(failure) => Condition { phase: Phase::Pending, error: Some(failure.error.clone()) },
        // The candidate's first replica is starting, and checks the engine's files as it does.
        None if is_new_build => Condition::new(Phase::Validating),
        None => Condition::new(Phase::Pending),
    }
}

/// While a build runs, it may be repairing the files for which the replicas have failed.
fn keeps_failing(observed: &Observed, failure: &ReplicaFailure) -> bool {
    let is_building = observed.build.as_ref().is_some_and(|build| build.state == BuildState::Running);
    failure.count > 1 && !is_building
}

fn crash_loop_error(observed: &Observed, candidate: &Release, error: &str) -> Error {
    let name = &observed.job.name;
    let engine = &candidate.report.engine;
    let released = observed.release.as_ref().map_or("none", |release| &release.report.engine);
    let message = format!(
        "the replicas of the engine {engine} kept crashing, so the job fell back to {released}: {error}"
    );
    let hint =
        format!("correct the spec; `enginery resume {name}` or `enginery rebuild {name}` tries it again");
    Error::stall(message, hint)
}

/// Returns the condition of a job whose candidate a rollback blocks.
fn held_condition(observed: &Observed, candidate: &Release) -> Condition {
    // The hold must not hide that the release which the job went back to is down.
    if let Some(release) = &observed.release
        && !observed.is_served(release)
    {
        return match observed.replica_failure(release) {
            Some(failure) if keeps_failing(observed, failure) => Condition::failed(failure.error.clone()),
            _ => Condition::new(Phase::Pending),
        };
    }
    let engine = &candidate.report.engine;
    let message = match &observed.release {
        // The job has inherited the hold from another job, while its own release already had the blocked bytes.
        Some(release) if release.content.is_same(&candidate.content) => {
            format!(
                "a rollback holds, and blocks the spec's engine {engine}, so the job takes no new name or setting"
            )
        }
        Some(release) if release.report.engine == *engine => {
            format!("a rollback holds the engine {engine} at its earlier adapters, and blocks the spec's")
        }
        Some(release) => {
            format!(
                "a rollback holds, and blocks the spec's engine {engine}; the release stays {}",
                release.report.engine
            )
        }
        None => format!("a rollback holds, and blocks the spec's engine {engine}"),
    };
    let hint = format!("give the spec other weights, or run `enginery resume {}`", observed.job.name);
    Condition::suspended(message, hint)
}

fn build_condition(build: &BuildRecord) -> Condition {
    match build.state {
        BuildState::Running => Condition::new(match build.step.as_deref() {
            None | Some("plan" | "queue") => Phase::Pending,
            Some("fetch") => Phase::Fetching,
            Some("survey" | "calibrate" | "compile" | "tool") => Phase::Compiling,
            Some(_) => Phase::Validating,
        }),
        BuildState::Failed => {
            let has_attempts_left = build.retry_at.is_some() && build.attempt < MAX_ATTEMPTS;
            let phase = if has_attempts_left { Phase::Pending } else { Phase::Failed };
            Condition { phase, error: build.error.clone() }
        }
        BuildState::Cancelled => Condition::failed(Error::stall(
            "the build was cancelled",
            "edit the spec, or run `enginery rebuild`",
        )),
        BuildState::Passed | BuildState::Outdated | BuildState::Interrupted => Condition::new(Phase::Pending),
    }
}

/// Returns a key of the spec that does not apply to the candidate's kind of model. The planner refuses such keys too,
/// but an edit that only adds one needs no build, and so is never planned.
fn key_without_effect(observed: &Observed, candidate: &Release) -> Option<&'static str> {
    let kind = candidate.model_kind();
    let follows = observed.job.settings.as_ref().is_some_and(|settings| settings.follow.is_some());
    if follows && kind == ModelKind::Embedder {
        return Some("model.follow");
    }
    observed.job.serve.as_ref()?.keys_without_effect(kind).first().copied()
}
