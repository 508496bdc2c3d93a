//! Records and lists a job's releases. The newest row is the current release.

use enginery_base::clock::now;
use enginery_base::error::{Error, Result};
use enginery_base::state::StateFolder;
use enginery_executor::JobId;
use enginery_spec::Serve;
use sqlx::types::Json;
use sqlx::{FromRow, SqliteConnection, query, query_as, query_scalar};

use super::blocker::Blocker;
use super::content::ReleaseContent;
use super::database::Store;
use super::job_record::JobRecord;
use super::outbox::{self, OutboxMessage};
use super::release::{EarlierRelease, Provenance, Release, ReleaseCause, has_engine};
use super::{holds, jobs};

#[derive(FromRow)]
struct ReleaseRow {
    build: i64,
    goal: String,
    #[sqlx(json)]
    content: ReleaseContent,
    #[sqlx(json(nullable))]
    refutation: Option<Error>,
    #[sqlx(json(nullable))]
    serve: Option<Serve>,
    spec_commit: Option<String>,
}

impl Store {
    /// Makes `release` the current one, and queues `messages`. If the job has changed since it was `observed`, it
    /// writes nothing and returns false.
    pub async fn record_release(
        &self,
        observed: &JobRecord,
        release: &Release,
        provenance: &Provenance,
        messages: &[OutboxMessage],
    ) -> Result<bool> {
        let mut transaction = self.write().await?;
        let job = jobs::record(&mut transaction, observed.id).await?;
        let has_changed = job.goal() != observed.goal()
            || job.serve != observed.serve
            || job.blockers() != observed.blockers()
            || job.name != observed.name;
        if has_changed || job.removed_at.is_some() || job.is_suspended() {
            return Ok(false);
        }
        if job.goal().as_ref() == Some(&release.goal) {
            activate_new_name(&mut transaction, job.id).await?;
        }
        insert_release(&mut transaction, job.id, release, provenance, messages).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// Goes back to an earlier release, adds the `blocker`, and queues `messages`. If the job was removed or renamed
    /// since it was `observed`, it writes nothing and returns false.
    pub async fn record_earlier_release(
        &self,
        observed: &JobRecord,
        release: &Release,
        provenance: &Provenance,
        blocker: Option<Blocker>,
        messages: &[OutboxMessage],
    ) -> Result<bool> {
        let mut transaction = self.write().await?;
        let job = jobs::record(&mut transaction, observed.id).await?;
        if job.removed_at.is_some() || job.name != observed.name {
            return Ok(false);
        }
        let mut blockers = job.blockers().to_vec();
        if provenance.cause == ReleaseCause::Rollback {
            blockers.retain_mut(|blocker| blocker.unblock(release));
            activate_new_name(&mut transaction, job.id).await?;
        }
        blockers.extend(blocker);
        holds::save_blockers(&mut transaction, job.id, &blockers).await?;
        insert_release(&mut transaction, job.id, release, provenance, messages).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// Returns the latest release of each build that was released, newest first. The first is the current release.
    pub async fn past_releases(&self, job: JobId, state: &StateFolder) -> Result<Vec<EarlierRelease>> {
        let sql = "SELECT build, goal, content, refutation, serve, r.spec_commit FROM releases r JOIN builds ON builds.id = build \
                   WHERE r.id IN (SELECT max(id) FROM releases WHERE job = ? GROUP BY build) ORDER BY r.id DESC LIMIT 1000";
        let rows: Vec<ReleaseRow> = query_as(sql).bind(job).fetch_all(&self.readers).await?;
        let mut past = Vec::new();
        for ReleaseRow { build, goal, content, refutation, serve, spec_commit } in rows {
            let report = self.cached_report(build).await?;
            let is_kept = report.folders().all(|id| has_engine(state, id));
            let release = Release { build, goal, report, content: content.into(), refutation, serve };
            past.push(EarlierRelease { release, commit: spec_commit, is_kept });
        }
        Ok(past)
    }
}

/// Lets a renamed job answer to its new name. See [`JobRecord::name_waits`].
async fn activate_new_name(connection: &mut SqliteConnection, job: JobId) -> Result<()> {
    query("UPDATE jobs SET name_waits = 0 WHERE id = ? AND name_waits").bind(job).execute(connection).await?;
    Ok(())
}

/// Fails unless the release's build belongs to the job, has passed, and is not refuted.
async fn insert_release(
    connection: &mut SqliteConnection,
    job: JobId,
    release: &Release,
    provenance: &Provenance,
    messages: &[OutboxMessage],
) -> Result<()> {
    let sql = "INSERT INTO releases (job, build, serve, spec_commit, cause, reason, created_at) \
               SELECT job, id, ?, ?, ?, ?, ? FROM builds \
               WHERE id = ? AND job = ? AND state = 'passed' AND refutation IS NULL RETURNING id";
    let _id: i64 = query_scalar(sql)
        .bind(release.serve.as_ref().map(Json))
        .bind(&provenance.commit)
        .bind(provenance.cause)
        .bind(&provenance.reason)
        .bind(now())
        .bind(release.build)
        .bind(job)
        .fetch_one(&mut *connection)
        .await?;
    outbox::enqueue(connection, messages).await
}
