//! What is yet to be told to others. A letter is written with the change that it tells of.

use enginery_base::clock::now;
use enginery_base::error::Result;
use enginery_executor::JobId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{FromRow, SqliteConnection, query, query_as};

use super::Store;
use crate::outbox::CommitStatus;

/// Per target. Past it, the oldest go.
const MAX_LETTERS: i64 = 100_000;

#[derive(Debug, Clone, FromRow)]
pub struct Letter {
    pub target: String,
    /// Letters of one stream are delivered in order.
    pub stream: String,
    pub body: String,
}

#[derive(FromRow)]
pub struct Waiting {
    pub id: i64,
    pub body: String,
    pub created_at: i64,
    pub attempts: u32,
    pub due_at: i64,
}

/// What has been posted of a job, so that nothing is told twice.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Told {
    /// A digest of the failure.
    pub failure: Option<String>,
    pub status: Option<CommitStatus>,
    /// The commit of the spec that the status is about.
    pub spec: Option<String>,
    /// Earlier commits with that same spec, which are pending too.
    pub open: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema, FromRow)]
pub struct Backlog {
    /// `webhook`, `slack` or `commit-status`, with a number where there are several.
    pub target: String,
    pub waiting: i64,
    /// Why an attempt failed.
    pub error: Option<String>,
}

pub(super) async fn post(connection: &mut SqliteConnection, letters: &[Letter]) -> Result<()> {
    for Letter { target, stream, body } in letters {
        let insert = query("INSERT INTO outbox (target, stream, body, created_at) VALUES (?, ?, ?, ?)");
        let id = insert
            .bind(target)
            .bind(stream)
            .bind(body)
            .bind(now())
            .execute(&mut *connection)
            .await?
            .last_insert_rowid();
        let delete =
            query("DELETE FROM outbox WHERE id <= ? AND +target = ?").bind(id - MAX_LETTERS).bind(target);
        if delete.execute(&mut *connection).await?.rows_affected() > 0 {
            tracing::warn!(
                "the oldest message for {target} is dropped: {MAX_LETTERS} newer ones have been written"
            );
        }
    }
    Ok(())
}

impl Store {
    pub async fn tell(&self, job: Option<(JobId, &Told)>, letters: &[Letter]) -> Result<()> {
        let mut transaction = self.write().await?;
        if let Some((job, told)) = job {
            query("UPDATE jobs SET told = ? WHERE id = ?")
                .bind(Json(told))
                .bind(job)
                .execute(&mut *transaction)
                .await?;
        }
        post(&mut transaction, letters).await?;
        Ok(transaction.commit().await?)
    }

    /// Of the first letters of the target's streams, the one that is due first.
    pub async fn next_letter(&self, target: &str) -> Result<Option<Waiting>> {
        let sql = "SELECT id, body, created_at, attempts, due_at FROM outbox \
                   WHERE id IN (SELECT min(id) FROM outbox WHERE target = ? GROUP BY stream) ORDER BY due_at, id LIMIT 1";
        Ok(query_as(sql).bind(target).fetch_optional(&self.readers).await?)
    }

    pub async fn drop_letter(&self, id: i64) -> Result<()> {
        query("DELETE FROM outbox WHERE id = ?").bind(id).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn delay_letter(&self, id: i64, due_at: i64, error: &str) -> Result<()> {
        let update = query("UPDATE outbox SET attempts = attempts + 1, due_at = ?, error = ? WHERE id = ?");
        update.bind(due_at).bind(error).bind(id).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn backlog(&self) -> Result<Vec<Backlog>> {
        let sql = "SELECT target, count(*) AS waiting, max(error) AS error FROM outbox GROUP BY target";
        Ok(query_as(sql).fetch_all(&self.readers).await?)
    }
}
