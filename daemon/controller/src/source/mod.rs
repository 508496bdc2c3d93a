//! Where specs come from: what a folder or a commit holds, and when to look again.

pub mod git;
mod settle;
mod snapshot;
mod watch;

use std::time::Duration;

use enginery_base::error::Result;
use enginery_model::Problem;

use self::git::Repository;
pub use self::settle::{Known, Wanted, settle};
pub use self::snapshot::Snapshot;
pub use self::watch::Watcher;

const FIRST_RETRY: Duration = Duration::from_secs(1);

pub enum Source {
    Folder(Watcher),
    /// `retry` is the pause after an outage, so that a webhook that met one need not wait for the poll.
    Git {
        repository: Repository,
        poll: Duration,
        retry: Option<Duration>,
    },
}

impl Source {
    pub async fn read(&mut self) -> Result<Snapshot> {
        match self {
            Self::Folder(watcher) => watcher.read().await,
            Self::Git { repository, retry, .. } => {
                let snapshot = repository.read().await;
                *retry = snapshot
                    .is_err()
                    .then(|| retry.map_or(FIRST_RETRY, |last| (2 * last).min(60 * FIRST_RETRY)));
                Ok(snapshot.unwrap_or_else(|error| {
                    Snapshot::unreadable(Problem::new(error.to_string(), error.hint()))
                }))
            }
        }
    }

    /// Returns when another reading is due.
    pub async fn due(&self) {
        match self {
            Self::Folder(watcher) => watcher.due().await,
            Self::Git { poll, retry, .. } => tokio::time::sleep(retry.unwrap_or(*poll).min(*poll)).await,
        }
    }

    pub fn repository(&self) -> Option<&Repository> {
        match self {
            Self::Folder(_) => None,
            Self::Git { repository, .. } => Some(repository),
        }
    }

    pub fn name(&self) -> String {
        match self {
            Self::Folder(watcher) => watcher.root.display().to_string(),
            Self::Git { repository, .. } => repository.address.url.clone(),
        }
    }
}
