//! A job's builds and their steps.

use std::collections::BTreeMap;
use std::sync::Arc;

use enginery_artifact::{BuildStep, HubPin, Recipe, Report};
use enginery_base::clock::now;
use enginery_base::error::{Error, Result};
use enginery_build::BuildHistory;
use enginery_executor::JobId;
use enginery_spec::Job;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{FromRow, query, query_as, query_scalar};

use super::content::ReleaseContent;
use super::database::Store;
use super::{jobs, refutation};

/// How many builds of a job are kept, besides those that were released.
const KEPT_BUILDS: i64 = 100;
/// How many of a job's last releases keep their specs, each of which can hold megabytes of text.
const KEPT_DEFINITIONS: i64 = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, sqlx::Type)]
#[serde(rename_all = "lowercase")]
#[sqlx(rename_all = "lowercase")]
pub enum BuildState {
    Running,
    Passed,
    Failed,
    /// A user cancelled it.
    Cancelled,
    /// A newer edit made it needless.
    Outdated,
    /// The daemon stopped while it ran.
    Interrupted,
}

impl std::fmt::Display for BuildState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A row of the table `builds`.
#[derive(Debug, Clone, FromRow)]
pub struct BuildRecord {
    #[sqlx(rename = "build")]
    pub id: i64,
    /// See [`super::JobRecord::goal`].
    pub goal: String,
    pub attempt: u32,
    pub state: BuildState,
    #[sqlx(json(nullable))]
    pub error: Option<Error>,
    /// Only a build that reached the gate has a report.
    #[sqlx(skip)]
    pub report: Option<Arc<Report>>,
    /// Only a build that passed has content.
    #[sqlx(json(nullable))]
    pub content: Option<ReleaseContent>,
    /// See [`super::Release::refutation`].
    #[sqlx(json(nullable))]
    pub refutation: Option<Error>,
    /// The git commit that its spec is from.
    #[sqlx(rename = "build_commit")]
    pub commit: Option<String>,
    /// The step that began last.
    pub step: Option<String>,
    pub started_at: i64,
    pub retry_at: Option<i64>,
}

/// A build that has been recorded, with the inputs to start it.
pub struct NewBuild {
    pub id: i64,
    pub spec: Job,
    pub history: BuildHistory,
}

/// A spec, with the commits on the Hub that it was resolved to.
pub struct PinnedSpec {
    pub job: Job,
    /// The pins by origin. Some may be for origins that the spec no longer has.
    pub pins: BTreeMap<String, HubPin>,
}

impl PinnedSpec {
    /// Returns the digests of the files that a build of the spec downloads from the Hub.
    pub fn downloads(&self) -> Vec<String> {
        let dataset = self.job.calibration_dataset();
        let origins = self.job.origins().chain(&dataset);
        let pins = origins.filter_map(|origin| self.pins.get(&origin.to_string()));
        pins.flat_map(|pin| pin.files.values()).map(|file| file.digest.clone()).collect()
    }
}

impl Store {
    /// Records a build before it starts. Returns `None` if the job no longer has this goal.
    pub async fn begin_build(&self, job: JobId, goal: &str, attempt: u32) -> Result<Option<NewBuild>> {
        let mut transaction = self.write().await?;
        if jobs::record(&mut transaction, job).await?.goal().as_deref() != Some(goal) {
            return Ok(None);
        }
        let (spec, mut history) = jobs::definition(&mut transaction, job).await?;
        let sql = "SELECT report FROM builds WHERE job = ? AND goal = ? AND state = 'passed' AND refutation IS NULL \
                   ORDER BY id DESC LIMIT 1";
        let passed: Option<Json<Report>> =
            query_scalar(sql).bind(job).bind(goal).fetch_optional(&mut *transaction).await?;
        history.passed = passed.map(|report| report.0);
        let sql = "INSERT INTO builds (job, goal, attempt, state, started_at, spec_commit, shape, inputs, definition) \
                   SELECT id, ?, ?, 'running', ?, spec_commit, settings ->> 'shape', inputs, definition FROM jobs WHERE id = ? RETURNING id";
        let id = query_scalar(sql)
            .bind(goal)
            .bind(attempt)
            .bind(now())
            .bind(job)
            .fetch_one(&mut *transaction)
            .await?;
        prune_builds(&mut transaction, job, id).await?;
        transaction.commit().await?;
        Ok(Some(NewBuild { id, spec, history }))
    }

    pub async fn begin_step(&self, build: i64, name: &str) -> Result<()> {
        let sql = "INSERT INTO steps (build, name, started_at) VALUES (?, ?, ?)";
        query(sql).bind(build).bind(name).bind(now()).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn end_step(&self, build: i64, step: &BuildStep) -> Result<()> {
        let sql = "UPDATE steps SET seconds = ?, peak_memory_bytes = ? WHERE build = ? AND name = ?";
        let peak = step.peak_memory_bytes.map(|bytes| bytes as i64);
        query(sql).bind(step.seconds).bind(peak).bind(build).bind(&step.name).execute(&self.writer).await?;
        Ok(())
    }

    /// Ends a build with the gate's verdict, and refutes the earlier builds that the verdict shows to be wrong. The
    /// engine must be on disk already.
    pub async fn record_verdict(
        &self,
        build: i64,
        report: &Report,
        recipe: &Recipe,
        content: &ReleaseContent,
    ) -> Result<()> {
        let mut transaction = self.write().await?;
        let insert =
            query("INSERT OR IGNORE INTO engines (id, recipe, bytes, created_at) VALUES (?, ?, ?, ?)");
        let insert = insert.bind(&report.engine).bind(Json(recipe)).bind(report.bytes as i64).bind(now());
        insert.execute(&mut *transaction).await?;
        let refusal = report.verdict.refusal().map(|problem| Json(Error::from(problem)));
        let state = if refusal.is_none() { BuildState::Passed } else { BuildState::Failed };
        let passed_content = report.verdict.passed.then_some(Json(content));
        let sql = "UPDATE builds SET state = ?, error = ?, engine = ?, report = json_set(?, '$.spec_commit', spec_commit), ended_at = ?, \
                   content = ?, pins = (SELECT pins FROM jobs WHERE id = job) WHERE id = ? AND state = 'running'";
        query(sql)
            .bind(state)
            .bind(refusal)
            .bind(&report.engine)
            .bind(Json(report))
            .bind(now())
            .bind(passed_content)
            .bind(build)
            .execute(&mut *transaction)
            .await?;
        refutation::refute_earlier_builds(&mut transaction, build, report, content).await?;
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

    /// Counts the attempts before `attempt` that crashed, as opposed to those that met an outage.
    pub async fn count_crashed_attempts(&self, job: JobId, attempt: u32) -> Result<u32> {
        let sql = "SELECT count(*) FROM (SELECT error FROM builds WHERE job = ? AND state = 'failed' ORDER BY id DESC LIMIT ?) \
                   WHERE error ->> 'class' = 'retry'";
        Ok(query_scalar(sql).bind(job).bind(attempt.saturating_sub(1)).fetch_one(&self.readers).await?)
    }

    /// Marks the latest build as cancelled, if it is running or due for a retry. Returns whether it was.
    pub async fn cancel_build(&self, job: JobId) -> Result<bool> {
        let sql = "UPDATE builds SET state = 'cancelled', retry_at = NULL, ended_at = coalesce(ended_at, ?) \
                   WHERE id = (SELECT max(id) FROM builds WHERE job = ?) AND (state = 'running' OR retry_at NOT NULL)";
        Ok(query(sql).bind(now()).bind(job).execute(&self.writer).await?.rows_affected() > 0)
    }

    /// Returns the report of `build`, or for `None` that of the job's last build that reached the gate.
    pub async fn report(&self, job: JobId, build: Option<i64>) -> Result<Option<Report>> {
        let sql = "SELECT report FROM builds WHERE job = ? AND report NOT NULL AND id = coalesce(?, id) ORDER BY id DESC LIMIT 1";
        let report: Option<Json<Report>> =
            query_scalar(sql).bind(job).bind(build).fetch_optional(&self.readers).await?;
        Ok(report.map(|report| report.0))
    }

    /// Returns the spec that a released build was made from. Old releases and those of 0.1.0 may have none.
    pub async fn spec_of_build(&self, build: i64) -> Result<Option<PinnedSpec>> {
        let sql = "SELECT definition, coalesce(pins, '{}') FROM builds WHERE id = ? AND definition NOT NULL";
        self.pinned_spec(sql, build).await
    }

    /// Returns the job's last valid spec.
    pub async fn spec_of_job(&self, job: JobId) -> Result<Option<PinnedSpec>> {
        let sql = "SELECT definition, coalesce(pins, '{}') FROM jobs WHERE id = ? AND definition NOT NULL";
        self.pinned_spec(sql, job).await
    }

    async fn pinned_spec(&self, sql: &'static str, id: i64) -> Result<Option<PinnedSpec>> {
        let row = query_as(sql).bind(id).fetch_optional(&self.readers).await?;
        Ok(row.map(|(Json(job), Json(pins))| PinnedSpec { job, pins }))
    }

    /// Schedules an immediate retry of what a restart may have fixed: undelivered messages, and failed builds whose
    /// spec was not at fault. If the executor `is_reconfigured`, any failed build may pass now, so all are retried.
    pub async fn retry_failures_after_restart(&self, is_reconfigured: bool) -> Result<()> {
        let sql = "UPDATE builds SET state = 'interrupted', attempt = 1, retry_at = NULL \
                   WHERE id IN (SELECT max(id) FROM builds GROUP BY job) AND state = 'failed' AND (? OR error ->> 'class' != 'stall')";
        query(sql).bind(is_reconfigured).execute(&self.writer).await?;
        query("UPDATE outbox SET due_at = 0 WHERE due_at > 0").execute(&self.writer).await?;
        Ok(())
    }
}

/// Deletes a job's old builds, and the specs of those before `newest_build` that no recent release needs.
async fn prune_builds(connection: &mut sqlx::SqliteConnection, job: JobId, newest_build: i64) -> Result<()> {
    let sql = "DELETE FROM builds WHERE job = ?1 AND id NOT IN (SELECT build FROM releases WHERE job = ?1) \
                   AND id <= (SELECT id FROM builds WHERE job = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)";
    query(sql).bind(job).bind(KEPT_BUILDS).execute(&mut *connection).await?;
    let sql = "UPDATE builds SET definition = NULL, pins = NULL WHERE job = ?1 AND id < ?2 AND definition NOT NULL \
                   AND id NOT IN (SELECT build FROM releases WHERE job = ?1 GROUP BY build ORDER BY max(id) DESC LIMIT ?3)";
    query(sql).bind(job).bind(newest_build).bind(KEPT_DEFINITIONS).execute(connection).await?;
    Ok(())
}
