//! A job's past, as `enginery history` shows it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::{FromRow, query_as};

use super::{BuildState, Cause, JobId, Store};
use crate::error::Result;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Past {
    /// The last 100, newest first. The first is the current one.
    pub releases: Vec<PastRelease>,
    /// The last 100, newest first.
    pub builds: Vec<PastBuild>,
}

#[derive(Serialize, Deserialize, JsonSchema, FromRow)]
pub struct PastRelease {
    pub engine: String,
    pub build: i64,
    pub cause: Cause,
    /// Of the spec, if that is in git.
    pub commit: Option<String>,
    /// The model's commit on the Hub.
    pub revision: Option<String>,
    pub created_at: String,
    /// Whether the engine is still there to roll back to.
    #[sqlx(skip)]
    pub kept: bool,
    /// Whether it stays unreleased until `resume`.
    #[sqlx(skip)]
    pub barred: bool,
}

#[derive(Serialize, Deserialize, JsonSchema, FromRow)]
pub struct PastBuild {
    pub id: i64,
    pub state: BuildState,
    pub commit: Option<String>,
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
    pub async fn past(&self, job: JobId) -> Result<Past> {
        let releases = "SELECT engine, build, cause, r.spec_commit AS \"commit\", report ->> 'commit' AS revision, \
                        strftime('%Y-%m-%dT%H:%M:%SZ', created_at / 1000, 'unixepoch') AS created_at \
                        FROM releases r JOIN builds ON builds.id = build WHERE r.job = ? ORDER BY r.id DESC LIMIT 100";
        let builds = "SELECT id, state, spec_commit AS \"commit\", report ->> 'commit' AS revision, engine, \
                      report ->> '$.precision.weights' AS weights, report ->> 'bytes' AS bytes, \
                      CAST(report ->> 'kl_mean' AS REAL) AS kl_mean, CAST(report ->> 'top1' AS REAL) AS top1, \
                      error ->> '$.problems[0].message' AS error, (ended_at - started_at) / 1000.0 AS seconds, \
                      strftime('%Y-%m-%dT%H:%M:%SZ', started_at / 1000, 'unixepoch') AS started_at \
                      FROM builds WHERE job = ? ORDER BY id DESC LIMIT 100";
        Ok(Past {
            releases: query_as(releases).bind(job).fetch_all(&self.readers).await?,
            builds: query_as(builds).bind(job).fetch_all(&self.readers).await?,
        })
    }
}
