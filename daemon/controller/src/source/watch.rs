//! Watches a folder of specs. A file event only causes a reading, and the files' contents decide the rest.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use enginery_base::error::Result;
use notify::{EventKind, RecommendedWatcher, RecursiveMode, Watcher as _};
use tokio::sync::Notify;

use super::snapshot::SourceSnapshot;

/// The time between the two readings that must agree.
const CONFIRMATION_DELAY: Duration = Duration::from_millis(250);
/// The time between readings when no file event can be expected.
const POLL_WITHOUT_EVENTS: Duration = Duration::from_secs(1);

pub struct FolderWatcher {
    pub(super) root: PathBuf,
    /// How often to read even without an event.
    poll: Duration,
    changed: Arc<Notify>,
    /// This is `None` if the system gives no file events.
    events: Option<RecommendedWatcher>,
    watched: BTreeSet<PathBuf>,
    next_reading_in: Duration,
}

impl FolderWatcher {
    pub fn new(root: PathBuf, poll: Duration) -> Self {
        let changed = Arc::new(Notify::new());
        let wake = changed.clone();
        let events = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            // Our own readings raise access events, which must not cause another reading.
            if !event.is_ok_and(|event| matches!(event.kind, EventKind::Access(_))) {
                wake.notify_one();
            }
        });
        let events = events.inspect_err(|cause| tracing::warn!("no file events, so polling: {cause}")).ok();
        Self { root, poll, changed, events, watched: BTreeSet::new(), next_reading_in: POLL_WITHOUT_EVENTS }
    }

    /// Reads the folder twice, and returns what both readings agree on. The watches are set between the two, so every
    /// change is either in the second reading or raises an event.
    pub async fn read(&mut self) -> Result<SourceSnapshot> {
        let first = self.read_once().await?;
        let is_watching_all = self.watch(&first.folders);
        tokio::time::sleep(CONFIRMATION_DELAY).await;
        let second = self.read_once().await?.confirmed_by(&first);
        self.next_reading_in = if !second.is_stable() || second.folders != first.folders {
            Duration::ZERO
        } else if is_watching_all && second.unreadable.is_empty() {
            self.poll
        } else {
            self.poll.min(POLL_WITHOUT_EVENTS)
        };
        Ok(second)
    }

    /// Returns when another reading is due.
    pub async fn wait_until_due(&self) {
        let _ = tokio::time::timeout(self.next_reading_in, self.changed.notified()).await;
    }

    async fn read_once(&self) -> Result<SourceSnapshot> {
        let root = self.root.clone();
        Ok(tokio::task::spawn_blocking(move || SourceSnapshot::read(&root)).await?)
    }

    /// Replaces all watches, and returns whether every folder got one. Setting them anew each time follows a folder
    /// that was replaced by another of the same name.
    fn watch(&mut self, folders: &BTreeSet<PathBuf>) -> bool {
        let Some(events) = &mut self.events else { return false };
        for folder in std::mem::take(&mut self.watched) {
            // This fails only if the folder is gone, and its watch with it.
            let _ = events.unwatch(&folder);
        }
        // If the root's path has a link in it, repointing the link changes the specs. So the link's folder is watched
        // too.
        let link_parents =
            self.root.ancestors().filter(|path| path.is_symlink()).filter_map(|link| link.parent());
        self.watched = folders
            .iter()
            .map(PathBuf::as_path)
            .chain(link_parents)
            .flat_map(|path| path.canonicalize())
            .collect();
        let mut is_watching_all = true;
        for folder in &self.watched {
            is_watching_all &= events.watch(folder, RecursiveMode::NonRecursive).is_ok();
        }
        is_watching_all
    }
}
