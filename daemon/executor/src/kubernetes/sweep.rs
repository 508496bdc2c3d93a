//! Deletes the daemon's objects that no job wants and no task uses.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use enginery_artifact::ArtifactStore;
use enginery_base::error::Result;

use super::build_request::REQUESTS_FOLDER;
use super::kind::Kind;
use super::labels::REQUEST_ANNOTATION;
use super::mirror::{GroupHandle, Mirror};
use super::object::Object;
use crate::interface::JobId;

/// This pause folds a burst of events into one pass.
const PAUSE_AFTER_PASS: Duration = Duration::from_millis(200);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// What a job wants a group for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    Build,
    Release,
}

pub struct Sweeper {
    mirror: Arc<Mirror>,
    store: ArtifactStore,
    /// Only objects that this owns are deleted.
    owner_uid: String,
    wanted_groups: Mutex<HashMap<(JobId, Purpose), Vec<String>>>,
    /// This is held while the sweep deletes an object.
    deleting: tokio::sync::Mutex<()>,
}

impl Sweeper {
    pub fn new(mirror: Arc<Mirror>, store: ArtifactStore, owner_uid: String) -> Self {
        Self { mirror, store, owner_uid, wanted_groups: Mutex::default(), deleting: Default::default() }
    }

    /// Declares the groups that a job wants for one purpose, in place of those that it wanted before.
    pub fn set_wanted(&self, job: JobId, purpose: Purpose, groups: Vec<String>) {
        let mut wanted = self.wanted_groups.lock().unwrap();
        let before = if groups.is_empty() {
            wanted.remove(&(job, purpose))
        } else {
            wanted.insert((job, purpose), groups.clone())
        };
        if before.is_some_and(|before| before != groups) {
            self.mirror.sweep_is_due.notify_one();
        }
    }

    /// Opens a group between two deletions, so that an object that is just being deleted is not taken to be there.
    pub async fn open_group(&self, name: String) -> GroupHandle {
        let _no_deletion = self.deleting.lock().await;
        self.mirror.open_group(name)
    }

    /// Sweeps whenever something may have become superfluous. It never returns.
    pub async fn run(&self) {
        loop {
            if let Err(error) = self.sweep_once().await {
                tracing::warn!("objects that are not needed stay for now: {error}");
                self.mirror.sweep_is_due.notify_one();
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            } else {
                tokio::time::sleep(PAUSE_AFTER_PASS).await;
            }
            self.mirror.sweep_is_due.notified().await;
        }
    }

    async fn sweep_once(&self) -> Result<()> {
        // Objects go one at a time, as a job may come to want a group while another is being deleted.
        loop {
            let _deleting = self.deleting.lock().await;
            let wanted: HashSet<String> =
                self.wanted_groups.lock().unwrap().values().flatten().cloned().collect();
            let is_superfluous = |group: &str, object: &Object| {
                !wanted.contains(group) && object.is_owned_by(&self.owner_uid) && !object.is_terminating()
            };
            let Some(unused) = self.mirror.find_unused(is_superfluous) else {
                return Ok(());
            };
            let mut group = self.mirror.open_group(unused.group);
            self.delete(&mut group, unused.kind, &unused.object).await?;
        }
    }

    /// Deletes an object and, if it is a Job, its build request in the artifact store.
    pub async fn delete(&self, group: &mut GroupHandle, kind: Kind, object: &Object) -> Result<()> {
        group.delete(kind, object).await?;
        if let Some(request_name) = object.annotation(REQUEST_ANNOTATION)
            && request_name.starts_with(REQUESTS_FOLDER)
        {
            // A request that cannot be removed only takes a few kilobytes.
            let _ = self.store.remove_note(request_name).await;
        }
        Ok(())
    }
}
