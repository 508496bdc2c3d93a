//! Reads a job together with its latest build and its current release, in one query and so from one moment.

use std::sync::Arc;

use enginery_artifact::Report;
use enginery_base::error::Result;
use enginery_executor::JobId;
use sqlx::sqlite::SqliteRow;
use sqlx::types::Json;
use sqlx::{FromRow, Row, query, query_scalar};

use super::apply::{self, NameClaim};
use super::builds::BuildRecord;
use super::content::ReleaseContent;
use super::database::Store;
use super::job_record::JobRecord;
use super::release::{Provenance, Release};

const MAX_CACHED_REPORTS: usize = 20_000;

/// A job's release, with how it came to be released.
pub struct CurrentRelease {
    pub release: Release,
    pub provenance: Provenance,
}

pub struct JobRows {
    pub job: JobRecord,
    /// The job's latest build.
    pub build: Option<BuildRecord>,
    /// The job's current release, whether or not it can be served.
    pub release: Option<CurrentRelease>,
    /// The last runtime on which the release has passed a regate.
    pub regated_on: Option<String>,
    /// The claims of other specs to names that the release still has, but its own spec has given up.
    pub claims: Vec<NameClaim>,
}

/// Expands to the query for [`JobRows`], followed by the given clauses.
macro_rules! select {
    ($rest:literal) => {
        concat!(
            "SELECT j.id, j.name, j.file, j.line, j.model, j.inputs, j.serve, j.problems, j.rebuilt_at, j.removed_at,
                j.settings, j.spec_commit, j.suspended, j.bars, j.told, j.leaving, j.name_waits,
                (SELECT spec_commit FROM source) AS head,
                (SELECT value ->> 'commit' FROM json_each(j.pins) WHERE key = j.model) AS upstream,
                b.id AS build, b.goal, b.attempt, b.state, b.error, b.engine, b.started_at, b.retry_at,
                b.spec_commit AS build_commit, b.content, b.refutation,
                (SELECT name FROM steps WHERE build = b.id ORDER BY id DESC) AS step,
                r.build AS released, r.serve AS released_serve, r.spec_commit AS released_commit, r.cause, r.reason,
                rb.goal AS released_goal, rb.content AS released_content, rb.refutation AS released_refutation,
                rb.regated_on
            FROM jobs j
            LEFT JOIN builds b ON b.id = (SELECT max(id) FROM builds WHERE job = j.id)
            LEFT JOIN releases r ON r.id = (SELECT max(id) FROM releases WHERE job = j.id)
            LEFT JOIN builds rb ON rb.id = r.build ",
            $rest
        )
    };
}

impl Store {
    pub async fn job_rows(&self, job: JobId) -> Result<JobRows> {
        let row = query(select!("WHERE j.id = ?")).bind(job).fetch_one(&self.readers).await?;
        self.decode_job(&row).await
    }

    /// Returns all jobs that are not removed, sorted by name.
    pub async fn all_job_rows(&self) -> Result<Vec<JobRows>> {
        let rows =
            query(select!("WHERE j.removed_at IS NULL ORDER BY j.name")).fetch_all(&self.readers).await?;
        let mut jobs = Vec::new();
        for row in rows {
            jobs.push(self.decode_job(&row).await?);
        }
        Ok(jobs)
    }

    async fn decode_job(&self, row: &SqliteRow) -> Result<JobRows> {
        let job = JobRecord::from_row(row)?;
        let build = self.decode_build(row).await?;
        let release = self.decode_release(row).await?;
        let claims = match &release {
            Some(current) => self.claims_against(&job, &current.release).await?,
            None => Vec::new(),
        };
        Ok(JobRows { job, build, release, regated_on: row.try_get("regated_on")?, claims })
    }

    async fn decode_build(&self, row: &SqliteRow) -> Result<Option<BuildRecord>> {
        if row.try_get::<Option<i64>, _>("build")?.is_none() {
            return Ok(None);
        }
        let mut build = BuildRecord::from_row(row)?;
        let has_reached_gate = row.try_get::<Option<&str>, _>("engine")?.is_some();
        if has_reached_gate {
            build.report = Some(self.cached_report(build.id).await?);
        }
        Ok(Some(build))
    }

    async fn decode_release(&self, row: &SqliteRow) -> Result<Option<CurrentRelease>> {
        let Some(build) = row.try_get("released")? else { return Ok(None) };
        let serve: Option<Json<_>> = row.try_get("released_serve")?;
        let refutation: Option<Json<_>> = row.try_get("released_refutation")?;
        let Json::<ReleaseContent>(content) = row.try_get("released_content")?;
        let release = Release {
            build,
            goal: row.try_get("released_goal")?,
            report: self.cached_report(build).await?,
            content: content.into(),
            refutation: refutation.map(|refutation| refutation.0),
            serve: serve.map(|serve| serve.0),
        };
        let provenance = Provenance {
            commit: row.try_get("released_commit")?,
            cause: row.try_get("cause")?,
            reason: row.try_get("reason")?,
        };
        Ok(Some(CurrentRelease { release, provenance }))
    }

    /// Returns [`JobRows::claims`].
    async fn claims_against(&self, job: &JobRecord, release: &Release) -> Result<Vec<NameClaim>> {
        let mut given_up = release.aliases().to_vec();
        if release.serve.is_some() && !job.name_waits {
            given_up.push(job.name.clone());
        }
        let claimed = job.claimed_names();
        given_up.retain(|name| !claimed.contains(name));
        if given_up.is_empty() {
            return Ok(Vec::new());
        }
        let mut claims = apply::claims_to(&mut *self.readers.acquire().await?, &given_up).await?;
        claims.retain(|claim| claim.job != job.id);
        Ok(claims)
    }

    /// Returns the report of a build that reached the gate.
    pub(super) async fn cached_report(&self, build: i64) -> Result<Arc<Report>> {
        if let Some(report) = self.reports.lock().unwrap().get(&build) {
            return Ok(report.clone());
        }
        let Json(report) = query_scalar("SELECT report FROM builds WHERE id = ?")
            .bind(build)
            .fetch_one(&self.readers)
            .await?;
        let mut reports = self.reports.lock().unwrap();
        if reports.len() >= MAX_CACHED_REPORTS {
            reports.clear();
        }
        Ok(reports.entry(build).or_insert(Arc::new(report)).clone())
    }
}
