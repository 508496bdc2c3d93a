//! Deletes the daemon's objects that no job keeps and nothing holds.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use enginery_base::error::Result;

use super::Cluster;
use super::builds::ORDER;
use super::kind::Kind;
use super::mirror::{Hold, Object};
use crate::JobId;

/// Folds a burst of events into one pass.
const PAUSE: Duration = Duration::from_millis(200);
const AFTER_FAILURE: Duration = Duration::from_secs(10);

/// The names of groups, for each job's builds and for its releases.
#[derive(Default)]
pub struct Kept(Mutex<HashMap<(JobId, Kind), Vec<String>>>);

impl Cluster {
    pub(super) fn keep_groups(&self, keeper: (JobId, Kind), names: Vec<String>) {
        let mut all = self.kept.0.lock().unwrap();
        let before = if names.is_empty() { all.remove(&keeper) } else { all.insert(keeper, names.clone()) };
        if before.is_some_and(|before| before != names) {
            self.mirror.stir.notify_one();
        }
    }

    /// An object that the sweep is just deleting must not be taken for one that is there.
    pub(super) async fn hold(&self, group: String) -> Hold {
        let _no_deletion = self.deletion.lock().await;
        self.mirror.hold(group)
    }

    /// Must not start before every job has said what it keeps.
    pub async fn sweep(self: Arc<Self>) {
        loop {
            let pause = self.sweep_once().await.map_or_else(
                |error| {
                    tracing::warn!("objects that are not needed stay for now: {error}");
                    self.mirror.stir.notify_one();
                    AFTER_FAILURE
                },
                |()| PAUSE,
            );
            tokio::time::sleep(pause).await;
            self.mirror.stir.notified().await;
        }
    }

    async fn sweep_once(&self) -> Result<()> {
        let owner = self.site.owner.as_ref().and_then(|owner| owner["uid"].as_str()).unwrap_or_default();
        let is_ours = |object: &Object| object.is_owned_by(owner) && !object.is_leaving();
        // One at a time, as a job may come to need a group while another is being deleted.
        loop {
            let _deletion = self.deletion.lock().await;
            let kept: HashSet<String> = self.kept.0.lock().unwrap().values().flatten().cloned().collect();
            let Some((name, kind, object)) =
                self.mirror.find_unheld(|name, object| !kept.contains(name) && is_ours(object))
            else {
                return Ok(());
            };
            self.remove(&mut self.mirror.hold(name), kind, &object).await?;
        }
    }

    pub(super) async fn remove(&self, hold: &mut Hold, kind: Kind, object: &Object) -> Result<()> {
        hold.delete(kind, object).await?;
        if let Some(order) = object.annotation(ORDER).filter(|name| name.starts_with("orders/")) {
            // One that stays takes a few kilobytes.
            let _ = self.site.store.remove(order).await;
        }
        Ok(())
    }
}
