//! SQLite. Writes go through one connection, in short transactions that take the write lock first.

mod apply;
mod builds;
mod content;
mod history;
mod holds;
mod jobs;
mod logs;
mod outbox;
mod recorded;
mod refutation;
mod releases;
mod renames;
mod upgrade;
mod upstream;

use std::path::Path;
use std::time::Duration;

use enginery_base::error::{Error, Result};
use enginery_base::state::State;
use sqlx::migrate::MigrateError;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, Sqlite, SqlitePool, Transaction};

pub use self::apply::NameClaim;
pub use self::builds::{Build, BuildState, PinnedSpec};
pub use self::content::Content;
pub use self::history::Past;
pub use self::holds::{Bar, Hold};
pub use self::jobs::Record;
pub use self::logs::LogLine;
pub use self::outbox::{Backlog, Letter, Told, Waiting};
pub use self::recorded::Recorded;
pub use self::releases::{Cause, EarlierRelease, Provenance, Release, has_engine};
pub use self::upstream::{Look, Push};

#[derive(Clone)]
pub struct Store {
    writer: SqlitePool,
    readers: SqlitePool,
    reports: recorded::Reports,
}

fn reading(state: &State) -> SqliteConnectOptions {
    SqliteConnectOptions::new().filename(state.database()).read_only(true)
}

fn newer(state: &State) -> Error {
    Error::stall(
        format!("{} was written by a newer Enginery", state.database().display()),
        "upgrade Enginery, or restore a backup",
    )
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
        state.create_private_database()?;
        let options = SqliteConnectOptions::new()
            .filename(&path)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(Duration::from_secs(10));
        let pool = |size| SqlitePoolOptions::new().max_connections(size).connect_with(options.clone());
        let writer = pool(1).await.map_err(|cause| unusable(&cause))?;
        sqlx::migrate!("../../migrations").run(&writer).await.map_err(|cause| match cause {
            MigrateError::VersionMissing(_) => newer(state),
            cause => unusable(&cause),
        })?;
        let store = Self { writer, readers: pool(4).await?, reports: Default::default() };
        store.complete_migration(state).await?;
        Ok(store)
    }

    /// Before anything in the folder is written, its lock included. All other faults show in [`Self::open`].
    pub async fn refuse_newer(state: &State) -> Result<()> {
        // Without a log to read, SQLite would make one.
        let has_log = state.database().with_extension("db-wal").exists();
        let Ok(mut database) = reading(state).immutable(!has_log).connect().await else { return Ok(()) };
        let latest =
            sqlx::query_scalar("SELECT max(version) FROM _sqlx_migrations").fetch_one(&mut database).await;
        let _ = database.close().await;
        match latest {
            Ok(latest) if !sqlx::migrate!("../../migrations").version_exists(latest) => Err(newer(state)),
            _ => Ok(()),
        }
    }

    /// As the database is at one moment, also while a daemon writes to it.
    pub async fn copy(state: &State, to: &Path) -> Result<()> {
        let mut database = reading(state).connect().await?;
        sqlx::query("VACUUM INTO ?").bind(to.to_string_lossy()).execute(&mut database).await?;
        Ok(database.close().await?)
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }

    async fn write(&self) -> Result<Transaction<'static, Sqlite>> {
        Ok(self.writer.begin_with("BEGIN IMMEDIATE").await?)
    }
}
