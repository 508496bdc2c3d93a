//! A job's report. Unless another is asked for, it is that of the release, which is what answers requests.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use enginery_artifact::Report;
use enginery_base::http::Rejection;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::handler::{DaemonState, JsonReply, RawQuery, find_job, parse_query};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct JobReport {
    /// The build that this report is from.
    pub build: i64,
    /// Whether that build is the job's current release.
    pub is_release: bool,
    /// The engine of the current release.
    pub release: Option<String>,
    /// The latest build that reached the gate.
    pub latest_build: i64,
    #[serde(flatten)]
    pub report: Report,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ReportQuery {
    build: Option<i64>,
    #[serde(default)]
    latest: bool,
}

pub(super) async fn job_report(
    State(daemon): DaemonState,
    Path(name): Path<String>,
    query: RawQuery<ReportQuery>,
) -> JsonReply<JobReport> {
    let query = parse_query(query)?;
    let job = find_job(&daemon, &name).await?;
    let release = daemon.store.job_rows(job).await?.release.map(|current| current.release);
    let release_build = release.as_ref().map(|release| release.build);
    let builds = daemon.store.history_rows(job).await?.builds;
    // The list has the newest first. It is cut at some length, so the release may be missing from it.
    let latest_gated = builds.iter().find(|build| build.engine.is_some()).map(|build| build.id);
    let latest_build = latest_gated.max(release_build);

    let build = match query.build {
        Some(build) => Some(build),
        None if query.latest => latest_build,
        None => release_build.or(latest_build),
    };
    let Some(build) = build else {
        return Err(Rejection::new(
            StatusCode::NOT_FOUND,
            format!("no build of `{name}` has reached the gate"),
        )
        .hint(format!("see `enginery status {name}`")));
    };
    let Some(report) = daemon.store.report(job, Some(build)).await? else {
        let message = format!("`{name}` has no build {build} that reached the gate");
        return Err(
            Rejection::new(StatusCode::NOT_FOUND, message).hint(format!("see `enginery history {name}`"))
        );
    };
    Ok(Json(JobReport {
        build,
        is_release: release_build == Some(build),
        release: release.map(|release| release.report.engine.clone()),
        latest_build: latest_build.unwrap_or(build),
        // The job may have been renamed since that build.
        report: Report { job: name, ..report },
    }))
}
