//! Makes the recorded jobs match a reading of the source: it adds, updates, renames and removes them.

use std::collections::BTreeMap;

use enginery_base::clock::now;
use enginery_base::error::Result;
use enginery_executor::JobId;
use enginery_spec::Job;
use sqlx::types::Json;
use sqlx::{FromRow, SqliteConnection, query, query_as, query_scalar};

use super::database::Store;
use super::job_record::JobRecord;
use super::renames::{self, Rename};
use super::{job_update, jobs};
use crate::source::DesiredJob;

/// A job that a reading has changed.
pub struct JobChange {
    pub job: JobId,
    pub name: String,
    /// What changed, in words for the job's log.
    pub description: String,
    pub is_removal: bool,
}

/// A spec's claim to a name, as its job's name or as an alias.
#[derive(Debug, Clone, PartialEq, FromRow)]
pub struct NameClaim {
    pub name: String,
    pub job: JobId,
    pub job_name: String,
}

impl JobChange {
    fn edit(job: JobId, name: &str, description: String) -> Self {
        Self { job, name: name.into(), description, is_removal: false }
    }

    fn removal(job: JobId, name: &str, description: &str) -> Self {
        Self { job, name: name.into(), description: description.into(), is_removal: true }
    }
}

impl Store {
    /// Changes all jobs in one transaction. A reading that changes nothing writes nothing. Jobs that are the same in
    /// `last_applied` are skipped.
    pub async fn apply_specs(
        &self,
        wanted: &BTreeMap<String, DesiredJob>,
        last_applied: &BTreeMap<String, DesiredJob>,
        commit: Option<&str>,
    ) -> Result<Vec<JobChange>> {
        let is_new_commit = self.source_commit().await?.as_deref() != commit;
        let mut transaction = self.write().await?;
        let connection = &mut *transaction;
        if is_new_commit {
            let sql = "REPLACE INTO source (id, spec_commit) VALUES (1, ?)";
            query(sql).bind(commit).execute(&mut *connection).await?;
        }
        let mut existing = jobs::ids(connection).await?;
        let mut gone = Vec::new();
        for (_, &job) in existing.iter().filter(|(name, _)| !wanted.contains_key(*name)) {
            gone.push(jobs::record(connection, job).await?);
        }
        let edited: Vec<_> =
            wanted.iter().filter(|(name, wanted)| last_applied.get(*name) != Some(wanted)).collect();
        let held = if edited.is_empty() { Vec::new() } else { renames::held_jobs(connection).await? };
        let renames = find_renames(connection, &edited, &gone, &held, &mut existing).await?;

        let mut changes = Vec::new();
        for rename in &renames {
            let job = rename.old.id;
            let name = &rename.new.name;
            // Another job may have the new name already, if its spec has never been valid. The renamed job replaces it.
            if let Some(placeholder) = existing.insert(name.clone(), job) {
                remove(connection, placeholder).await?;
                changes.push(JobChange::removal(placeholder, name, "its spec continues another job"));
            }
            rename.record(connection).await?;
            gone.retain(|old| old.id != job);
            changes.push(JobChange::edit(job, name, format!("renamed from `{}`", rename.old.name)));
        }
        for (name, spec) in edited {
            let job = match existing.get(name) {
                Some(job) => *job,
                None => add(connection, name).await?,
            };
            let old = match renames.iter().find(|rename| rename.old.id == job) {
                Some(rename) => rename.old.clone(),
                None => jobs::record(connection, job).await?,
            };
            if let DesiredJob::Valid(new) = spec {
                renames::inherit_holds(connection, &old, new, &held, wanted).await?;
            }
            if let Some(description) = job_update::update_job(connection, job, spec, commit).await? {
                let sql = "UPDATE jobs SET spec_commit = ? WHERE id = ?";
                query(sql).bind(commit).bind(job).execute(&mut *connection).await?;
                changes.push(JobChange::edit(job, name, description));
            }
        }
        changes.extend(remove_or_hand_over(connection, &gone).await?);
        keep_old_names_as_aliases(connection, &renames).await?;
        transaction.commit().await?;
        Ok(changes)
    }

    /// Removes a job that has handed over its last name, unless its spec has come back meanwhile.
    pub async fn remove_if_leaving(&self, job: JobId) -> Result<()> {
        let sql = "UPDATE jobs SET removed_at = ?, leaving = 0 WHERE id = ? AND leaving";
        query(sql).bind(now()).bind(job).execute(&self.writer).await?;
        Ok(())
    }
}

/// Finds, for each spec that has no job, an earlier job that it continues. In order of preference, that is:
///
/// 1. a job whose spec is `gone` in this very reading, because it is still serving;
/// 2. a removed job of the same name, which is no rename, and is added to `existing`;
/// 3. a removed job among those `held` by a rollback.
async fn find_renames<'a>(
    connection: &mut SqliteConnection,
    edited: &[(&String, &'a DesiredJob)],
    gone: &[JobRecord],
    held: &[JobRecord],
    existing: &mut BTreeMap<String, JobId>,
) -> Result<Vec<Rename<'a>>> {
    let mut newcomers: Vec<&Job> = Vec::new();
    for &(name, wanted) in edited {
        let DesiredJob::Valid(job) = wanted else { continue };
        let was_valid = match existing.get(name) {
            Some(&job) => jobs::record(connection, job).await?.inputs.is_some(),
            None => false,
        };
        if !was_valid {
            newcomers.push(job);
        }
    }
    let mut renames = renames::pair(gone, &newcomers);
    let is_paired = |name: &String| renames.iter().any(|rename| rename.new.name == *name);
    newcomers.retain(|job| !is_paired(&job.name));

    for &(name, wanted) in edited {
        if !existing.contains_key(name)
            && !is_paired(name)
            && let Some(job) = revive(connection, name, wanted).await?
        {
            existing.insert(name.clone(), job);
            newcomers.retain(|job| job.name != *name);
        }
    }
    let mut removed = held.to_vec();
    removed.retain(|job| job.removed_at.is_some() && !existing.values().any(|id| *id == job.id));
    renames.extend(renames::pair(&removed, &newcomers));
    Ok(renames)
}

/// Returns the claims of all specs to any of these names.
pub(super) async fn claims_to(connection: &mut SqliteConnection, names: &[String]) -> Result<Vec<NameClaim>> {
    let sql = "WITH live AS (SELECT id, name, inputs, serve, problems, broken_aliases FROM jobs WHERE removed_at IS NULL AND NOT leaving) \
               SELECT * FROM ( \
                   SELECT name, id AS job, name AS job_name FROM live WHERE serve NOT NULL OR inputs IS NULL \
                   UNION SELECT value, live.id, live.name FROM live, json_each(serve, '$.aliases') \
                   UNION SELECT value, live.id, live.name FROM live, json_each(broken_aliases) WHERE problems NOT NULL \
               ) WHERE name IN (SELECT value FROM json_each(?))";
    Ok(query_as(sql).bind(Json(names)).fetch_all(connection).await?)
}

/// Removes the jobs whose specs are gone. If another spec has taken a job's name or alias, the job is only marked as
/// leaving, and keeps answering to that name until the other spec's job does.
async fn remove_or_hand_over(
    connection: &mut SqliteConnection,
    gone: &[JobRecord],
) -> Result<Vec<JobChange>> {
    let gone: Vec<_> = gone.iter().filter(|job| !job.leaving).collect();
    // All are marked first, so that none of them counts as a claimant below.
    for job in &gone {
        query("UPDATE jobs SET leaving = 1 WHERE id = ?").bind(job.id).execute(&mut *connection).await?;
    }
    let mut changes = Vec::new();
    for job in gone {
        let sql = "SELECT value FROM json_each((SELECT serve FROM releases WHERE job = ? ORDER BY id DESC), '$.aliases')";
        let mut names: Vec<String> = query_scalar(sql).bind(job.id).fetch_all(&mut *connection).await?;
        names.push(job.name.clone());
        if claims_to(connection, &names).await?.is_empty() {
            remove(connection, job.id).await?;
        }
        changes.push(JobChange::removal(job.id, &job.name, "the spec is gone"));
    }
    Ok(changes)
}

/// Makes each renamed job answer to its old name for now, if a spec still claims that name.
async fn keep_old_names_as_aliases(connection: &mut SqliteConnection, renames: &[Rename<'_>]) -> Result<()> {
    for rename in renames {
        let has_answered = rename.old.removed_at.is_none() && !rename.old.name_waits;
        if has_answered && !claims_to(connection, std::slice::from_ref(&rename.old.name)).await?.is_empty() {
            rename.keep_old_name(connection).await?;
        }
    }
    Ok(())
}

async fn remove(connection: &mut SqliteConnection, job: JobId) -> Result<()> {
    let sql = "UPDATE jobs SET removed_at = ?, leaving = 0 WHERE id = ?";
    query(sql).bind(now()).bind(job).execute(connection).await?;
    Ok(())
}

/// Restores the last removed job of this name, if it has state that must survive the deletion and return of its spec:
/// a blocked release, a suspension, or the release that `validate.eval` compares with.
async fn revive(connection: &mut SqliteConnection, name: &str, wanted: &DesiredJob) -> Result<Option<JobId>> {
    let has_eval = matches!(wanted, DesiredJob::Valid(job) if job.cases.is_some());
    // A list of problems, even an empty one, makes any spec count as a change.
    let sql = "UPDATE jobs SET removed_at = NULL, problems = '[]' \
               WHERE id = (SELECT id FROM jobs WHERE name = ? ORDER BY removed_at DESC, id DESC) \
               AND (? OR suspended OR json_array_length(bars) > 0) RETURNING id";
    Ok(query_scalar(sql).bind(name).bind(has_eval).fetch_optional(connection).await?)
}

async fn add(connection: &mut SqliteConnection, name: &str) -> Result<JobId> {
    let sql = "INSERT INTO jobs (name, file, line, created_at) VALUES (?, '', 0, ?) RETURNING id";
    Ok(query_scalar(sql).bind(name).bind(now()).fetch_one(connection).await?)
}
