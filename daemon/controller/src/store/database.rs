//! Opens, copies and closes the database.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use enginery_artifact::Report;
use enginery_base::error::{Error, Result};
use enginery_base::state::StateFolder;
use sqlx::migrate::{MigrateError, Migrator};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, Sqlite, SqlitePool, Transaction};

static MIGRATOR: Migrator = sqlx::migrate!("../../migrations");
const READER_CONNECTIONS: u32 = 4;
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// A handle to the database. All writes go through one connection, in short transactions.
#[derive(Clone)]
pub struct Store {
    pub(super) writer: SqlitePool,
    pub(super) readers: SqlitePool,
    /// Parsed reports, by build. A report never changes, and parsing a thousand would take most of a status request.
    pub(super) reports: Arc<Mutex<HashMap<i64, Arc<Report>>>>,
}

impl Store {
    /// Opens the database, and creates or migrates it if necessary. The caller must hold the state folder's lock.
    pub async fn open(state: &StateFolder) -> Result<Self> {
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
            .busy_timeout(BUSY_TIMEOUT);
        let connect = |size| SqlitePoolOptions::new().max_connections(size).connect_with(options.clone());
        let writer = connect(1).await.map_err(|cause| unusable(&cause))?;
        MIGRATOR.run(&writer).await.map_err(|cause| match cause {
            MigrateError::VersionMissing(_) => written_by_newer_version(state),
            cause => unusable(&cause),
        })?;
        let readers = connect(READER_CONNECTIONS).await?;
        let store = Self { writer, readers, reports: Arc::default() };
        store.complete_migration(state).await?;
        Ok(store)
    }

    /// Fails if a newer version has migrated the database. It writes nothing, so it can run before the state folder
    /// is locked. All other faults are left for [`Self::open`] to report.
    pub async fn refuse_newer(state: &StateFolder) -> Result<()> {
        // Without `immutable`, SQLite would create the write-ahead log if there is none.
        let has_log = state.database().with_extension("db-wal").exists();
        let Ok(mut database) = read_only(state).immutable(!has_log).connect().await else { return Ok(()) };
        let latest =
            sqlx::query_scalar("SELECT max(version) FROM _sqlx_migrations").fetch_one(&mut database).await;
        // Nothing was written, so a failure to close loses nothing.
        let _ = database.close().await;
        match latest {
            Ok(latest) if !MIGRATOR.version_exists(latest) => Err(written_by_newer_version(state)),
            _ => Ok(()),
        }
    }

    /// Writes a consistent copy of the database, also while a daemon is writing to it.
    pub async fn copy(state: &StateFolder, to: &Path) -> Result<()> {
        let mut database = read_only(state).connect().await?;
        sqlx::query("VACUUM INTO ?").bind(to.to_string_lossy()).execute(&mut database).await?;
        Ok(database.close().await?)
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }

    /// Begins a transaction that takes the write lock at once, so that what it reads cannot change under it.
    pub(super) async fn write(&self) -> Result<Transaction<'static, Sqlite>> {
        Ok(self.writer.begin_with("BEGIN IMMEDIATE").await?)
    }
}

fn read_only(state: &StateFolder) -> SqliteConnectOptions {
    SqliteConnectOptions::new().filename(state.database()).read_only(true)
}

fn written_by_newer_version(state: &StateFolder) -> Error {
    Error::stall(
        format!("{} was written by a newer Enginery", state.database().display()),
        "upgrade Enginery, or restore a backup",
    )
}
