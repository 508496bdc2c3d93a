//! Where specs come from: what a folder or a commit holds, and when to read it again.

pub mod git;
mod known;
mod resolve;
mod snapshot;
mod watch;

use std::time::Duration;

use enginery_base::error::Result;
use enginery_model::Problem;

use self::git::Repository;
pub use self::known::KnownJob;
pub use self::resolve::{DesiredJob, resolve_jobs};
pub use self::snapshot::SourceSnapshot;
pub use self::watch::FolderWatcher;

const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

pub enum SpecSource {
    Folder(FolderWatcher),
    Git {
        repository: Repository,
        /// How often to fetch even without a webhook.
        poll: Duration,
        /// The backoff after a failed fetch, so that a webhook that met an outage need not wait for the next poll.
        retry: Option<Duration>,
    },
}

impl SpecSource {
    /// Reads all specs. A repository that cannot be fetched gives an unreadable snapshot, not an error.
    pub async fn read(&mut self) -> Result<SourceSnapshot> {
        match self {
            Self::Folder(watcher) => watcher.read().await,
            Self::Git { repository, retry, .. } => match repository.read().await {
                Ok(snapshot) => {
                    *retry = None;
                    Ok(snapshot)
                }
                Err(error) => {
                    *retry = Some(retry.map_or(FIRST_RETRY_DELAY, |last| (2 * last).min(MAX_RETRY_DELAY)));
                    Ok(SourceSnapshot::unreadable(Problem::new(error.to_string(), error.hint())))
                }
            },
        }
    }

    /// Returns when another reading is due.
    pub async fn wait_until_due(&self) {
        match self {
            Self::Folder(watcher) => watcher.wait_until_due().await,
            Self::Git { poll, retry, .. } => tokio::time::sleep(retry.unwrap_or(*poll).min(*poll)).await,
        }
    }

    pub fn repository(&self) -> Option<&Repository> {
        match self {
            Self::Folder(_) => None,
            Self::Git { repository, .. } => Some(repository),
        }
    }

    /// Returns the folder's path, or the repository's address without credentials.
    pub fn name(&self) -> String {
        match self {
            Self::Folder(watcher) => watcher.root.display().to_string(),
            Self::Git { repository, .. } => repository.address.url.clone(),
        }
    }
}
