use sqlx::types::Json;
use sqlx::{FromRow, SqliteConnection, query_as, query_scalar};

use super::{JobId, Record, Store, jobs};
use crate::build::Report;
use crate::error::Result;
use crate::host::now;
use crate::spec::Serve;

/// An engine, its passing report and its serving settings.
#[derive(Debug, Clone, PartialEq, FromRow)]
pub struct Release {
    pub build: i64,
    pub goal: String,
    #[sqlx(json)]
    pub report: Report,
    #[sqlx(json(nullable))]
    pub serve: Option<Serve>,
}

pub(super) async fn current(connection: &mut SqliteConnection, job: JobId) -> Result<Option<Release>> {
    let sql = "SELECT build, goal, report, serve FROM releases JOIN builds ON builds.id = build \
               WHERE releases.job = ? ORDER BY releases.id DESC LIMIT 1";
    Ok(query_as(sql).bind(job).fetch_optional(connection).await?)
}

impl Store {
    /// Switches the release, unless the job has changed since it was `seen`.
    pub async fn release(&self, job: JobId, release: &Release, seen: &Record) -> Result<bool> {
        let mut transaction = self.write().await?;
        let job_now = jobs::record(&mut transaction, job).await?;
        if job_now.goal() != seen.goal() || job_now.serve != seen.serve || job_now.removed_at.is_some() {
            return Ok(false);
        }
        let sql = "INSERT INTO releases (job, build, serve, created_at) \
                   SELECT job, id, ?, ? FROM builds WHERE id = ? AND state = 'passed' RETURNING id";
        let insert = query_scalar(sql).bind(release.serve.as_ref().map(Json)).bind(now()).bind(release.build);
        let _: i64 = insert.fetch_one(&mut *transaction).await?;
        transaction.commit().await?;
        Ok(true)
    }
}
