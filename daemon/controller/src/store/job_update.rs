//! Writes one spec of a reading into its job's row.

use enginery_base::clock::now;
use enginery_base::error::{Error, Result};
use enginery_executor::JobId;
use enginery_model::Problem;
use enginery_spec::{Job, JobSettings, SpecLocation};
use sqlx::types::Json;
use sqlx::{SqliteConnection, query};

use super::job_record::JobRecord;
use super::jobs;
use crate::source::DesiredJob;

/// A spec that goes and comes back under another name within this time keeps the Hub commits that it was pinned to.
const RENAME_MILLISECONDS: i64 = 60_000;

/// Returns a line for the job's log, or `None` if nothing has changed that matters.
pub(super) async fn update_job(
    connection: &mut SqliteConnection,
    job: JobId,
    wanted: &DesiredJob,
    commit: Option<&str>,
) -> Result<Option<String>> {
    let old = jobs::record(connection, job).await?;
    match wanted {
        DesiredJob::Unchanged => Ok(None),
        DesiredJob::Broken { place, problems, aliases } => {
            record_broken_spec(connection, &old, place, problems, aliases).await
        }
        DesiredJob::Valid(new) => record_valid_spec(connection, &old, new, commit).await,
    }
}

async fn record_broken_spec(
    connection: &mut SqliteConnection,
    old: &JobRecord,
    place: &SpecLocation,
    problems: &[Problem],
    aliases: &[String],
) -> Result<Option<String>> {
    let sql = "UPDATE jobs SET broken_aliases = ?1 WHERE id = ?2 AND broken_aliases IS NOT ?1";
    query(sql).bind(Json(aliases)).bind(old.id).execute(&mut *connection).await?;
    if old.problems.as_deref() == Some(problems) && !old.leaving {
        return Ok(None);
    }
    let sql = "UPDATE jobs SET file = ?, line = ?, problems = ?, leaving = 0 WHERE id = ?";
    query(sql)
        .bind(&place.file)
        .bind(place.line as i64)
        .bind(Json(problems))
        .bind(old.id)
        .execute(connection)
        .await?;
    let error = Error::from(problems.to_vec());
    Ok(Some(format!("error: {error}\nhint: {}", error.hint())))
}

async fn record_valid_spec(
    connection: &mut SqliteConnection,
    old: &JobRecord,
    new: &Job,
    commit: Option<&str>,
) -> Result<Option<String>> {
    let inputs = new.inputs_digest();
    let settings = new.settings();
    let is_same_spec = old.inputs.as_ref() == Some(&inputs)
        && old.serve == new.spec.serve
        && old.settings.as_ref() == Some(&settings)
        && old.spec_commit.is_some() == commit.is_some()
        && old.problems.is_none()
        && !old.leaving;
    let has_moved = old.file != new.location.file || old.line != new.location.line as i64;
    if is_same_spec && !has_moved {
        return Ok(None);
    }
    let sql = "UPDATE jobs SET file = ?, line = ?, model = ?, definition = ?, inputs = ?, serve = ?, \
                       settings = ?, problems = NULL, leaving = 0 WHERE id = ?";
    query(sql)
        .bind(&new.location.file)
        .bind(new.location.line as i64)
        .bind(new.origin.to_string())
        .bind(Json(new))
        .bind(&inputs)
        .bind(new.spec.serve.as_ref().map(Json))
        .bind(Json(&settings))
        .bind(old.id)
        .execute(&mut *connection)
        .await?;
    if old.name_waits {
        // If the spec asks for the current release again, no new release will come to end the wait.
        let sql = "UPDATE jobs SET name_waits = 0 WHERE id = ?1 AND inputs = (SELECT inputs FROM builds \
                           WHERE id = (SELECT build FROM releases WHERE job = ?1 ORDER BY id DESC))";
        query(sql).bind(old.id).execute(&mut *connection).await?;
    }
    schedule_upstream_check(connection, old, new, &settings).await?;
    if old.serve != new.spec.serve {
        // The planner may have refused the old serving settings, so a build that failed before its gate runs again.
        let sql = "UPDATE builds SET state = 'outdated' WHERE id = (SELECT max(id) FROM builds WHERE job = ?) \
                           AND state = 'failed' AND report IS NULL AND retry_at IS NULL";
        query(sql).bind(old.id).execute(&mut *connection).await?;
    }
    if old.inputs.is_none() {
        take_over_recent_pins(connection, old.id, &inputs).await?;
    }
    if is_same_spec {
        return Ok(None);
    }
    let of_commit = commit.map(|commit| format!(" of commit {commit:.12}")).unwrap_or_default();
    Ok(Some(format!("read the spec at {}{of_commit}", new.location)))
}

/// Schedules the next check of the Hub as `model.follow` asks, or drops one that no longer applies.
async fn schedule_upstream_check(
    connection: &mut SqliteConnection,
    old: &JobRecord,
    new: &Job,
    settings: &JobSettings,
) -> Result<()> {
    let was_following = old.settings.as_ref().is_some_and(|settings| settings.follow.is_some());
    if let Some(interval) = settings.follow {
        // A job that has a pin already may be far behind, so it checks at once.
        let sql = "UPDATE jobs SET look_at = min(coalesce(look_at, CASE WHEN pins NOT NULL THEN 0 END, ?1), ?1) WHERE id = ?2";
        query(sql).bind(now() + interval).bind(old.id).execute(connection).await?;
    } else if was_following || old.model != Some(new.origin.to_string()) {
        query("UPDATE jobs SET look_at = NULL WHERE id = ?").bind(old.id).execute(connection).await?;
    }
    Ok(())
}

/// Gives a new job the pins of a job with the same inputs that has just been removed, as that was likely a rename.
async fn take_over_recent_pins(connection: &mut SqliteConnection, job: JobId, inputs: &str) -> Result<()> {
    let sql = "UPDATE jobs SET (pins, rebuilt_at) = (SELECT pins, rebuilt_at FROM jobs \
                           WHERE inputs = ? AND removed_at > ? ORDER BY removed_at DESC) WHERE id = ?";
    query(sql).bind(inputs).bind(now() - RENAME_MILLISECONDS).bind(job).execute(connection).await?;
    Ok(())
}
