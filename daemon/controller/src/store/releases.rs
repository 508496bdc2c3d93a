use std::sync::Arc;

use enginery_artifact::Report;
use enginery_base::clock::now;
use enginery_base::engine_files::MANIFEST;
use enginery_base::error::{Error, Result};
use enginery_base::state::State;
use enginery_executor::JobId;
use enginery_spec::Serve;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{FromRow, SqliteConnection, query, query_as, query_scalar};

use super::{Bar, Content, Letter, Record, Store, holds, jobs, outbox};

/// An engine, its passing report and its serving settings.
#[derive(Debug, Clone, PartialEq)]
pub struct Release {
    pub build: i64,
    pub goal: String,
    pub report: Arc<Report>,
    pub content: Arc<Content>,
    /// How a later gate has shown it to be a wrong model, if one has.
    pub refutation: Option<Error>,
    pub serve: Option<Serve>,
}

/// A release from a job's history.
#[derive(Debug, Clone, PartialEq)]
pub struct EarlierRelease {
    pub release: Release,
    /// Of its spec, if that is in git.
    pub commit: Option<String>,
    /// Whether its engine, its adapters and its draft are all in the state folder.
    pub is_kept: bool,
}

#[derive(FromRow)]
struct Row {
    build: i64,
    goal: String,
    #[sqlx(json)]
    content: Content,
    #[sqlx(json(nullable))]
    refutation: Option<Error>,
    #[sqlx(json(nullable))]
    serve: Option<Serve>,
    spec_commit: Option<String>,
}

/// How a release came to be.
#[derive(Debug, Clone, PartialEq)]
pub struct Provenance {
    /// Of its spec, if that is in git.
    pub commit: Option<String>,
    pub cause: Cause,
    /// Why a fallback left a release that could not be served. A crash leaves a [`Bar`] instead.
    pub reason: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, sqlx::Type)]
#[serde(rename_all = "lowercase")]
#[sqlx(rename_all = "lowercase")]
pub enum Cause {
    /// The spec asks for it.
    Spec,
    Rollback,
    /// The release before it kept crashing, was damaged, or was shown to be a wrong model.
    Fallback,
}

impl Release {
    pub fn aliases(&self) -> &[String] {
        self.serve.as_ref().map_or(&[], |serve| &serve.aliases)
    }
}

impl EarlierRelease {
    pub fn is_usable(&self) -> bool {
        self.is_kept && self.release.refutation.is_none()
    }
}

impl Store {
    /// Switches the release, unless the job has changed since it was `seen`.
    pub async fn release(
        &self,
        release: &Release,
        provenance: &Provenance,
        seen: &Record,
        news: &[Letter],
    ) -> Result<bool> {
        let mut transaction = self.write().await?;
        let job = jobs::record(&mut transaction, seen.id).await?;
        let same = job.goal() == seen.goal() && job.serve == seen.serve && job.bars == seen.bars;
        if !same || job.name != seen.name || job.removed_at.is_some() || job.is_suspended() {
            return Ok(false);
        }
        if job.goal().as_ref() == Some(&release.goal) {
            answer_to_name(&mut transaction, job.id).await?;
        }
        insert(&mut transaction, job.id, release, provenance, news).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// Goes back to an earlier release and sets the `bar`, unless the job was removed or renamed since it was `seen`.
    pub async fn go_back(
        &self,
        seen: &Record,
        release: &Release,
        provenance: &Provenance,
        bar: Option<Bar>,
        news: &[Letter],
    ) -> Result<bool> {
        let mut transaction = self.write().await?;
        let job = jobs::record(&mut transaction, seen.id).await?;
        if job.removed_at.is_some() || job.name != seen.name {
            return Ok(false);
        }
        let mut bars = job.bars.unwrap_or_default();
        if provenance.cause == Cause::Rollback {
            bars.retain_mut(|bar| bar.allow(release));
            answer_to_name(&mut transaction, job.id).await?;
        }
        bars.extend(bar);
        holds::save(&mut transaction, job.id, &bars).await?;
        insert(&mut transaction, job.id, release, provenance, news).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// Each build that was released, as it was last. The newest is first, which is the current release.
    pub async fn past_releases(&self, job: JobId, state: &State) -> Result<Vec<EarlierRelease>> {
        let sql = "SELECT build, goal, content, refutation, serve, r.spec_commit FROM releases r JOIN builds ON builds.id = build \
                   WHERE r.id IN (SELECT max(id) FROM releases WHERE job = ? GROUP BY build) ORDER BY r.id DESC LIMIT 1000";
        let rows: Vec<Row> = query_as(sql).bind(job).fetch_all(&self.readers).await?;
        let mut past = Vec::new();
        for Row { build, goal, content, refutation, serve, spec_commit } in rows {
            let report = self.report_of(build).await?;
            let is_kept = report.folders().all(|name| has_engine(state, name));
            let release = Release { build, goal, report, content: content.into(), refutation, serve };
            past.push(EarlierRelease { release, commit: spec_commit, is_kept });
        }
        Ok(past)
    }
}

/// The disk outranks the rows that describe it. An engine that is found damaged loses its manifest.
pub fn has_engine(state: &State, name: &str) -> bool {
    state.engine(name).join(MANIFEST).exists()
}

async fn answer_to_name(connection: &mut SqliteConnection, job: JobId) -> Result<()> {
    query("UPDATE jobs SET name_waits = 0 WHERE id = ? AND name_waits").bind(job).execute(connection).await?;
    Ok(())
}

async fn insert(
    connection: &mut SqliteConnection,
    job: JobId,
    release: &Release,
    provenance: &Provenance,
    news: &[Letter],
) -> Result<()> {
    let sql = "INSERT INTO releases (job, build, serve, spec_commit, cause, reason, created_at) \
               SELECT job, id, ?, ?, ?, ?, ? FROM builds \
               WHERE id = ? AND job = ? AND state = 'passed' AND refutation IS NULL RETURNING id";
    let insert = query_scalar(sql)
        .bind(release.serve.as_ref().map(Json))
        .bind(&provenance.commit)
        .bind(provenance.cause)
        .bind(&provenance.reason);
    let _: i64 = insert.bind(now()).bind(release.build).bind(job).fetch_one(&mut *connection).await?;
    outbox::post(connection, news).await
}
