//! SQLite. Writes go through one connection, in short transactions that take the write lock first.

mod builds;
mod jobs;
mod logs;
mod releases;

use std::time::Duration;

pub use builds::{Build, BuildState};
pub use jobs::Record;
pub use logs::LogLine;
pub use releases::Release;
use sqlx::migrate::MigrateError;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{Sqlite, SqlitePool, Transaction};

use crate::error::{Error, Result};
use crate::state::State;

pub type JobId = i64;

#[derive(Clone)]
pub struct Store {
    writer: SqlitePool,
    readers: SqlitePool,
}

/// All that is recorded of a job, from one moment.
pub struct Recorded {
    pub job: Record,
    /// The latest.
    pub build: Option<Build>,
    pub release: Option<Release>,
}

impl Store {
    /// The caller holds the state folder's lock.
    pub async fn open(state: &State) -> Result<Self> {
        let path = state.database();
        let unusable = |cause: &dyn std::fmt::Display| {
            let hint =
                "check the file; moved away, it is made anew from the specs, and the engines are used again";
            Error::stall(format!("{}: {cause}", path.display()), hint)
        };
        let options = SqliteConnectOptions::new()
            .filename(&path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(Duration::from_secs(10));
        let pool = |size| SqlitePoolOptions::new().max_connections(size).connect_with(options.clone());
        let writer = pool(1).await.map_err(|cause| unusable(&cause))?;
        sqlx::migrate!().run(&writer).await.map_err(|cause| match cause {
            MigrateError::VersionMissing(_) => Error::stall(
                format!("{} was written by a newer Enginery", path.display()),
                "upgrade Enginery",
            ),
            cause => unusable(&cause),
        })?;
        Ok(Self { writer, readers: pool(4).await? })
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }

    async fn write(&self) -> Result<Transaction<'static, Sqlite>> {
        Ok(self.writer.begin_with("BEGIN IMMEDIATE").await?)
    }

    pub async fn recorded(&self, job: JobId) -> Result<Recorded> {
        let mut view = self.readers.begin().await?;
        let recorded = Recorded {
            job: jobs::record(&mut view, job).await?,
            build: builds::latest(&mut view, job).await?,
            release: releases::current(&mut view, job).await?,
        };
        view.commit().await?;
        Ok(recorded)
    }
}
