use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{FromRow, query, query_scalar};

use super::{JobId, Store, jobs};
use crate::build::engine::Manifest;
use crate::build::{History, Report, Step};
use crate::clock::now;
use crate::error::{Error, Result};
use crate::spec::Job;

/// Per job, besides those that were released.
const KEPT_BUILDS: i64 = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, sqlx::Type)]
#[serde(rename_all = "lowercase")]
#[sqlx(rename_all = "lowercase")]
pub enum BuildState {
    Running,
    Passed,
    Failed,
    /// By a user.
    Cancelled,
    /// By a newer edit.
    Outdated,
    /// By the daemon's end.
    Interrupted,
}

impl std::fmt::Display for BuildState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Debug, Clone, FromRow)]
pub struct Build {
    #[sqlx(rename = "build")]
    pub id: i64,
    pub goal: String,
    pub attempt: u32,
    pub state: BuildState,
    #[sqlx(json(nullable))]
    pub error: Option<Error>,
    #[sqlx(skip)]
    pub report: Option<Arc<Report>>,
    #[sqlx(rename = "build_commit")]
    pub commit: Option<String>,
    /// The one that began last.
    pub step: Option<String>,
    pub started_at: i64,
    pub retry_at: Option<i64>,
}

impl Store {
    /// Records a build before it starts, and returns what it is to build. `None` if the goal has moved.
    pub async fn begin_build(
        &self,
        job: JobId,
        goal: &str,
        attempt: u32,
    ) -> Result<Option<(i64, Job, History)>> {
        let mut transaction = self.write().await?;
        if jobs::record(&mut transaction, job).await?.goal().as_deref() != Some(goal) {
            return Ok(None);
        }
        let (definition, mut history) = jobs::definition(&mut transaction, job).await?;
        let sql = "SELECT report FROM builds WHERE job = ? AND goal = ? AND state = 'passed' ORDER BY id DESC LIMIT 1";
        let passed: Option<Json<Report>> =
            query_scalar(sql).bind(job).bind(goal).fetch_optional(&mut *transaction).await?;
        history.passed = passed.map(|report| report.0);
        let sql = "INSERT INTO builds (job, goal, attempt, state, started_at, spec_commit, shape) \
                   SELECT id, ?, ?, 'running', ?, spec_commit, settings ->> 'shape' FROM jobs WHERE id = ? RETURNING id";
        let id = query_scalar(sql)
            .bind(goal)
            .bind(attempt)
            .bind(now())
            .bind(job)
            .fetch_one(&mut *transaction)
            .await?;
        let sql = "DELETE FROM builds WHERE job = ?1 AND id NOT IN (SELECT build FROM releases WHERE job = ?1) \
                   AND id <= (SELECT id FROM builds WHERE job = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)";
        query(sql).bind(job).bind(KEPT_BUILDS).execute(&mut *transaction).await?;
        transaction.commit().await?;
        Ok(Some((id, definition, history)))
    }

    pub async fn begin_step(&self, build: i64, name: &str) -> Result<()> {
        let sql = "INSERT INTO steps (build, name, started_at) VALUES (?, ?, ?)";
        query(sql).bind(build).bind(name).bind(now()).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn end_step(&self, build: i64, step: &Step) -> Result<()> {
        let sql = "UPDATE steps SET seconds = ?, peak_memory_bytes = ? WHERE build = ? AND name = ?";
        let peak = step.peak_memory_bytes.map(|bytes| bytes as i64);
        query(sql).bind(step.seconds).bind(peak).bind(build).bind(&step.name).execute(&self.writer).await?;
        Ok(())
    }

    /// The gate has spoken. The engine is on disk before it gets its row.
    pub async fn judge_build(&self, build: i64, report: &Report, manifest: &Manifest) -> Result<()> {
        let mut transaction = self.write().await?;
        let insert =
            query("INSERT OR IGNORE INTO engines (id, recipe, bytes, created_at) VALUES (?, ?, ?, ?)");
        let insert =
            insert.bind(&report.engine).bind(Json(&manifest.recipe)).bind(report.bytes as i64).bind(now());
        insert.execute(&mut *transaction).await?;
        let refusal = report.verdict.refusal().map(|problem| Json(Error::from(problem)));
        let state = if refusal.is_none() { BuildState::Passed } else { BuildState::Failed };
        let sql = "UPDATE builds SET state = ?, error = ?, engine = ?, report = json_set(?, '$.spec_commit', spec_commit), ended_at = ? \
                   WHERE id = ? AND state = 'running'";
        let update = query(sql).bind(state).bind(refusal).bind(&report.engine).bind(Json(report));
        update.bind(now()).bind(build).execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// Ends a running build that has no report.
    pub async fn end_build(
        &self,
        build: i64,
        state: BuildState,
        error: Option<&Error>,
        retry_at: Option<i64>,
    ) -> Result<()> {
        let sql = "UPDATE builds SET state = ?, error = ?, retry_at = ?, ended_at = ? WHERE id = ? AND state = 'running'";
        let update = query(sql).bind(state).bind(error.map(Json)).bind(retry_at).bind(now()).bind(build);
        update.execute(&self.writer).await?;
        Ok(())
    }

    /// How many of the attempts before this one crashed, and did not only wait.
    pub async fn crashes(&self, job: JobId, attempt: u32) -> Result<u32> {
        let sql = "SELECT count(*) FROM (SELECT error FROM builds WHERE job = ? AND state = 'failed' ORDER BY id DESC LIMIT ?) \
                   WHERE error ->> 'class' = 'retry'";
        Ok(query_scalar(sql).bind(job).bind(attempt.saturating_sub(1)).fetch_one(&self.readers).await?)
    }

    /// Cancels the latest build, if it runs or is to be tried again.
    pub async fn cancel(&self, job: JobId) -> Result<bool> {
        let sql = "UPDATE builds SET state = 'cancelled', retry_at = NULL, ended_at = coalesce(ended_at, ?) \
                   WHERE id = (SELECT max(id) FROM builds WHERE job = ?) AND (state = 'running' OR retry_at NOT NULL)";
        Ok(query(sql).bind(now()).bind(job).execute(&self.writer).await?.rows_affected() > 0)
    }

    /// That of this build, or else of the last that reached the gate.
    pub async fn report(&self, job: JobId, build: Option<i64>) -> Result<Option<Report>> {
        let sql = "SELECT report FROM builds WHERE job = ? AND report NOT NULL AND id = coalesce(?, id) ORDER BY id DESC LIMIT 1";
        let report: Option<Json<Report>> =
            query_scalar(sql).bind(job).bind(build).fetch_optional(&self.readers).await?;
        Ok(report.map(|report| report.0))
    }

    /// See [`crate::spec::Settings::shape`]. Builds of the first format have none.
    pub async fn shape(&self, build: i64) -> Result<Option<String>> {
        Ok(query_scalar("SELECT shape FROM builds WHERE id = ?").bind(build).fetch_one(&self.readers).await?)
    }

    /// Gives a fresh start to what a restart may help: letters, and builds that a spec did not cause to fail,
    /// or else `all`.
    pub async fn forgive_failures(&self, all: bool) -> Result<()> {
        let sql = "UPDATE builds SET state = 'interrupted', attempt = 1, retry_at = NULL \
                   WHERE id IN (SELECT max(id) FROM builds GROUP BY job) AND state = 'failed' AND (? OR error ->> 'class' != 'stall')";
        query(sql).bind(all).execute(&self.writer).await?;
        query("UPDATE outbox SET due_at = 0 WHERE due_at > 0").execute(&self.writer).await?;
        Ok(())
    }
}
