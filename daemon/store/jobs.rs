use std::collections::BTreeMap;

use enginery_model::{Problem, digest};
use sqlx::types::Json;
use sqlx::{FromRow, SqliteConnection, query, query_as, query_scalar};

use super::{JobId, Store};
use crate::build::{History, runtime_identity};
use crate::error::{Error, Result};
use crate::host::now;
use crate::hub::Pin;
use crate::source::{Known, Wanted};
use crate::spec::{Job, Origin, Serve};

/// A spec that goes and comes back under another name within this time keeps its pin.
const RENAME_MILLISECONDS: i64 = 60_000;

#[derive(Debug, Clone, Default, FromRow)]
pub struct Record {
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
}

/// A job whose spec is not what it was.
pub struct Change {
    pub job: JobId,
    pub name: String,
    pub what: String,
}

impl Record {
    /// Names what the job's release should have been built from. It changes whenever a build is due.
    pub fn goal(&self) -> Option<String> {
        Some(digest::of_value(&(self.inputs.as_ref()?, self.rebuilt_at, runtime_identity())))
    }
}

pub(super) async fn record(connection: &mut SqliteConnection, job: JobId) -> Result<Record> {
    let sql = "SELECT name, file, line, model, inputs, serve, problems, rebuilt_at, removed_at FROM jobs WHERE id = ?";
    Ok(query_as(sql).bind(job).fetch_one(connection).await?)
}

impl Store {
    pub async fn jobs(&self) -> Result<BTreeMap<String, JobId>> {
        let jobs =
            query_as("SELECT name, id FROM jobs WHERE removed_at IS NULL").fetch_all(&self.readers).await?;
        Ok(jobs.into_iter().collect())
    }

    pub async fn known(&self) -> Result<Vec<Known>> {
        let sql = "SELECT name, file, serve FROM jobs WHERE removed_at IS NULL ORDER BY id";
        let rows: Vec<(String, String, Option<Json<Serve>>)> = query_as(sql).fetch_all(&self.readers).await?;
        let known = rows.into_iter().map(|(name, file, serve)| Known {
            name,
            file,
            aliases: serve.map_or(Vec::new(), |serve| serve.0.aliases),
        });
        Ok(known.collect())
    }

    /// Makes the jobs those that are wanted, all at once. A reading that changes nothing writes nothing.
    pub async fn apply(&self, wanted: &BTreeMap<String, Wanted>) -> Result<Vec<Change>> {
        let existing = self.jobs().await?;
        let mut transaction = self.write().await?;
        let mut changes = Vec::new();
        for (name, &job) in existing.iter().filter(|(name, _)| !wanted.contains_key(*name)) {
            query("UPDATE jobs SET removed_at = ? WHERE id = ?")
                .bind(now())
                .bind(job)
                .execute(&mut *transaction)
                .await?;
            changes.push(Change { job, name: name.clone(), what: "the spec is gone".into() });
        }
        for (name, wanted) in wanted {
            let job = match existing.get(name) {
                Some(job) => *job,
                None => {
                    let sql =
                        "INSERT INTO jobs (name, file, line, created_at) VALUES (?, '', 0, ?) RETURNING id";
                    query_scalar(sql).bind(name).bind(now()).fetch_one(&mut *transaction).await?
                }
            };
            let what = update(&mut transaction, job, wanted).await?;
            changes.extend(what.map(|what| Change { job, name: name.clone(), what }));
        }
        transaction.commit().await?;
        Ok(changes)
    }

    /// Makes the next build resolve the revision anew and run the gate again.
    pub async fn rebuild(&self, job: JobId) -> Result<()> {
        let sql =
            "UPDATE jobs SET pins = NULL, rebuilt_at = max(?, coalesce(rebuilt_at, 0) + 1) WHERE id = ?";
        query(sql).bind(now()).bind(job).execute(&self.writer).await?;
        Ok(())
    }

    /// A build from before the last `rebuild` pins nothing.
    pub async fn pin(&self, job: JobId, pin: &Pin, rebuilt_at: Option<i64>) -> Result<()> {
        let sql =
            "UPDATE jobs SET pins = json_patch(coalesce(pins, '{}'), ?) WHERE id = ? AND rebuilt_at IS ?";
        let model = Origin::Hub { repo: pin.repo.clone(), revision: pin.revision.clone() };
        query(sql)
            .bind(Json(BTreeMap::from([(model.to_string(), pin)])))
            .bind(job)
            .bind(rebuilt_at)
            .execute(&self.writer)
            .await?;
        Ok(())
    }
}

pub(super) async fn definition(connection: &mut SqliteConnection, job: JobId) -> Result<(Job, History)> {
    let sql = "SELECT definition, coalesce(pins, '{}'), rebuilt_at FROM jobs WHERE id = ?";
    let (Json(definition), Json(mut pins), rebuilt_at): (Json<Job>, Json<BTreeMap<String, Pin>>, _) =
        query_as(sql).bind(job).fetch_one(connection).await?;
    let pin = pins.remove(&definition.origin.to_string());
    Ok((definition, History { pin, rebuilt_at }))
}

/// Returns what changed, in words.
async fn update(connection: &mut SqliteConnection, job: JobId, wanted: &Wanted) -> Result<Option<String>> {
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
            let inputs = new.inputs();
            let same =
                old.inputs.as_ref() == Some(&inputs) && old.serve == new.spec.serve && old.problems.is_none();
            if same && old.file == new.place.file && old.line == new.place.line as i64 {
                return Ok(None);
            }
            let sql = "UPDATE jobs SET file = ?, line = ?, model = ?, definition = ?, inputs = ?, serve = ?, \
                       problems = NULL WHERE id = ?";
            let update =
                query(sql).bind(&new.place.file).bind(new.place.line as i64).bind(new.origin.to_string());
            let update =
                update.bind(Json(new)).bind(&inputs).bind(new.spec.serve.as_ref().map(Json)).bind(job);
            update.execute(&mut *connection).await?;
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
            Ok((!same).then(|| format!("read the spec at {}", new.place)))
        }
    }
}
