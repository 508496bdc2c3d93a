//! Each job's log, as `enginery logs` shows it.

use enginery_base::clock::{now, rfc3339};
use enginery_base::error::Result;
use enginery_base::logging;
use enginery_executor::JobId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::{query, query_as};

use super::database::Store;

/// How many lines are kept for each job.
const KEPT_LINES: i64 = 5000;
const MAX_LINE_BYTES: usize = 4000;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct LogLine {
    /// It rises with each line. Pass the last one as `after` to get the lines that follow.
    pub id: i64,
    pub at: String,
    /// The build that the line is about, if any.
    pub build: Option<i64>,
    pub line: String,
}

impl Store {
    /// Writes `text` to the job's log and to the daemon's. `build` is the build that it is about. A line that cannot
    /// be stored causes only a warning.
    pub async fn log(&self, job: JobId, name: &str, build: Option<i64>, text: &str) {
        for line in text.lines() {
            logging::log_job_line(name, build, line);
            if let Err(error) = self.insert_log_line(job, build, line).await {
                tracing::warn!("{error}");
            }
        }
    }

    async fn insert_log_line(&self, job: JobId, build: Option<i64>, line: &str) -> Result<()> {
        let mut transaction = self.write().await?;
        let line = &line[..line.floor_char_boundary(MAX_LINE_BYTES)];
        let sql = "INSERT INTO logs (job, build, at, line) VALUES (?, ?, ?, ?)";
        query(sql).bind(job).bind(build).bind(now()).bind(line).execute(&mut *transaction).await?;
        let sql = "DELETE FROM logs WHERE job = ?1 \
                   AND id <= (SELECT id FROM logs WHERE job = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)";
        query(sql).bind(job).bind(KEPT_LINES).execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// Returns the job's lines whose ids are above `after`.
    pub async fn logs(&self, job: JobId, after: i64) -> Result<Vec<LogLine>> {
        let sql = "SELECT id, at, build, line FROM logs WHERE job = ? AND id > ? ORDER BY id";
        let rows = query_as(sql).bind(job).bind(after).fetch_all(&self.readers).await?;
        Ok(rows
            .into_iter()
            .map(|(id, at, build, line)| LogLine { id, at: rfc3339(at), build, line })
            .collect())
    }
}
