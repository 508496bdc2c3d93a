//! A job's status follows from what is observed, so it cannot go stale.

use std::sync::Arc;

use enginery_base::clock::rfc3339;
use enginery_base::error::Error;
use enginery_executor::supervisor::Replica;
use enginery_spec::Labels;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::decide::{ATTEMPTS, Observed};
use super::recovery::Fault;
use crate::store::{Bar, BuildState, Release};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Pending,
    Fetching,
    Compiling,
    Validating,
    Ready,
    Built,
    /// For another runtime, whose tool is not here: see `left`.
    Exported,
    Failed,
    /// By `suspend`, because a rollback holds against what the spec asks for, or while a job without a spec keeps a
    /// name for another.
    Suspended,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobStatus {
    pub name: String,
    /// Of the spec as it is now.
    pub phase: Phase,
    /// The released engine's id. A failed job may still have one.
    pub release: Option<String>,
    /// The scripts that are left to run for an exported release, in order.
    #[serde(default)]
    pub left: Vec<String>,
    /// One line for each problem. A pending job shows that of its last attempt.
    pub error: Option<String>,
    pub hint: Option<String>,
    /// Whether requests for this job are being answered.
    pub serving: bool,
    /// The release's, or without one the spec's.
    pub model: Option<String>,
    /// The spec's model, where that is another than the release's.
    #[serde(default)]
    pub spec_model: Option<String>,
    /// The released model's commit on the Hub.
    pub revision: Option<String>,
    /// The commit on the Hub that builds use now.
    pub upstream: Option<String>,
    /// The git commit that the release's spec is from.
    pub commit: Option<String>,
    /// Why a suspended job is.
    pub hold: Option<String>,
    /// Why this version's gate has not passed the release, which is from before an upgrade.
    #[serde(default)]
    pub unproven: Option<String>,
    /// The ids of the engines and adapters that are not released until `resume`.
    #[serde(default)]
    pub barred: Vec<String>,
    /// With `fresh`: the spec could not be read to its end yet, so ask again.
    #[serde(default)]
    pub unsettled: bool,
    #[serde(default)]
    pub labels: Labels,
    pub aliases: Vec<String>,
    /// Where the spec is, within the watched folder.
    pub file: String,
    pub line: i64,
    /// The first of `replicas`; null while the job is unloaded, and in Kubernetes.
    pub replica: Option<u32>,
    /// The process ids of the replicas that run.
    #[serde(default)]
    pub replicas: Vec<u32>,
    /// In Kubernetes, the names of the pods that take requests.
    #[serde(default)]
    pub pods: Vec<String>,
    /// The latest.
    pub build: Option<BuildStatus>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BuildStatus {
    pub id: i64,
    pub state: BuildState,
    pub attempt: u32,
    /// The git commit that its spec is from.
    pub commit: Option<String>,
    /// The step that began last.
    pub step: Option<String>,
    /// How far that step is, from 0 to 1.
    pub progress: Option<f64>,
    /// For that step, at its pace so far.
    #[serde(default)]
    pub seconds_left: Option<u64>,
    pub started_at: String,
    pub retry_at: Option<String>,
}

impl JobStatus {
    pub(super) fn new(
        seen: &Observed,
        progress: Option<enginery_artifact::Progress>,
        living: &[Arc<Replica>],
    ) -> Self {
        let replicas: Vec<u32> = living.iter().filter_map(|replica| replica.process).collect();
        let (phase, error) = phase(seen);
        let release = seen.release.as_ref();
        let model = release.map(|release| release.report.model.clone()).or(seen.job.model.clone());
        let is_running = seen.build.as_ref().is_some_and(|build| build.state == BuildState::Running);
        let progress = progress.filter(|progress| is_running && progress.total > 0);
        Self {
            name: seen.job.name.clone(),
            phase,
            release: release.map(|release| release.report.engine.clone()),
            left: Vec::new(),
            hint: error.as_ref().map(Error::hint),
            hold: error.as_ref().filter(|_| phase == Phase::Suspended).map(Error::to_string),
            error: error.filter(|_| phase != Phase::Suspended).map(|error| error.to_string()),
            unproven: seen.is_unproven.then(|| why_unproven(seen)),
            barred: seen.job.blocked_ids(),
            unsettled: false,
            labels: seen.job.settings.as_ref().map(|settings| settings.labels.clone()).unwrap_or_default(),
            upstream: seen.job.upstream.clone(),
            commit: seen.provenance.as_ref().and_then(|provenance| provenance.commit.clone()),
            serving: seen.serving.is_some(),
            spec_model: seen.job.model.clone().filter(|of_spec| Some(of_spec) != model.as_ref()),
            model,
            revision: release.and_then(|release| release.report.commit.clone()),
            aliases: release.and_then(|release| release.serve.clone()).unwrap_or_default().aliases,
            file: seen.job.file.clone(),
            line: seen.job.line,
            replica: replicas.first().copied(),
            replicas,
            pods: living.iter().filter_map(|replica| replica.pod.clone()).collect(),
            build: seen.build.as_ref().map(|build| BuildStatus {
                id: build.id,
                state: build.state,
                attempt: build.attempt,
                commit: build.commit.clone(),
                step: build.step.clone(),
                progress: progress.map(|now| (1000.0 * now.done as f64 / now.total as f64).floor() / 1000.0),
                seconds_left: progress.and_then(|now| now.seconds_left),
                started_at: rfc3339(build.started_at),
                retry_at: build.retry_at.map(rfc3339),
            }),
        }
    }
}

fn why_unproven(seen: &Observed) -> String {
    match seen.current_regate().and_then(|regate| regate.error.as_ref()) {
        Some(error) => {
            format!("the release is from before an upgrade, and could not be proven again: {error}")
        }
        None => "the release is from before an upgrade, and is being gated again".into(),
    }
}

fn phase(seen: &Observed) -> (Phase, Option<Error>) {
    // Whoever sees a final phase must find the requests routed accordingly.
    let is_withdrawing = seen.has_route && seen.unusable.as_ref().is_some_and(|unusable| unusable.is_wrong());
    if seen.has_misnamed_route || is_withdrawing {
        return (Phase::Pending, None);
    }
    let (phase, error) = phase_of_spec(seen);
    let Some(mut loss) = loss_of_release(seen) else { return (phase, error) };
    match phase {
        Phase::Ready | Phase::Built | Phase::Exported => (phase, error),
        // The hint for a hold would release what the user has rolled back from.
        Phase::Suspended => (Phase::Failed, Some(loss)),
        Phase::Failed => {
            let told = loss.to_string();
            let problems = error.into_iter().flat_map(|error| error.problems);
            loss.problems.extend(problems.filter(|problem| !told.contains(&problem.message)));
            (phase, Some(loss))
        }
        _ if seen.unusable.is_some() => (phase, error.or(Some(loss))),
        _ => (phase, error),
    }
}

/// Why the job does not serve the release that it should, whatever its spec asks for.
fn loss_of_release(seen: &Observed) -> Option<Error> {
    let name = &seen.job.name;
    let Some(unusable) = &seen.unusable else {
        let reason = seen.provenance.as_ref()?.reason.as_ref()?;
        let engine = &seen.release.as_ref()?.report.engine;
        let hint = format!(
            "release another engine with the spec, or keep this one with `enginery rollback {name} {engine}`"
        );
        return Some(Error::stall(format!("the job fell back to {engine}: {reason}"), hint));
    };
    if let Fault::Wrong(refusal) = &unusable.fault {
        return Some(Error::stall(unusable.to_string(), refusal.hint()));
    }
    let rollback = format!("`enginery rollback {name}` goes to an earlier release, if one is kept");
    Some(match seen.current_repair().and_then(|repair| repair.error.as_ref()) {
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

fn held_phase(seen: &Observed, candidate: &Release) -> (Phase, Option<Error>) {
    // The hold must not hide that the release which it holds is down.
    if let Some(release) = seen.release.as_ref().filter(|release| !seen.is_served(release)) {
        return match seen.trouble(release) {
            Some(trouble) if trouble.count > 1 => (Phase::Failed, Some(trouble.error.clone())),
            _ => (Phase::Pending, None),
        };
    }
    let engine = &candidate.report.engine;
    let message = match &seen.release {
        // The job has inherited the hold, and served these bytes before.
        Some(release) if release.content.is_same(&candidate.content) => {
            format!(
                "a rollback holds against the spec's engine {engine}, so the job takes no new name or setting"
            )
        }
        Some(release) if release.report.engine == *engine => {
            format!("a rollback to the earlier adapters of the engine {engine} holds against the spec's")
        }
        Some(release) => {
            format!(
                "a rollback holds against the spec's engine {engine}; the release stays {}",
                release.report.engine
            )
        }
        None => format!("a rollback holds against the spec's engine {engine}"),
    };
    let hint = format!("give the spec other weights, or run `enginery resume {}`", seen.job.name);
    (Phase::Suspended, Some(Error::stall(message, hint)))
}

fn leaving_phase(seen: &Observed) -> (Phase, Option<Error>) {
    let Some(claim) = seen.handovers.first() else { return (Phase::Pending, None) };
    let message = format!(
        "its spec is gone, but it answers to `{}` until the job `{}` does",
        claim.name, claim.job_name
    );
    (Phase::Suspended, Some(Error::stall(message, format!("see `enginery status {}`", claim.job_name))))
}

fn phase_of_spec(seen: &Observed) -> (Phase, Option<Error>) {
    if seen.job.leaving {
        return leaving_phase(seen);
    }
    if let Some(problems) = &seen.job.problems {
        return (Phase::Failed, Some(problems.clone().into()));
    }
    // A job whose spec has come back is not settled before requests can reach its release.
    let lacks_route =
        |release: &Release| release.serve.is_some() && !seen.has_route && seen.trouble(release).is_none();
    let is_held = seen.job.is_suspended() || seen.job.bars.iter().flatten().next().is_some();
    if is_held && seen.job.removed_at.is_none() && seen.release.as_ref().is_some_and(lacks_route) {
        return (Phase::Pending, None);
    }
    let name = &seen.job.name;
    if seen.job.is_suspended() {
        let why = match seen.job.settings.as_ref().is_some_and(|settings| settings.suspend) {
            true => Error::stall("the spec has `suspend: true`", "remove the key"),
            false => Error::stall(
                "`enginery suspend` has stopped its builds and releases",
                format!("run `enginery resume {name}`"),
            ),
        };
        return (Phase::Suspended, Some(why));
    }
    if let Some(candidate) = seen.candidate() {
        if let Some(key) = idle_key(seen, &candidate) {
            let embeds = candidate.report.limits.min_cosine.is_some();
            let kind = if embeds { "an embedding model" } else { "a model that generates text" };
            let message = format!("`{key}` has no effect on {kind}");
            return (Phase::Failed, Some(Error::stall(message, "remove it")));
        }
        let (engine, released) = (
            &candidate.report.engine,
            seen.release.as_ref().map_or("none", |release| &release.report.engine),
        );
        match seen.bar(&candidate) {
            Some(Bar::Rollback(_)) => return held_phase(seen, &candidate),
            Some(Bar::Crash { error, .. }) => {
                let message = format!(
                    "the replicas of the engine {engine} kept crashing, so the job fell back to {released}: {error}"
                );
                return (
                    Phase::Failed,
                    Some(Error::stall(
                        message,
                        format!(
                            "correct the spec; `enginery resume {name}` or `enginery rebuild {name}` tries it again"
                        ),
                    )),
                );
            }
            None => {}
        }
        if seen.release.as_ref() == Some(&candidate) && seen.is_served(&candidate) {
            let unserved = if candidate.report.left().is_empty() { Phase::Built } else { Phase::Exported };
            return (if candidate.serve.is_some() { Phase::Ready } else { unserved }, None);
        }
        let trouble = seen.trouble(&candidate);
        let is_new = seen.release.as_ref().is_none_or(|release| release.build != candidate.build);
        let phase = match trouble {
            Some(trouble) if trouble.count > 1 => Phase::Failed,
            // Its replica is checking the files.
            None if is_new => Phase::Validating,
            _ => Phase::Pending,
        };
        return (phase, trouble.map(|trouble| trouble.error.clone()));
    }
    let Some(build) = seen.current_build() else { return (Phase::Pending, None) };
    match build.state {
        BuildState::Running => match build.step.as_deref() {
            None | Some("plan" | "queue") => (Phase::Pending, None),
            Some("fetch") => (Phase::Fetching, None),
            Some("survey" | "calibrate" | "compile" | "tool") => (Phase::Compiling, None),
            Some(_) => (Phase::Validating, None),
        },
        BuildState::Failed if build.retry_at.is_some() && build.attempt < ATTEMPTS => {
            (Phase::Pending, build.error.clone())
        }
        BuildState::Failed => (Phase::Failed, build.error.clone()),
        BuildState::Cancelled => (
            Phase::Failed,
            Some(Error::stall("the build was cancelled", "edit the spec, or run `enginery rebuild`")),
        ),
        BuildState::Passed | BuildState::Outdated | BuildState::Interrupted => (Phase::Pending, None),
    }
}

/// The plan refuses these, but an edit that adds one needs no build, and so gets no plan.
fn idle_key(seen: &Observed, candidate: &Release) -> Option<&'static str> {
    let serve = seen.job.serve.clone().unwrap_or_default();
    if candidate.report.limits.min_cosine.is_none() {
        return serve.token_ids.map(|_| "serve.token_ids");
    }
    if serve.special_tokens.is_some() {
        return Some("serve.special_tokens");
    }
    let follows = seen.job.settings.as_ref().is_some_and(|settings| settings.follow.is_some());
    let has_defaults = serve.defaults != Default::default();
    follows.then_some("model.follow").or(has_defaults.then_some("serve.defaults"))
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

    /// Nothing more happens unless somebody acts.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Ready | Self::Built | Self::Exported | Self::Failed | Self::Suspended)
    }
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
