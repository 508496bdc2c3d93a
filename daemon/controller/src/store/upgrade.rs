//! The part of the third migration that SQL cannot do: it needs digests, and the engines' manifests.

use enginery_artifact::{Recipe, Report, runtime_identity};
use enginery_base::error::Result;
use enginery_base::state::State;
use enginery_executor::JobId;
use enginery_model::{Files, digest};
use enginery_plan::require_followed_config;
use enginery_spec::Serve;
use serde::Deserialize;
use serde_json::Value;
use sqlx::types::Json;
use sqlx::{FromRow, SqliteConnection, query, query_as, query_scalar};

use super::holds::{self, Sources};
use super::{Bar, Content, Hold, Record, Release, Store, jobs};

#[derive(FromRow)]
struct OldBuild {
    goal: String,
    #[sqlx(json)]
    report: Report,
    #[sqlx(json)]
    recipe: Recipe,
    /// This and the next are the job's.
    inputs: Option<String>,
    rebuilt_at: Option<i64>,
}

#[derive(FromRow)]
struct OldRelease {
    id: i64,
    build: i64,
    goal: String,
    #[sqlx(json)]
    report: Report,
    #[sqlx(json)]
    content: Content,
    #[sqlx(json(nullable))]
    serve: Option<Serve>,
}

/// The second format knew an engine by its id alone.
#[derive(Deserialize)]
struct OldHold {
    engine: String,
    shape: Option<String>,
}

impl Store {
    /// It writes nothing once it has been done. A job with a hold has passed builds, so one transaction does both.
    pub(super) async fn complete_migration(&self, state: &State) -> Result<()> {
        let sql = "SELECT id FROM builds WHERE state = 'passed' AND content IS NULL";
        let builds: Vec<i64> = query_scalar(sql).fetch_all(&self.readers).await?;
        if builds.is_empty() {
            return Ok(());
        }
        let mut transaction = self.write().await?;
        for build in builds {
            complete_build(&mut transaction, build, state).await?;
        }
        let sql = "SELECT id, bars FROM jobs WHERE json_array_length(bars) > 0";
        let barred: Vec<(JobId, Json<Vec<Value>>)> = query_as(sql).fetch_all(&mut *transaction).await?;
        for (job, Json(bars)) in barred {
            convert_bars(&mut transaction, job, bars).await?;
        }
        Ok(transaction.commit().await?)
    }
}

async fn complete_build(connection: &mut SqliteConnection, build: i64, state: &State) -> Result<()> {
    let sql = "SELECT goal, report, recipe, jobs.inputs, rebuilt_at FROM builds \
               JOIN jobs ON jobs.id = job JOIN engines ON engines.id = engine WHERE builds.id = ?";
    let old: OldBuild = query_as(sql).bind(build).fetch_one(&mut *connection).await?;
    let content = Content::read(&old.report, &old.recipe, state);
    let fault = require_no_known_fault(&old, state).err();
    let sql = "UPDATE builds SET content = ?, refutation = ? WHERE id = ?";
    query(sql).bind(Json(content)).bind(fault.map(Json)).bind(build).execute(&mut *connection).await?;
    if is_of_current_spec(&old) {
        let sql = "UPDATE builds SET (inputs, pins, definition) = (SELECT inputs, pins, definition FROM jobs WHERE id = job) \
                   WHERE id = ?";
        query(sql).bind(build).execute(connection).await?;
    }
    Ok(())
}

/// These faults show without a gate and without the checkpoint, so such a release is not served even for a moment.
fn require_no_known_fault(build: &OldBuild, state: &State) -> Result<()> {
    if build.report.export.is_some() {
        return Ok(());
    }
    build.recipe.require_short_factors(Some(&build.report))?;
    let files = Files::in_folder(&state.engine(&build.report.engine)).unwrap_or_default();
    require_followed_config(&build.recipe, &files)
}

/// A goal has the daemon's runtime and device. So has the report, unless a pod wrote it.
fn is_of_current_spec(build: &OldBuild) -> bool {
    let Some(inputs) = &build.inputs else { return false };
    let (_, this_device) = runtime_identity();
    [&build.report.device, &this_device].into_iter().any(|device| {
        build.goal == digest::of_value(&(inputs, build.rebuilt_at, (&build.report.runtime, device)))
    })
}

async fn convert_bars(connection: &mut SqliteConnection, job: JobId, old_bars: Vec<Value>) -> Result<()> {
    // The job's row cannot be read while it has the old form.
    holds::save(connection, job, &[]).await?;
    let record = jobs::record(connection, job).await?;
    let mut bars = Vec::new();
    for old in old_bars {
        let bar = match OldHold::deserialize(&old["rollback"]) {
            Ok(hold) => Bar::Rollback(convert_hold(connection, &record, hold).await?.into()),
            Err(_) => Bar::deserialize(old).map_err(|cause| sqlx::Error::Decode(cause.into()))?,
        };
        bars.push(bar);
    }
    holds::save(connection, job, &bars).await
}

/// The rollback left the engine's last release, and went to the release that follows it.
async fn convert_hold(connection: &mut SqliteConnection, job: &Record, old: OldHold) -> Result<Hold> {
    let sql = "SELECT r.id, build, goal, report, content, r.serve FROM releases r JOIN builds ON builds.id = build \
               WHERE r.job = ? AND engine = ? ORDER BY r.id DESC";
    let left: OldRelease = query_as(sql).bind(job.id).bind(&old.engine).fetch_one(&mut *connection).await?;
    let sql = "SELECT content FROM releases r JOIN builds ON builds.id = build WHERE r.job = ? AND r.id > ? ORDER BY r.id";
    let target: Option<Json<Content>> =
        query_scalar(sql).bind(job.id).bind(left.id).fetch_optional(connection).await?;
    let left = Release {
        build: left.build,
        goal: left.goal,
        report: left.report.into(),
        content: left.content.into(),
        refutation: None,
        serve: left.serve,
    };
    let sources = Sources { shape: old.shape, ..Sources::default() };
    Ok(Hold::new(job, &left, &target.unwrap_or_default(), sources))
}
