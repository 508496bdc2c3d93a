//! File events only mean "look again"; the contents decide.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use enginery_base::error::Result;
use notify::{EventKind, RecommendedWatcher, RecursiveMode, Watcher as _};
use tokio::sync::Notify;

use super::Snapshot;

/// Between the two readings that must agree.
const PAUSE: Duration = Duration::from_millis(250);
/// Between readings where no event can be expected.
const BLIND_POLL: Duration = Duration::from_secs(1);

pub struct Watcher {
    pub(super) root: PathBuf,
    poll: Duration,
    changed: Arc<Notify>,
    events: Option<RecommendedWatcher>,
    watched: BTreeSet<PathBuf>,
    next_look: Duration,
}

impl Watcher {
    pub fn new(root: PathBuf, poll: Duration) -> Self {
        let changed = Arc::new(Notify::new());
        let wake = changed.clone();
        let events = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            // Our own readings are events too.
            if !event.is_ok_and(|event| matches!(event.kind, EventKind::Access(_))) {
                wake.notify_one();
            }
        });
        let events = events.inspect_err(|cause| tracing::warn!("no file events, so polling: {cause}")).ok();
        Self { root, poll, changed, events, watched: BTreeSet::new(), next_look: BLIND_POLL }
    }

    /// Watches are set between the readings, so a change is in the second reading or raises an event.
    pub async fn read(&mut self) -> Result<Snapshot> {
        let first = self.read_once().await?;
        let watching = self.watch(&first.folders);
        tokio::time::sleep(PAUSE).await;
        let second = self.read_once().await?.confirmed_by(&first);
        self.next_look = if !second.is_settled() || second.folders != first.folders {
            Duration::ZERO
        } else if watching && second.unreadable.is_empty() {
            self.poll
        } else {
            self.poll.min(BLIND_POLL)
        };
        Ok(second)
    }

    /// Returns when another reading is due.
    pub async fn due(&self) {
        let _ = tokio::time::timeout(self.next_look, self.changed.notified()).await;
    }

    async fn read_once(&self) -> Result<Snapshot> {
        let root = self.root.clone();
        Ok(tokio::task::spawn_blocking(move || Snapshot::read(&root)).await?)
    }

    /// Watching again each time follows a folder that was replaced under its name.
    fn watch(&mut self, folders: &BTreeSet<PathBuf>) -> bool {
        let Some(events) = &mut self.events else { return false };
        for folder in std::mem::take(&mut self.watched) {
            // It fails if the folder is gone, and the watch with it.
            let _ = events.unwatch(&folder);
        }
        // A root behind a link changes when the link is repointed.
        let links = self.root.ancestors().filter(|path| path.is_symlink()).filter_map(|link| link.parent());
        self.watched =
            folders.iter().map(PathBuf::as_path).chain(links).flat_map(|path| path.canonicalize()).collect();
        self.watched
            .iter()
            .filter(|folder| events.watch(folder, RecursiveMode::NonRecursive).is_err())
            .count()
            == 0
    }
}
