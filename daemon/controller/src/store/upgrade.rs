//! Completes the upgrade of a database that 0.1.0 wrote. This is the part of the third migration that SQL cannot do,
//! because it needs digests and the engines' manifests.

use enginery_artifact::engine::Manifest;
use enginery_artifact::{EngineKind, Recipe, Report, RuntimeIdentity};
use enginery_base::error::Result;
use enginery_base::state::StateFolder;
use enginery_executor::JobId;
use enginery_model::{Files, digest};
use enginery_plan::{lost_window, require_no_known_fault};
use enginery_spec::Serve;
use serde::Deserialize;
use serde_json::Value;
use sqlx::types::Json;
use sqlx::{FromRow, SqliteConnection, query, query_as, query_scalar};

use super::blocker::{Blocker, HoldSources, RollbackHold};
use super::content::ReleaseContent;
use super::database::Store;
use super::job_record::JobRecord;
use super::release::Release;
use super::{holds, jobs};

#[derive(FromRow)]
struct OldBuild {
    goal: String,
    #[sqlx(json)]
    report: Report,
    #[sqlx(json)]
    recipe: Recipe,
    /// This field and the next come from the build's job.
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
    content: ReleaseContent,
    #[sqlx(json(nullable))]
    serve: Option<Serve>,
}

/// A build's engine in the state folder.
struct LocalEngine {
    manifest: Manifest,
    files: Files,
}

impl LocalEngine {
    /// Returns `None` if the engine is gone, or if the daemon runs in Kubernetes and so has no copy.
    fn read(build: &OldBuild, state: &StateFolder) -> Option<Self> {
        let folder = state.engine(&build.report.engine);
        Some(Self { manifest: Manifest::read(&folder).ok()?, files: Files::in_folder(&folder).ok()? })
    }
}

/// A hold as 0.1.0 wrote it, which knew an engine by its id alone.
#[derive(Deserialize)]
struct OldHold {
    engine: String,
    shape: Option<String>,
}

impl Store {
    /// Fills in the content of old builds, and converts old holds. It writes nothing once that has been done: a job
    /// with a hold has passed builds, and one transaction does both.
    pub(super) async fn complete_migration(&self, state: &StateFolder) -> Result<()> {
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
        let blocked_jobs: Vec<(JobId, Json<Vec<Value>>)> = query_as(sql).fetch_all(&mut *transaction).await?;
        for (job, Json(blockers)) in blocked_jobs {
            convert_blockers(&mut transaction, job, blockers).await?;
        }
        Ok(transaction.commit().await?)
    }
}

/// Gives a passed build its content, its refutation if it has a known fault, and its spec if that is still the job's.
async fn complete_build(connection: &mut SqliteConnection, build: i64, state: &StateFolder) -> Result<()> {
    let sql = "SELECT goal, report, recipe, jobs.inputs, rebuilt_at FROM builds \
               JOIN jobs ON jobs.id = job JOIN engines ON engines.id = engine WHERE builds.id = ?";
    let old: OldBuild = query_as(sql).bind(build).fetch_one(&mut *connection).await?;
    let content = ReleaseContent::read(&old.report, &old.recipe, state);
    let fault = require_sound_engine(&old, state).err();
    let sql = "UPDATE builds SET content = ?, refutation = ? WHERE id = ?";
    query(sql).bind(Json(content)).bind(fault.map(Json)).bind(build).execute(&mut *connection).await?;
    shorten_to_lost_window(connection, build, &old, state).await?;
    if is_of_current_spec(&old) {
        let sql = "UPDATE builds SET (inputs, pins, definition) = (SELECT inputs, pins, definition FROM jobs WHERE id = job) \
                   WHERE id = ?";
        query(sql).bind(build).execute(connection).await?;
    }
    Ok(())
}

/// Fails for the faults that show without a gate and without the checkpoint, so that such a release is not served even
/// for a moment.
fn require_sound_engine(build: &OldBuild, state: &StateFolder) -> Result<()> {
    if let EngineKind::Export(_) = build.recipe.kind() {
        return Ok(());
    }
    // The database has the recipe even if the engine's files are elsewhere.
    build.recipe.require_short_factors(Some(&build.report))?;
    match LocalEngine::read(build, state) {
        Some(engine) => require_no_known_fault(&engine.manifest, Some(&build.report), &engine.files),
        None => Ok(()),
    }
}

/// Ends the build's context at a sliding window that the runtime does not apply. Up to there the engine is right, so
/// its release can serve on.
async fn shorten_to_lost_window(
    connection: &mut SqliteConnection,
    id: i64,
    build: &OldBuild,
    state: &StateFolder,
) -> Result<()> {
    let Some(engine) = LocalEngine::read(build, state) else { return Ok(()) };
    if let Some(window) = lost_window(&engine.manifest, &engine.files)
        && window < build.report.load.sequence_length
    {
        let sql = "UPDATE builds SET report = json_set(report, '$.load.sequence_length', ?) WHERE id = ?";
        query(sql).bind(window as i64).bind(id).execute(connection).await?;
    }
    Ok(())
}

/// Whether the build's goal is the one that the job's current spec had in the version that built it. A goal includes
/// the daemon's device, which is also the report's unless a pod wrote the report.
fn is_of_current_spec(build: &OldBuild) -> bool {
    let Some(inputs) = &build.inputs else { return false };
    // That version had no kernels of its own to name.
    let this_device = RuntimeIdentity::llama_devices();
    [&build.report.device, &this_device].into_iter().any(|device| {
        build.goal == digest::of_value(&(inputs, build.rebuilt_at, (&build.report.runtime, device)))
    })
}

/// Rewrites a job's rollback holds in the current form. The blockers for crashes have not changed.
async fn convert_blockers(
    connection: &mut SqliteConnection,
    job: JobId,
    old_blockers: Vec<Value>,
) -> Result<()> {
    // The job's row cannot be read while its blockers have the old form, so they are cleared first.
    holds::save_blockers(connection, job, &[]).await?;
    let record = jobs::record(connection, job).await?;
    let mut blockers = Vec::new();
    for old in old_blockers {
        let blocker = match OldHold::deserialize(&old["rollback"]) {
            Ok(hold) => Blocker::Rollback(convert_hold(connection, &record, hold).await?.into()),
            Err(_) => Blocker::deserialize(old).map_err(|cause| sqlx::Error::Decode(cause.into()))?,
        };
        blockers.push(blocker);
    }
    holds::save_blockers(connection, job, &blockers).await
}

/// Works out from the history what the hold's rollback did: it abandoned the engine's last release, and went to the
/// release that follows that one.
async fn convert_hold(
    connection: &mut SqliteConnection,
    job: &JobRecord,
    old: OldHold,
) -> Result<RollbackHold> {
    let sql = "SELECT r.id, build, goal, report, content, r.serve FROM releases r JOIN builds ON builds.id = build \
               WHERE r.job = ? AND engine = ? ORDER BY r.id DESC";
    let abandoned: OldRelease =
        query_as(sql).bind(job.id).bind(&old.engine).fetch_one(&mut *connection).await?;
    let sql = "SELECT content FROM releases r JOIN builds ON builds.id = build WHERE r.job = ? AND r.id > ? ORDER BY r.id";
    let target: Option<Json<ReleaseContent>> =
        query_scalar(sql).bind(job.id).bind(abandoned.id).fetch_optional(connection).await?;
    let abandoned = Release {
        build: abandoned.build,
        goal: abandoned.goal,
        report: abandoned.report.into(),
        content: abandoned.content.into(),
        refutation: None,
        serve: abandoned.serve,
    };
    let sources = HoldSources { shape: old.shape, ..HoldSources::default() };
    Ok(RollbackHold::new(job.id, job.claimed_names(), &abandoned, &target.unwrap_or_default(), sources))
}
