//! Statuses and histories as people read them.

use bytesize::ByteSize;
use enginery_base::terminal::{fields, roughly, table};
use enginery_controller::reconcile::JobStatus;
use enginery_controller::retention::Collected;
use enginery_controller::store::{BuildState, Cause, Past};
use enginery_spec::{EnginePin, excerpt};

use crate::api::Jobs;

pub fn time_left(seconds: Option<u64>) -> String {
    seconds.map_or(String::new(), |seconds| format!("({} left)", roughly(seconds)))
}

/// What a job's build is doing, if anything.
pub fn activity(job: &JobStatus) -> String {
    match &job.build {
        Some(build) if build.state == BuildState::Running => {
            let share = build.progress.map(|share| format!(" {:.0}%", 100.0 * share));
            let text = format!(
                "{}{} {}",
                build.step.as_deref().unwrap_or_default(),
                share.unwrap_or_default(),
                time_left(build.seconds_left)
            );
            text.trim_end().into()
        }
        Some(build) if job.error.is_some() => build
            .retry_at
            .as_ref()
            .map_or(String::new(), |at| format!("attempt {} at {at}", build.attempt + 1)),
        _ => String::new(),
    }
}

pub fn job(job: &JobStatus) -> String {
    let serving = match (job.serving, job.replica.is_some() || !job.pods.is_empty()) {
        (true, true) => "serving",
        (true, false) => "unloaded until a request comes",
        (false, _) => "not serving",
    };
    let details = fields([
        ("spec", format!("{}:{}", job.file, job.line)),
        ("model", job.model.clone().unwrap_or_default()),
        ("spec names", job.spec_model.clone().unwrap_or_default()),
        ("release", job.release.as_ref().map_or("none".into(), |engine| format!("{engine}, {serving}"))),
        ("pods", job.pods.join("\n")),
        ("left to run", job.left.join("\n")),
        ("revision", job.revision.clone().unwrap_or_default()),
        ("commit", job.commit.clone().unwrap_or_default()),
        (
            "labels",
            job.labels.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(", "),
        ),
        ("barred", job.barred.join(", ")),
        ("hold", job.hold.clone().unwrap_or_default()),
        ("unproven", job.unproven.clone().unwrap_or_default()),
        ("aliases", job.aliases.join(", ")),
        ("build", activity(job)),
        ("error:", job.error.clone().unwrap_or_default()),
        ("hint:", job.hint.clone().unwrap_or_default()),
    ]);
    format!("{}: {}\n{details}", job.name, job.phase)
}

pub fn jobs(Jobs { jobs, problems, source, outbox, .. }: &Jobs) -> String {
    let mut rows = vec![["JOB", "PHASE", "RELEASE", "MODEL", "BUILD"].map(String::from)];
    rows.extend(jobs.iter().map(|job| {
        let or_dash = |cell: &Option<String>| cell.clone().unwrap_or_else(|| "-".into());
        [
            job.name.clone(),
            job.phase.to_string(),
            or_dash(&job.release),
            or_dash(&job.model.as_deref().map(short_pin)),
            activity(job),
        ]
    }));
    let mut text = if jobs.is_empty() {
        let matching =
            (!source.select.is_empty()).then(|| format!(" whose labels match {}", source.select.join(",")));
        format!("There are no jobs; add a spec{} to {}.", matching.unwrap_or_default(), source.name)
    } else {
        table(&rows)
    };
    text.extend(source.commit.iter().map(|commit| format!("\nfrom commit {commit:.12} of {}", source.name)));
    for job in jobs {
        for (kind, lines) in [
            ("left to run", &Some(job.left.join("\n"))),
            ("hold", &job.hold),
            ("error", &job.error),
            ("hint", &job.hint),
        ] {
            text.extend(
                lines
                    .iter()
                    .flat_map(|lines| lines.lines())
                    .map(|line| format!("\n{}: {kind}: {line}", job.name)),
            );
        }
    }
    text.extend(problems.iter().map(|problem| format!("\nerror: {problem}\nhint: {}", problem.hint)));
    let stuck = outbox.iter().filter_map(|backlog| Some((backlog, backlog.error.as_ref()?)));
    text.extend(stuck.map(|(backlog, error)| {
        format!("\nwarning: {} has {} undelivered: {error}", backlog.target, backlog.waiting)
    }));
    text
}

/// A pin's digest would push the other columns off the screen.
fn short_pin(model: &str) -> String {
    model.parse::<EnginePin>().map_or(model.into(), |pin| format!("{}@{:.8}…", pin.id, pin.digest))
}

pub fn history(Past { releases, builds }: &Past) -> String {
    let cell = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    let short = |commit: &Option<String>| cell(commit.as_ref().map(|commit| format!("{commit:.12}")));
    let mut released = vec![["RELEASED", "ENGINE", "BUILD", "COMMIT", "REVISION", "NOTE"].map(String::from)];
    released.extend(releases.iter().enumerate().map(|(index, release)| {
        let notes = [
            (index == 0, "current"),
            (release.cause == Cause::Rollback, "rollback"),
            (release.cause == Cause::Fallback, "fallback"),
            (release.barred, "barred"),
            (release.wrong, "wrong model"),
            (!release.kept, "no longer kept"),
        ];
        let mut notes: Vec<String> =
            notes.into_iter().filter_map(|(holds, note)| holds.then_some(note.into())).collect();
        notes.extend(release.adapters.iter().map(|(name, id)| format!("adapter {name} {id}")));
        let (commit, revision) = (short(&release.commit), short(&release.revision));
        [
            release.created_at.clone(),
            release.engine.clone(),
            release.build.to_string(),
            commit,
            revision,
            notes.join(", "),
        ]
    }));
    let mut built = vec![
        ["BUILD", "STARTED", "STATE", "ENGINE", "COMMIT", "SIZE", "KL", "TOP-1", "ERROR"].map(String::from),
    ];
    built.extend(builds.iter().map(|build| {
        [
            build.id.to_string(),
            build.started_at.clone(),
            build.state.to_string(),
            cell(build.engine.clone()),
            short(&build.commit),
            cell(build.bytes.map(|bytes| ByteSize(bytes as u64).to_string())),
            cell(build.kl_mean.map(|kl| format!("{kl:.4}"))),
            cell(build.top1.map(|top1| format!("{top1:.3}"))),
            excerpt(build.error.as_deref().and_then(|error| error.lines().next()).unwrap_or_default()),
        ]
    }));
    let or_none = |rows: usize, table: String, what: &str| {
        if rows > 0 { table } else { format!("There is no {what} yet.") }
    };
    format!(
        "{}\n\n{}",
        or_none(releases.len(), table(&released), "release"),
        or_none(builds.len(), table(&built), "build")
    )
}

pub fn collected(Collected { dry_run, removed, bytes }: &Collected) -> String {
    let rows: Vec<_> = removed
        .iter()
        .map(|item| [item.kind.to_string(), item.name.clone(), ByteSize(item.bytes).to_string()])
        .collect();
    match (removed.is_empty(), dry_run) {
        (true, _) => "There is nothing to remove.".into(),
        (false, true) => {
            format!("{}\nThis would free {}; nothing was removed.", table(&rows), ByteSize(*bytes))
        }
        (false, false) => format!("{}\nFreed {}.", table(&rows), ByteSize(*bytes)),
    }
}
