//! The queue of notifications to deliver. Each is queued in the same transaction as the change that it reports.

use enginery_base::clock::now;
use enginery_base::error::Result;
use enginery_executor::JobId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{FromRow, SqliteConnection, query, query_as};

use super::database::Store;
use crate::commit_status::CommitStatus;

/// A message is dropped once this many newer ones have been queued.
const MAX_MESSAGES: i64 = 100_000;

#[derive(Debug, Clone, FromRow)]
pub struct OutboxMessage {
    /// The name of the target to deliver it to.
    pub target: String,
    /// The messages of one stream are delivered in order.
    pub stream: String,
    pub body: String,
}

/// A message that is waiting for its delivery.
#[derive(FromRow)]
pub struct QueuedMessage {
    pub id: i64,
    pub body: String,
    pub created_at: i64,
    pub attempts: u32,
    pub due_at: i64,
}

/// What has been announced about a job, so that nothing is announced twice.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Announced {
    /// A digest of the failure that was announced last. It is cleared when the job succeeds.
    pub failure: Option<String>,
    /// The commit status that was posted last.
    pub status: Option<CommitStatus>,
    /// The commit of the spec that the status is about.
    pub spec: Option<String>,
    /// Earlier commits with that same spec, whose statuses are still pending too.
    pub open: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema, FromRow)]
pub struct Backlog {
    /// `webhook`, `slack` or `commit-status`, with a number where there are several.
    pub target: String,
    /// How many messages are yet to be delivered.
    pub waiting: i64,
    /// Why an attempt failed.
    pub error: Option<String>,
}

/// Queues messages within the caller's transaction.
pub(super) async fn enqueue(connection: &mut SqliteConnection, messages: &[OutboxMessage]) -> Result<()> {
    for OutboxMessage { target, stream, body } in messages {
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
            query("DELETE FROM outbox WHERE id <= ? AND +target = ?").bind(id - MAX_MESSAGES).bind(target);
        if delete.execute(&mut *connection).await?.rows_affected() > 0 {
            tracing::warn!(
                "the oldest message for {target} is dropped: {MAX_MESSAGES} newer ones have been written"
            );
        }
    }
    Ok(())
}

impl Store {
    /// Queues messages that are about no job.
    pub async fn queue_messages(&self, messages: &[OutboxMessage]) -> Result<()> {
        let mut transaction = self.write().await?;
        enqueue(&mut transaction, messages).await?;
        Ok(transaction.commit().await?)
    }

    /// Queues messages about a job, and records what has thereby been announced.
    pub async fn record_announcement(
        &self,
        job: JobId,
        announced: &Announced,
        messages: &[OutboxMessage],
    ) -> Result<()> {
        let mut transaction = self.write().await?;
        query("UPDATE jobs SET told = ? WHERE id = ?")
            .bind(Json(announced))
            .bind(job)
            .execute(&mut *transaction)
            .await?;
        enqueue(&mut transaction, messages).await?;
        Ok(transaction.commit().await?)
    }

    /// Returns the message that is due first among those at the heads of the target's streams.
    pub async fn next_message(&self, target: &str) -> Result<Option<QueuedMessage>> {
        let sql = "SELECT id, body, created_at, attempts, due_at FROM outbox \
                   WHERE id IN (SELECT min(id) FROM outbox WHERE target = ? GROUP BY stream) ORDER BY due_at, id LIMIT 1";
        Ok(query_as(sql).bind(target).fetch_optional(&self.readers).await?)
    }

    pub async fn delete_message(&self, id: i64) -> Result<()> {
        query("DELETE FROM outbox WHERE id = ?").bind(id).execute(&self.writer).await?;
        Ok(())
    }

    /// Records a failed delivery, and when to try again.
    pub async fn postpone_message(&self, id: i64, due_at: i64, error: &str) -> Result<()> {
        let update = query("UPDATE outbox SET attempts = attempts + 1, due_at = ?, error = ? WHERE id = ?");
        update.bind(due_at).bind(error).bind(id).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn backlog(&self) -> Result<Vec<Backlog>> {
        let sql = "SELECT target, count(*) AS waiting, max(error) AS error FROM outbox GROUP BY target";
        Ok(query_as(sql).fetch_all(&self.readers).await?)
    }
}
