//! All that is recorded of a job, from one moment and in one query.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use enginery_artifact::Report;
use enginery_base::error::Result;
use enginery_executor::JobId;
use sqlx::sqlite::SqliteRow;
use sqlx::types::Json;
use sqlx::{FromRow, Row, query, query_scalar};

use super::{Build, Content, NameClaim, Provenance, Record, Release, Store, apply};

const MAX_CACHED_REPORTS: usize = 20_000;

/// A build's report never changes, and parsing a thousand would be most of a status.
pub(super) type Reports = Arc<Mutex<HashMap<i64, Arc<Report>>>>;

pub struct Recorded {
    pub job: Record,
    /// The latest.
    pub build: Option<Build>,
    pub release: Option<(Release, Provenance)>,
    /// The last runtime whose gate the release has passed again.
    pub regated_on: Option<String>,
    /// Other specs' claims to names that the release has, and its own spec has given up.
    pub claims: Vec<NameClaim>,
}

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
    pub async fn recorded(&self, job: JobId) -> Result<Recorded> {
        self.assemble(&query(select!("WHERE j.id = ?")).bind(job).fetch_one(&self.readers).await?).await
    }

    /// By name.
    pub async fn all_recorded(&self) -> Result<Vec<Recorded>> {
        let mut all = Vec::new();
        for row in
            query(select!("WHERE j.removed_at IS NULL ORDER BY j.name")).fetch_all(&self.readers).await?
        {
            all.push(self.assemble(&row).await?);
        }
        Ok(all)
    }

    async fn assemble(&self, row: &SqliteRow) -> Result<Recorded> {
        let mut recorded = Recorded {
            job: Record::from_row(row)?,
            build: None,
            release: None,
            regated_on: row.try_get("regated_on")?,
            claims: Vec::new(),
        };
        if row.try_get::<Option<i64>, _>("build")?.is_some() {
            let mut build = Build::from_row(row)?;
            if row.try_get::<Option<&str>, _>("engine")?.is_some() {
                build.report = Some(self.report_of(build.id).await?);
            }
            recorded.build = Some(build);
        }
        if let Some(build) = row.try_get("released")? {
            let serve: Option<Json<_>> = row.try_get("released_serve")?;
            let refutation: Option<Json<_>> = row.try_get("released_refutation")?;
            let Json::<Content>(content) = row.try_get("released_content")?;
            let release = Release {
                build,
                goal: row.try_get("released_goal")?,
                report: self.report_of(build).await?,
                content: content.into(),
                refutation: refutation.map(|refutation| refutation.0),
                serve: serve.map(|serve| serve.0),
            };
            let provenance = Provenance {
                commit: row.try_get("released_commit")?,
                cause: row.try_get("cause")?,
                reason: row.try_get("reason")?,
            };
            recorded.claims = self.claims_against(&recorded.job, &release).await?;
            recorded.release = Some((release, provenance));
        }
        Ok(recorded)
    }

    async fn claims_against(&self, job: &Record, release: &Release) -> Result<Vec<NameClaim>> {
        let mut given_up = release.aliases().to_vec();
        if release.serve.is_some() && !job.name_waits {
            given_up.push(job.name.clone());
        }
        let own = job.claimed_names();
        given_up.retain(|name| !own.contains(name));
        if given_up.is_empty() {
            return Ok(Vec::new());
        }
        let mut claims = apply::claims_to(&mut *self.readers.acquire().await?, &given_up).await?;
        claims.retain(|claim| claim.job != job.id);
        Ok(claims)
    }

    /// Of a build that reached the gate.
    pub(super) async fn report_of(&self, build: i64) -> Result<Arc<Report>> {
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
