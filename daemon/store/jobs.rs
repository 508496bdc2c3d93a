use std::collections::BTreeMap;

use enginery_model::{Problem, digest};
use sqlx::types::Json;
use sqlx::{FromRow, SqliteConnection, query, query_as, query_scalar};

use super::{Bar, JobId, Store, Told};
use crate::build::{History, runtime_identity};
use crate::clock::now;
use crate::error::{Error, Result};
use crate::hub::Pin;
use crate::source::{Known, Wanted};
use crate::spec::{Job, Serve, Settings};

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
    /// The commit on the Hub that the model is pinned to.
    #[sqlx(default)]
    pub upstream: Option<String>,
    /// The commit that all jobs are from.
    #[sqlx(default)]
    pub head: Option<String>,
}

/// A job whose spec is not what it was.
pub struct Change {
    pub job: JobId,
    pub name: String,
    pub what: String,
    pub is_removal: bool,
}

impl Record {
    /// Names what the job's release should have been built from. It changes whenever a build is due.
    pub fn goal(&self) -> Option<String> {
        Some(digest::of_value(&(self.inputs.as_ref()?, self.rebuilt_at, runtime_identity())))
    }

    pub fn is_suspended(&self) -> bool {
        self.suspended || self.settings.as_ref().is_some_and(|settings| settings.suspend)
    }

    pub fn is_barred(&self, engine: &str) -> bool {
        self.bars.iter().flatten().any(|bar| bar.engine() == engine)
    }
}

pub(super) async fn record(connection: &mut SqliteConnection, job: JobId) -> Result<Record> {
    let sql = "SELECT id, name, file, line, model, inputs, serve, problems, rebuilt_at, removed_at, settings, spec_commit, \
               suspended, bars, told FROM jobs WHERE id = ?";
    Ok(query_as(sql).bind(job).fetch_one(connection).await?)
}

impl Store {
    pub async fn jobs(&self) -> Result<BTreeMap<String, JobId>> {
        let jobs =
            query_as("SELECT name, id FROM jobs WHERE removed_at IS NULL").fetch_all(&self.readers).await?;
        Ok(jobs.into_iter().collect())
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

    /// Makes the jobs those that are wanted, all at once. A reading that changes nothing writes nothing.
    /// Jobs that are as in `before`, which was applied last, are not looked at.
    pub async fn apply(
        &self,
        wanted: &BTreeMap<String, Wanted>,
        before: &BTreeMap<String, Wanted>,
        commit: Option<&str>,
    ) -> Result<Vec<Change>> {
        let (existing, is_new) = (self.jobs().await?, self.commit().await?.as_deref() != commit);
        let mut transaction = self.write().await?;
        if is_new {
            query("REPLACE INTO source (id, spec_commit) VALUES (1, ?)")
                .bind(commit)
                .execute(&mut *transaction)
                .await?;
        }
        let mut changes = Vec::new();
        for (name, &job) in existing.iter().filter(|(name, _)| !wanted.contains_key(*name)) {
            query("UPDATE jobs SET removed_at = ? WHERE id = ?")
                .bind(now())
                .bind(job)
                .execute(&mut *transaction)
                .await?;
            changes.push(Change {
                job,
                name: name.clone(),
                what: "the spec is gone".into(),
                is_removal: true,
            });
        }
        for (name, wanted) in wanted.iter().filter(|(name, wanted)| before.get(*name) != Some(wanted)) {
            let job = match existing.get(name) {
                Some(job) => *job,
                None => add(&mut transaction, name, wanted).await?,
            };
            if let Some(what) = update(&mut transaction, job, wanted, commit).await? {
                query("UPDATE jobs SET spec_commit = ? WHERE id = ?")
                    .bind(commit)
                    .bind(job)
                    .execute(&mut *transaction)
                    .await?;
                changes.push(Change { job, name: name.clone(), what, is_removal: false });
            }
        }
        transaction.commit().await?;
        Ok(changes)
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

/// A spec that goes and comes back must not shake off a rollback, a suspension or the release that
/// `validate.eval` compares with, so such a job takes up its last life again.
async fn add(connection: &mut SqliteConnection, name: &str, wanted: &Wanted) -> Result<JobId> {
    let has_eval = matches!(wanted, Wanted::Valid(job) if job.cases.is_some());
    // With a list of problems, even an empty one, any spec counts as a change.
    let sql = "UPDATE jobs SET removed_at = NULL, problems = '[]' WHERE id = (SELECT max(id) FROM jobs WHERE name = ?) \
                   AND (? OR suspended OR json_array_length(bars) > 0) RETURNING id";
    if let Some(job) = query_scalar(sql).bind(name).bind(has_eval).fetch_optional(&mut *connection).await? {
        return Ok(job);
    }
    let sql = "INSERT INTO jobs (name, file, line, created_at) VALUES (?, '', 0, ?) RETURNING id";
    Ok(query_scalar(sql).bind(name).bind(now()).fetch_one(connection).await?)
}

/// Returns what changed, in words.
async fn update(
    connection: &mut SqliteConnection,
    job: JobId,
    wanted: &Wanted,
    commit: Option<&str>,
) -> Result<Option<String>> {
    let old = record(connection, job).await?;
    match wanted {
        Wanted::Unchanged => Ok(None),
        Wanted::Broken { problems, .. } if old.problems.as_ref() == Some(problems) => Ok(None),
        Wanted::Broken { place, problems } => {
            let update = query("UPDATE jobs SET file = ?, line = ?, problems = ? WHERE id = ?");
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
                && old.problems.is_none();
            if same && old.file == new.place.file && old.line == new.place.line as i64 {
                return Ok(None);
            }
            let sql = "UPDATE jobs SET file = ?, line = ?, model = ?, definition = ?, inputs = ?, serve = ?, \
                       settings = ?, problems = NULL WHERE id = ?";
            let update =
                query(sql).bind(&new.place.file).bind(new.place.line as i64).bind(new.origin.to_string());
            let update = update
                .bind(Json(new))
                .bind(&inputs)
                .bind(new.spec.serve.as_ref().map(Json))
                .bind(Json(&settings))
                .bind(job);
            update.execute(&mut *connection).await?;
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
