use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{SqliteConnection, query, query_as, query_scalar};

use super::{JobId, Letter, Record, Store, jobs, outbox};
use crate::build::Report;
use crate::clock::now;
use crate::error::Result;
use crate::spec::Serve;
use crate::supervisor::Launch;

/// An engine, its passing report and its serving settings.
#[derive(Debug, Clone, PartialEq)]
pub struct Release {
    pub build: i64,
    pub goal: String,
    pub report: Arc<Report>,
    pub serve: Option<Serve>,
}

/// How a release came to be.
#[derive(Debug, Clone, PartialEq)]
pub struct Provenance {
    /// Of its spec, if that is in git.
    pub commit: Option<String>,
    pub cause: Cause,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, sqlx::Type)]
#[serde(rename_all = "lowercase")]
#[sqlx(rename_all = "lowercase")]
pub enum Cause {
    /// The spec asks for it.
    Spec,
    Rollback,
    /// The release before it kept crashing.
    Fallback,
}

/// What is not released until `resume`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bar {
    /// The engine that was left, and what its spec would make of newer weights.
    Rollback {
        engine: String,
        shape: Option<String>,
    },
    Crash {
        launch: Box<Launch>,
        error: String,
    },
}

impl Bar {
    pub fn engine(&self) -> &str {
        match self {
            Self::Rollback { engine, .. } => engine,
            Self::Crash { launch, .. } => &launch.engine,
        }
    }
}

impl Store {
    /// Switches the release, unless the job has changed since it was `seen`.
    pub async fn release(
        &self,
        release: &Release,
        provenance: &Provenance,
        seen: &Record,
        news: &[Letter],
    ) -> Result<bool> {
        let mut transaction = self.write().await?;
        let job = jobs::record(&mut transaction, seen.id).await?;
        let same = job.goal() == seen.goal() && job.serve == seen.serve && job.bars == seen.bars;
        if !same || job.removed_at.is_some() || job.is_suspended() {
            return Ok(false);
        }
        insert(&mut transaction, job.id, release, provenance, news).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// Goes back to an earlier release, and bars the one that is left.
    pub async fn go_back(
        &self,
        job: JobId,
        release: &Release,
        provenance: &Provenance,
        bar: Bar,
        news: &[Letter],
    ) -> Result<()> {
        let mut transaction = self.write().await?;
        let mut bars = jobs::record(&mut transaction, job).await?.bars.unwrap_or_default();
        // Whoever names a barred engine wants it.
        bars.retain(|old| provenance.cause != Cause::Rollback || old.engine() != release.report.engine);
        bars.push(bar);
        query("UPDATE jobs SET bars = ? WHERE id = ?")
            .bind(Json(bars))
            .bind(job)
            .execute(&mut *transaction)
            .await?;
        insert(&mut transaction, job, release, provenance, news).await?;
        Ok(transaction.commit().await?)
    }

    /// Each build that was released, as it was last; the newest first.
    pub async fn past_releases(&self, job: JobId) -> Result<Vec<(Release, Option<String>)>> {
        let sql = "SELECT build, goal, serve, r.spec_commit FROM releases r JOIN builds ON builds.id = build \
                   WHERE r.id IN (SELECT max(id) FROM releases WHERE job = ? GROUP BY build) ORDER BY r.id DESC LIMIT 1000";
        let rows: Vec<(i64, String, Option<Json<Serve>>, _)> =
            query_as(sql).bind(job).fetch_all(&self.readers).await?;
        let mut past = Vec::new();
        for (build, goal, serve, commit) in rows {
            let (report, serve) = (self.report_of(build).await?, serve.map(|serve| serve.0));
            past.push((Release { build, goal, report, serve }, commit));
        }
        Ok(past)
    }

    /// For each job, the engines that it has released; the newest first.
    pub async fn released_engines(&self) -> Result<Vec<(JobId, String)>> {
        let sql = "SELECT r.job, engine FROM releases r JOIN builds ON builds.id = build JOIN jobs ON jobs.id = r.job \
                   WHERE removed_at IS NULL GROUP BY r.job, engine ORDER BY max(r.id) DESC";
        Ok(query_as(sql).fetch_all(&self.readers).await?)
    }
}

async fn insert(
    connection: &mut SqliteConnection,
    job: JobId,
    release: &Release,
    provenance: &Provenance,
    news: &[Letter],
) -> Result<()> {
    let sql = "INSERT INTO releases (job, build, serve, spec_commit, cause, created_at) \
               SELECT job, id, ?, ?, ?, ? FROM builds WHERE id = ? AND job = ? AND state = 'passed' RETURNING id";
    let insert = query_scalar(sql)
        .bind(release.serve.as_ref().map(Json))
        .bind(&provenance.commit)
        .bind(provenance.cause);
    let _: i64 = insert.bind(now()).bind(release.build).bind(job).fetch_one(&mut *connection).await?;
    outbox::post(connection, news).await
}
