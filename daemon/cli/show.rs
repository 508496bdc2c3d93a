//! Plans, reports and statuses as people read them.

use bytesize::ByteSize;

use super::print::table;
use crate::api::Jobs;
use crate::build::{Plan, Report};
use crate::reconcile::JobStatus;
use crate::store::BuildState;

fn fields(rows: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let mut lines = Vec::new();
    for (label, value) in rows {
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        lines.extend(labels.zip(value.lines()).map(|(label, line)| [format!("  {label}"), line.to_owned()]));
    }
    table(&lines)
}

fn at_commit(model: &str, commit: Option<&String>) -> String {
    commit.map_or(model.into(), |commit| format!("{model} at {commit:.12}"))
}

pub fn plan(plan: &Plan) -> String {
    let download = match (plan.download_bytes, plan.missing_bytes) {
        (0, _) => "nothing: the checkpoint is local".into(),
        (all, 0) => format!("{}, all in the cache", ByteSize(all)),
        (all, missing) => format!("{}, of which the cache lacks {}", ByteSize(all), ByteSize(missing)),
    };
    let defaults =
        plan.defaults.iter().map(|(key, value)| format!("{key}: {}", value.to_string().trim_matches('"')));
    fields([
        ("model", at_commit(&plan.model, plan.commit.as_ref())),
        ("architecture", plan.architecture.to_string()),
        ("parameters", format!("{:.1}M", plan.parameters as f64 / 1e6)),
        ("download", download),
        (
            "engine",
            format!(
                "{} in {}, {} bits a weight",
                ByteSize(plan.engine_bytes),
                plan.precision.weights,
                plan.bits_per_weight
            ),
        ),
        ("memory to build", format!("about {}", ByteSize(plan.build_memory_bytes))),
        ("memory to serve", format!("about {}", ByteSize(plan.serve_memory_bytes))),
        ("defaults", defaults.collect::<Vec<_>>().join("\n")),
        ("warnings", plan.warnings.join("\n")),
    ])
}

pub fn report(report: &Report) -> String {
    let checks = report.verdict.checks.iter().map(|check| {
        let result = check.passed.map_or("skipped", |passed| if passed { "passed" } else { "FAILED" });
        [check.name.to_string(), result.into(), check.detail.clone()]
    });
    let steps = report.steps.iter().map(|step| {
        let peak = step.peak_memory_bytes.map(|bytes| ByteSize(bytes).to_string());
        [step.name.clone(), format!("{:6.1} s", step.seconds), peak.unwrap_or_default()]
    });
    let (load, verdict) = (report.load, if report.verdict.passed { "passed" } else { "was REFUSED by" });
    let details = fields([
        ("model", at_commit(&report.model, report.commit.as_ref())),
        (
            "weights",
            format!(
                "{} in {}, {} bits a weight",
                ByteSize(report.bytes),
                report.precision.weights,
                report.bits_per_weight
            ),
        ),
        ("fallbacks", report.fallbacks.iter().map(|fallback| format!("{fallback}\n")).collect()),
        (
            "load",
            format!(
                "{} sequences of {} tokens, {} KV cache",
                load.batch_size, load.sequence_length, load.kv_cache
            ),
        ),
        ("runtime", format!("{}\n{}", report.runtime, report.device)),
        ("compared", format!("{} tokens, {}", report.verdict.figures.tokens, report.created_at)),
        ("checks", table(&checks.collect::<Vec<_>>())),
        ("steps", table(&steps.collect::<Vec<_>>())),
    ]);
    format!("{}: the engine {} {verdict} the gate\n{details}", report.job, report.engine)
}

/// What a job's build is doing, if anything.
pub fn activity(job: &JobStatus) -> String {
    match &job.build {
        Some(build) if build.state == BuildState::Running => {
            let share = build.progress.map(|share| format!(" {:.0}%", 100.0 * share));
            build.step.clone().unwrap_or_default() + &share.unwrap_or_default()
        }
        Some(build) if job.error.is_some() => build
            .retry_at
            .as_ref()
            .map_or(String::new(), |at| format!("attempt {} at {at}", build.attempt + 1)),
        _ => String::new(),
    }
}

pub fn job(job: &JobStatus) -> String {
    let serving = if job.serving { "serving" } else { "not serving" };
    let details = fields([
        ("spec", format!("{}:{}", job.file, job.line)),
        ("model", job.model.clone().unwrap_or_default()),
        ("release", job.release.as_ref().map_or("none".into(), |engine| format!("{engine}, {serving}"))),
        ("revision", job.revision.clone().unwrap_or_default()),
        ("aliases", job.aliases.join(", ")),
        ("build", activity(job)),
        ("error:", job.error.clone().unwrap_or_default()),
        ("hint:", job.hint.clone().unwrap_or_default()),
    ]);
    format!("{}: {}\n{details}", job.name, job.phase)
}

pub fn jobs(Jobs { jobs, problems }: &Jobs) -> String {
    let mut rows = vec![["JOB", "PHASE", "RELEASE", "MODEL", "BUILD"].map(String::from)];
    rows.extend(jobs.iter().map(|job| {
        let or_dash = |cell: &Option<String>| cell.clone().unwrap_or_else(|| "-".into());
        [job.name.clone(), job.phase.to_string(), or_dash(&job.release), or_dash(&job.model), activity(job)]
    }));
    let mut text = if jobs.is_empty() {
        "There are no jobs; add a spec to the watched folder.".into()
    } else {
        table(&rows)
    };
    for job in jobs {
        for (kind, lines) in [("error", &job.error), ("hint", &job.hint)] {
            text.extend(
                lines
                    .iter()
                    .flat_map(|lines| lines.lines())
                    .map(|line| format!("\n{}: {kind}: {line}", job.name)),
            );
        }
    }
    text.extend(problems.iter().map(|problem| format!("\nerror: {problem}\nhint: {}", problem.hint)));
    text
}
