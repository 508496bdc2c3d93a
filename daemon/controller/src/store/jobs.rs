use std::collections::BTreeMap;

use enginery_artifact::{Pin, runtime_identity};
use enginery_base::clock::now;
use enginery_base::error::{Error, Result};
use enginery_build::History;
use enginery_executor::JobId;
use enginery_model::{Problem, digest};
use enginery_spec::{Job, Serve, Settings};
use sqlx::types::Json;
use sqlx::{FromRow, SqliteConnection, query, query_as, query_scalar};

use super::{Bar, Store, Told};
use crate::source::{Known, Wanted};

/// A spec that goes and comes back under another name within this time keeps its pin.
const RENAME_MILLISECONDS: i64 = 60_000;

#[derive(Debug, Clone, Default, FromRow)]
pub struct Record {
    pub id: JobId,
    pub name: String,
    pub file: String,
    pub line: i64,
    pub model: Option<String>,
    pub inputs: Option<String>,
    #[sqlx(json(nullable))]
    pub serve: Option<Serve>,
    #[sqlx(json(nullable))]
    pub problems: Option<Vec<Problem>>,
    pub rebuilt_at: Option<i64>,
    pub removed_at: Option<i64>,
    #[sqlx(json(nullable))]
    pub settings: Option<Settings>,
    /// The one that last changed the spec.
    pub spec_commit: Option<String>,
    /// By the command; the spec has a say too.
    pub suspended: bool,
    #[sqlx(json(nullable))]
    pub bars: Option<Vec<Bar>>,
    #[sqlx(json(nullable))]
    pub told: Option<Told>,
    /// Its spec is gone, but it answers on until other jobs have taken over its names.
    pub leaving: bool,
    /// It was renamed for another model, and does not answer to the name until that is released.
    pub name_waits: bool,
    /// The commit on the Hub that the model is pinned to.
    #[sqlx(default)]
    pub upstream: Option<String>,
    /// The commit that all jobs are from.
    #[sqlx(default)]
    pub head: Option<String>,
}

impl Record {
    /// Names what the job's release should have been built from. It changes whenever a build is due.
    pub fn goal(&self) -> Option<String> {
        Some(digest::of_value(&(self.inputs.as_ref()?, self.rebuilt_at, runtime_identity())))
    }

    pub fn is_suspended(&self) -> bool {
        self.suspended || self.leaving || self.settings.as_ref().is_some_and(|settings| settings.suspend)
    }

    /// Its name and its aliases, as its last valid spec has them.
    pub fn spec_names(&self) -> Vec<String> {
        let aliases = self.serve.iter().flat_map(|serve| &serve.aliases);
        [&self.name].into_iter().chain(aliases).cloned().collect()
    }

    /// Those of them that it has a right to.
    pub fn claimed_names(&self) -> Vec<String> {
        if self.leaving || self.removed_at.is_some() { Vec::new() } else { self.spec_names() }
    }
}

pub(super) async fn ids(connection: &mut SqliteConnection) -> Result<BTreeMap<String, JobId>> {
    let jobs = query_as("SELECT name, id FROM jobs WHERE removed_at IS NULL").fetch_all(connection).await?;
    Ok(jobs.into_iter().collect())
}

pub(super) async fn record(connection: &mut SqliteConnection, job: JobId) -> Result<Record> {
    let sql = "SELECT id, name, file, line, model, inputs, serve, problems, rebuilt_at, removed_at, settings, spec_commit, \
               suspended, bars, told, leaving, name_waits FROM jobs WHERE id = ?";
    Ok(query_as(sql).bind(job).fetch_one(connection).await?)
}

impl Store {
    pub async fn jobs(&self) -> Result<BTreeMap<String, JobId>> {
        ids(&mut *self.readers.acquire().await?).await
    }

    pub async fn known(&self) -> Result<Vec<Known>> {
        let sql = "SELECT name, file, serve, inputs NOT NULL FROM jobs WHERE removed_at IS NULL ORDER BY id";
        let rows: Vec<(String, String, Option<Json<Serve>>, bool)> =
            query_as(sql).fetch_all(&self.readers).await?;
        let known = rows.into_iter().map(|(name, file, serve, was_valid)| Known {
            was_valid,
            name,
            file,
            aliases: serve.map_or(Vec::new(), |serve| serve.0.aliases),
        });
        Ok(known.collect())
    }

    /// The last valid spec of each job.
    pub async fn definitions(&self) -> Result<Vec<Job>> {
        let sql = "SELECT definition FROM jobs WHERE removed_at IS NULL AND definition NOT NULL";
        let all: Vec<Json<Job>> = query_scalar(sql).fetch_all(&self.readers).await?;
        Ok(all.into_iter().map(|job| job.0).collect())
    }

    /// The one that the jobs are from.
    pub async fn commit(&self) -> Result<Option<String>> {
        Ok(query_scalar("SELECT (SELECT spec_commit FROM source)").fetch_one(&self.readers).await?)
    }

    pub async fn suspend(&self, job: JobId) -> Result<()> {
        query("UPDATE jobs SET suspended = 1 WHERE id = ?").bind(job).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn resume(&self, job: JobId) -> Result<()> {
        query("UPDATE jobs SET suspended = 0, bars = NULL WHERE id = ?")
            .bind(job)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Makes the next build resolve the revision anew and run the gate again. That may mend what kept
    /// crashing, so only a rollback holds.
    pub async fn rebuild(&self, job: JobId) -> Result<()> {
        let sql = "UPDATE jobs SET pins = NULL, rebuilt_at = max(?, coalesce(rebuilt_at, 0) + 1), \
                   bars = (SELECT json_group_array(json(value)) FROM json_each(bars) WHERE value -> 'rollback' NOT NULL) WHERE id = ?";
        query(sql).bind(now()).bind(job).execute(&self.writer).await?;
        Ok(())
    }

    /// A build from before the last `rebuild` or upstream update pins nothing.
    pub async fn pin(&self, job: JobId, pin: &Pin, rebuilt_at: Option<i64>) -> Result<()> {
        let sql =
            "UPDATE jobs SET pins = json_patch(?, coalesce(pins, '{}')) WHERE id = ? AND rebuilt_at IS ?";
        query(sql)
            .bind(Json(BTreeMap::from([(pin.origin(), pin)])))
            .bind(job)
            .bind(rebuilt_at)
            .execute(&self.writer)
            .await?;
        Ok(())
    }
}

pub(super) async fn definition(connection: &mut SqliteConnection, job: JobId) -> Result<(Job, History)> {
    let sql = "SELECT definition, coalesce(pins, '{}'), rebuilt_at FROM jobs WHERE id = ?";
    let (Json(definition), Json(pins), rebuilt_at): (Json<Job>, Json<BTreeMap<String, Pin>>, _) =
        query_as(sql).bind(job).fetch_one(connection).await?;
    Ok((definition, History { pins, rebuilt_at, ..History::default() }))
}

/// Returns what changed, in words.
pub(super) async fn update(
    connection: &mut SqliteConnection,
    job: JobId,
    wanted: &Wanted,
    commit: Option<&str>,
) -> Result<Option<String>> {
    let old = record(connection, job).await?;
    match wanted {
        Wanted::Unchanged => Ok(None),
        Wanted::Broken { place, problems, aliases } => {
            let sql = "UPDATE jobs SET broken_aliases = ?1 WHERE id = ?2 AND broken_aliases IS NOT ?1";
            query(sql).bind(Json(aliases)).bind(job).execute(&mut *connection).await?;
            if old.problems.as_ref() == Some(problems) && !old.leaving {
                return Ok(None);
            }
            let update = query("UPDATE jobs SET file = ?, line = ?, problems = ?, leaving = 0 WHERE id = ?");
            update
                .bind(&place.file)
                .bind(place.line as i64)
                .bind(Json(problems))
                .bind(job)
                .execute(connection)
                .await?;
            let error = Error::from(problems.clone());
            Ok(Some(format!("error: {error}\nhint: {}", error.hint())))
        }
        Wanted::Valid(new) => {
            let (inputs, settings) = (new.inputs(), new.settings());
            let same = old.inputs.as_ref() == Some(&inputs)
                && old.serve == new.spec.serve
                && old.settings.as_ref() == Some(&settings)
                && old.spec_commit.is_some() == commit.is_some()
                && old.problems.is_none()
                && !old.leaving;
            if same && old.file == new.place.file && old.line == new.place.line as i64 {
                return Ok(None);
            }
            let sql = "UPDATE jobs SET file = ?, line = ?, model = ?, definition = ?, inputs = ?, serve = ?, \
                       settings = ?, problems = NULL, leaving = 0 WHERE id = ?";
            let update =
                query(sql).bind(&new.place.file).bind(new.place.line as i64).bind(new.origin.to_string());
            let update = update
                .bind(Json(new))
                .bind(&inputs)
                .bind(new.spec.serve.as_ref().map(Json))
                .bind(Json(&settings))
                .bind(job);
            update.execute(&mut *connection).await?;
            if old.name_waits {
                // A spec that asks for the release again gets no new one.
                let sql = "UPDATE jobs SET name_waits = 0 WHERE id = ?1 AND inputs = (SELECT inputs FROM builds \
                           WHERE id = (SELECT build FROM releases WHERE job = ?1 ORDER BY id DESC))";
                query(sql).bind(job).execute(&mut *connection).await?;
            }
            if let Some(follow) = settings.follow {
                // A job that has been pinned for a while looks at once.
                let sql = "UPDATE jobs SET look_at = min(coalesce(look_at, CASE WHEN pins NOT NULL THEN 0 END, ?1), ?1) WHERE id = ?2";
                query(sql).bind(now() + follow).bind(job).execute(&mut *connection).await?;
            } else if old.settings.as_ref().is_some_and(|old| old.follow.is_some())
                || old.model != Some(new.origin.to_string())
            {
                query("UPDATE jobs SET look_at = NULL WHERE id = ?")
                    .bind(job)
                    .execute(&mut *connection)
                    .await?;
            }
            if old.serve != new.spec.serve {
                // The plan may have refused those settings.
                let sql = "UPDATE builds SET state = 'outdated' WHERE id = (SELECT max(id) FROM builds WHERE job = ?) \
                           AND state = 'failed' AND report IS NULL AND retry_at IS NULL";
                query(sql).bind(job).execute(&mut *connection).await?;
            }
            if old.inputs.is_none() {
                let sql = "UPDATE jobs SET (pins, rebuilt_at) = (SELECT pins, rebuilt_at FROM jobs \
                           WHERE inputs = ? AND removed_at > ? ORDER BY removed_at DESC) WHERE id = ?";
                query(sql)
                    .bind(&inputs)
                    .bind(now() - RENAME_MILLISECONDS)
                    .bind(job)
                    .execute(connection)
                    .await?;
            }
            let of = commit.map(|commit| format!(" of commit {commit:.12}")).unwrap_or_default();
            Ok((!same).then(|| format!("read the spec at {}{of}", new.place)))
        }
    }
}
