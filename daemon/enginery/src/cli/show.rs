//! Statuses and histories as people read them.

use bytesize::ByteSize;
use enginery_base::terminal::{approximate_duration, field_table, table};
use enginery_controller::reconcile::{JobStatus, SourceStatus};
use enginery_controller::retention::GcReport;
use enginery_controller::store::{BuildState, JobHistory, ReleaseCause};
use enginery_spec::{EnginePin, excerpt};

use crate::api::JobList;

/// A cell without a value shows this.
const NO_VALUE: &str = "-";

pub fn time_left(seconds: Option<u64>) -> String {
    seconds.map_or(String::new(), |seconds| format!("({} left)", approximate_duration(seconds)))
}

/// Says what a job's build is doing, or when it is tried again. It is empty if there is neither.
fn build_activity(job: &JobStatus) -> String {
    let Some(build) = &job.build else {
        return String::new();
    };
    if build.state == BuildState::Running {
        let step = build.step.as_deref().unwrap_or_default();
        let percent = build.progress.map(|share| format!(" {:.0}%", 100.0 * share)).unwrap_or_default();
        return format!("{step}{percent} {}", time_left(build.seconds_left)).trim_end().into();
    }
    match &build.retry_at {
        Some(time) if job.error.is_some() => format!("attempt {} at {time}", build.attempt + 1),
        _ => String::new(),
    }
}

/// Shows one job in detail. Fields that are empty are left out.
pub fn job(job: &JobStatus) -> String {
    let is_loaded = job.replica.is_some() || !job.pods.is_empty();
    let serving = if !job.serving {
        "not serving"
    } else if is_loaded {
        "serving"
    } else {
        "unloaded until a request comes"
    };
    let labels: Vec<_> = job.labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let details = field_table([
        ("spec", format!("{}:{}", job.file, job.line)),
        ("model", job.model.clone().unwrap_or_default()),
        ("spec names", job.spec_model.clone().unwrap_or_default()),
        ("release", job.release.as_ref().map_or("none".into(), |engine| format!("{engine}, {serving}"))),
        ("pods", job.pods.join("\n")),
        ("left to run", job.left.join("\n")),
        ("revision", job.revision.clone().unwrap_or_default()),
        ("commit", job.commit.clone().unwrap_or_default()),
        ("labels", labels.join(", ")),
        ("blocked", job.blocked.join(", ")),
        ("hold", job.hold.clone().unwrap_or_default()),
        ("unproven", job.unproven.clone().unwrap_or_default()),
        ("aliases", job.aliases.join(", ")),
        ("build", build_activity(job)),
        ("error:", job.error.clone().unwrap_or_default()),
        ("hint:", job.hint.clone().unwrap_or_default()),
    ]);
    format!("{}: {}\n{details}", job.name, job.phase)
}

/// Shows a table of all jobs, and below it all that needs a user's attention.
pub fn jobs(list: &JobList) -> String {
    let source = &list.source;
    let mut lines = vec![if list.jobs.is_empty() { no_jobs_message(source) } else { job_table(&list.jobs) }];
    if let Some(commit) = &source.commit {
        lines.push(format!("from commit {commit:.12} of {}", source.name));
    }
    lines.extend(list.jobs.iter().flat_map(job_notices));
    for problem in &list.problems {
        lines.push(format!("error: {problem}\nhint: {}", problem.hint));
    }
    for backlog in &list.outbox {
        if let Some(error) = &backlog.error {
            lines.push(format!("warning: {} has {} undelivered: {error}", backlog.target, backlog.waiting));
        }
    }
    lines.join("\n")
}

fn no_jobs_message(source: &SourceStatus) -> String {
    if source.select.is_empty() {
        format!("There are no jobs; add a spec to {}.", source.name)
    } else {
        format!(
            "There are no jobs; add a spec whose labels match {} to {}.",
            source.select.join(","),
            source.name
        )
    }
}

fn job_table(jobs: &[JobStatus]) -> String {
    let mut rows = vec![["JOB", "PHASE", "RELEASE", "MODEL", "BUILD"].map(String::from)];
    for job in jobs {
        rows.push([
            job.name.clone(),
            job.phase.to_string(),
            cell(job.release.clone()),
            cell(job.model.as_deref().map(shorten_pin)),
            build_activity(job),
        ]);
    }
    table(&rows)
}

/// Lists what does not fit into a job's row. Each line starts with the job's name.
fn job_notices(job: &JobStatus) -> Vec<String> {
    let mut notices = Vec::new();
    let mut add = |label: &str, text: Option<&str>| {
        for line in text.unwrap_or_default().lines() {
            notices.push(format!("{}: {label}: {line}", job.name));
        }
    };
    add("left to run", Some(&job.left.join("\n")));
    add("hold", job.hold.as_deref());
    add("error", job.error.as_deref());
    add("hint", job.hint.as_deref());
    notices
}

/// Shortens the digest of a pinned engine, which in full would push the other columns off the screen.
fn shorten_pin(model: &str) -> String {
    match model.parse::<EnginePin>() {
        Ok(pin) => format!("{}@{:.8}…", pin.id, pin.digest),
        Err(_) => model.into(),
    }
}

fn cell(value: Option<String>) -> String {
    value.unwrap_or_else(|| NO_VALUE.into())
}

fn commit_cell(commit: Option<&String>) -> String {
    cell(commit.map(|commit| format!("{commit:.12}")))
}

pub fn history(history: &JobHistory) -> String {
    format!("{}\n\n{}", release_table(history), build_table(history))
}

fn release_table(history: &JobHistory) -> String {
    if history.releases.is_empty() {
        return "There is no release yet.".into();
    }
    let mut rows = vec![["RELEASED", "ENGINE", "BUILD", "COMMIT", "REVISION", "NOTE"].map(String::from)];
    for (index, release) in history.releases.iter().enumerate() {
        let mut notes: Vec<String> = Vec::new();
        // The newest comes first.
        if index == 0 {
            notes.push("current".into());
        }
        if release.cause == ReleaseCause::Rollback {
            notes.push("rollback".into());
        } else if release.cause == ReleaseCause::Fallback {
            notes.push("fallback".into());
        }
        if release.blocked {
            notes.push("blocked".into());
        }
        if release.wrong {
            notes.push("wrong model".into());
        }
        if !release.kept {
            notes.push("no longer kept".into());
        }
        notes.extend(release.adapters.iter().map(|(name, id)| format!("adapter {name} {id}")));
        rows.push([
            release.created_at.clone(),
            release.engine.clone(),
            release.build.to_string(),
            commit_cell(release.commit.as_ref()),
            commit_cell(release.revision.as_ref()),
            notes.join(", "),
        ]);
    }
    table(&rows)
}

fn build_table(history: &JobHistory) -> String {
    if history.builds.is_empty() {
        return "There is no build yet.".into();
    }
    let mut rows = vec![
        ["BUILD", "STARTED", "STATE", "ENGINE", "COMMIT", "SIZE", "KL", "TOP-1", "ERROR"].map(String::from),
    ];
    for build in &history.builds {
        let first_error_line = build.error.as_deref().and_then(|error| error.lines().next());
        rows.push([
            build.id.to_string(),
            build.started_at.clone(),
            build.state.to_string(),
            cell(build.engine.clone()),
            commit_cell(build.commit.as_ref()),
            cell(build.bytes.map(|bytes| ByteSize(bytes as u64).to_string())),
            cell(build.kl_mean.map(|kl| format!("{kl:.4}"))),
            cell(build.top1.map(|top1| format!("{top1:.3}"))),
            excerpt(first_error_line.unwrap_or_default()),
        ]);
    }
    table(&rows)
}

/// Shows what `gc` has removed, or would remove.
pub fn collected(collected: &GcReport) -> String {
    if collected.removed.is_empty() {
        return "There is nothing to remove.".into();
    }
    let mut rows = Vec::new();
    for item in &collected.removed {
        rows.push([item.kind.to_string(), item.name.clone(), ByteSize(item.bytes).to_string()]);
    }
    let size = ByteSize(collected.bytes);
    if collected.dry_run {
        format!("{}\nThis would free {size}; nothing was removed.", table(&rows))
    } else {
        format!("{}\nFreed {size}.", table(&rows))
    }
}
