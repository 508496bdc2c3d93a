//! A job's releases and builds, as `enginery history` shows them.

use std::collections::BTreeMap;

use enginery_base::error::Result;
use enginery_base::state::StateFolder;
use enginery_executor::JobId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::{FromRow, query_as};

use super::builds::BuildState;
use super::database::Store;
use super::job_record::JobRecord;
use super::release::ReleaseCause;

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Past")]
pub struct JobHistory {
    /// The last 100 releases, newest first. The first is the current one.
    pub releases: Vec<PastRelease>,
    /// The last 100 builds, newest first.
    pub builds: Vec<PastBuild>,
}

#[derive(Serialize, Deserialize, JsonSchema, FromRow)]
pub struct PastRelease {
    pub engine: String,
    pub build: i64,
    pub cause: ReleaseCause,
    /// The git commit that its spec is from.
    pub commit: Option<String>,
    /// The model's commit on the Hub.
    pub revision: Option<String>,
    pub created_at: String,
    /// The ids of its adapters, by their names.
    #[serde(default)]
    #[sqlx(skip)]
    pub adapters: BTreeMap<String, String>,
    /// Whether the engine and its adapters are still there to roll back to.
    #[sqlx(skip)]
    pub kept: bool,
    /// Whether it stays unreleased until `resume`.
    #[sqlx(skip)]
    #[serde(rename = "barred")]
    pub blocked: bool,
    /// Whether a later gate has shown it to be a wrong model. It is then never served again.
    #[serde(default)]
    #[sqlx(skip)]
    pub wrong: bool,
}

#[derive(Serialize, Deserialize, JsonSchema, FromRow)]
pub struct PastBuild {
    pub id: i64,
    pub state: BuildState,
    /// The git commit that its spec is from.
    pub commit: Option<String>,
    /// The model's commit on the Hub.
    pub revision: Option<String>,
    /// This and the figures are null for a build that did not reach the gate.
    pub engine: Option<String>,
    pub weights: Option<String>,
    pub bytes: Option<i64>,
    pub kl_mean: Option<f64>,
    pub top1: Option<f64>,
    pub error: Option<String>,
    pub started_at: String,
    pub seconds: Option<f64>,
}

impl Store {
    /// Returns the history as far as the rows have it. Each release's `adapters` and flags are left unset.
    pub async fn history_rows(&self, job: JobId) -> Result<JobHistory> {
        let releases = "SELECT engine, build, cause, r.spec_commit AS \"commit\", report ->> 'commit' AS revision, \
                        strftime('%Y-%m-%dT%H:%M:%SZ', created_at / 1000, 'unixepoch') AS created_at \
                        FROM releases r JOIN builds ON builds.id = build WHERE r.job = ? ORDER BY r.id DESC LIMIT 100";
        let builds = "SELECT id, state, spec_commit AS \"commit\", report ->> 'commit' AS revision, engine, \
                      report ->> '$.precision.weights' AS weights, report ->> 'bytes' AS bytes, \
                      CAST(report ->> 'kl_mean' AS REAL) AS kl_mean, CAST(report ->> 'top1' AS REAL) AS top1, \
                      error ->> '$.problems[0].message' AS error, (ended_at - started_at) / 1000.0 AS seconds, \
                      strftime('%Y-%m-%dT%H:%M:%SZ', started_at / 1000, 'unixepoch') AS started_at \
                      FROM builds WHERE job = ? ORDER BY id DESC LIMIT 100";
        Ok(JobHistory {
            releases: query_as(releases).bind(job).fetch_all(&self.readers).await?,
            builds: query_as(builds).bind(job).fetch_all(&self.readers).await?,
        })
    }

    /// Returns the complete history, with the fields that depend on the state folder and on the job's blockers.
    pub async fn history(&self, job: &JobRecord, state: &StateFolder) -> Result<JobHistory> {
        let mut past = self.history_rows(job.id).await?;
        for earlier in self.past_releases(job.id, state).await? {
            let release = &earlier.release;
            for row in past.releases.iter_mut().filter(|row| row.build == release.build) {
                let adapters = release.report.attached.adapters.iter();
                row.adapters = adapters.map(|(name, adapter)| (name.clone(), adapter.id.clone())).collect();
                row.kept = earlier.is_kept;
                row.blocked = job.blocks(release);
                row.wrong = release.refutation.is_some();
            }
        }
        Ok(past)
    }
}
