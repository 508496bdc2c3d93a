//! Reads jobs, and records what users and builds change about them.

use std::collections::BTreeMap;

use enginery_artifact::HubPin;
use enginery_base::clock::now;
use enginery_base::error::Result;
use enginery_build::BuildHistory;
use enginery_executor::JobId;
use enginery_spec::{Job, Serve};
use sqlx::types::Json;
use sqlx::{SqliteConnection, query, query_as, query_scalar};

use super::database::Store;
use super::job_record::JobRecord;
use crate::source::KnownJob;

impl Store {
    /// Returns the ids of the jobs that are not removed, by name.
    pub async fn job_ids(&self) -> Result<BTreeMap<String, JobId>> {
        ids(&mut *self.readers.acquire().await?).await
    }

    /// Returns the jobs that are not removed, oldest first.
    pub async fn known_jobs(&self) -> Result<Vec<KnownJob>> {
        let sql = "SELECT name, file, serve, inputs NOT NULL FROM jobs WHERE removed_at IS NULL ORDER BY id";
        let rows: Vec<(String, String, Option<Json<Serve>>, bool)> =
            query_as(sql).fetch_all(&self.readers).await?;
        let known = rows.into_iter().map(|(name, file, serve, was_valid)| KnownJob {
            was_valid,
            name,
            file,
            aliases: serve.map_or(Vec::new(), |serve| serve.0.aliases),
        });
        Ok(known.collect())
    }

    /// Returns the last valid spec of each job.
    pub async fn definitions(&self) -> Result<Vec<Job>> {
        let sql = "SELECT definition FROM jobs WHERE removed_at IS NULL AND definition NOT NULL";
        let specs: Vec<Json<Job>> = query_scalar(sql).fetch_all(&self.readers).await?;
        Ok(specs.into_iter().map(|job| job.0).collect())
    }

    /// Returns the git commit that the jobs are from.
    pub async fn source_commit(&self) -> Result<Option<String>> {
        Ok(query_scalar("SELECT (SELECT spec_commit FROM source)").fetch_one(&self.readers).await?)
    }

    pub async fn suspend(&self, job: JobId) -> Result<()> {
        query("UPDATE jobs SET suspended = 1 WHERE id = ?").bind(job).execute(&self.writer).await?;
        Ok(())
    }

    /// Lifts the job's suspension, and removes all its blockers.
    pub async fn resume(&self, job: JobId) -> Result<()> {
        query("UPDATE jobs SET suspended = 0, bars = NULL WHERE id = ?")
            .bind(job)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Makes the next build resolve the revision anew and run the gate again. That may fix an engine that kept
    /// crashing, so only the blockers of rollbacks stay.
    pub async fn rebuild(&self, job: JobId) -> Result<()> {
        let sql = "UPDATE jobs SET pins = NULL, rebuilt_at = max(?, coalesce(rebuilt_at, 0) + 1), \
                   bars = (SELECT json_group_array(json(value)) FROM json_each(bars) WHERE value -> 'rollback' NOT NULL) WHERE id = ?";
        query(sql).bind(now()).bind(job).execute(&self.writer).await?;
        Ok(())
    }

    /// Records the commit that a build has resolved an origin to, unless the origin has a pin already. `rebuilt_at`
    /// is from when the build began, so a build from before the last rebuild or upstream update pins nothing.
    pub async fn record_pin(&self, job: JobId, pin: &HubPin, rebuilt_at: Option<i64>) -> Result<()> {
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

/// Returns the ids of the jobs that are not removed, by name.
pub(super) async fn ids(connection: &mut SqliteConnection) -> Result<BTreeMap<String, JobId>> {
    let jobs = query_as("SELECT name, id FROM jobs WHERE removed_at IS NULL").fetch_all(connection).await?;
    Ok(jobs.into_iter().collect())
}

pub(super) async fn record(connection: &mut SqliteConnection, job: JobId) -> Result<JobRecord> {
    let sql = "SELECT id, name, file, line, model, inputs, serve, problems, rebuilt_at, removed_at, settings, spec_commit, \
               suspended, bars, told, leaving, name_waits FROM jobs WHERE id = ?";
    Ok(query_as(sql).bind(job).fetch_one(connection).await?)
}

/// Returns the job's last valid spec, and its pins.
pub(super) async fn definition(connection: &mut SqliteConnection, job: JobId) -> Result<(Job, BuildHistory)> {
    let sql = "SELECT definition, coalesce(pins, '{}'), rebuilt_at FROM jobs WHERE id = ?";
    let (Json(definition), Json(pins), rebuilt_at): (Json<Job>, Json<BTreeMap<String, HubPin>>, _) =
        query_as(sql).bind(job).fetch_one(connection).await?;
    Ok((definition, BuildHistory { pins, rebuilt_at, ..BuildHistory::default() }))
}
