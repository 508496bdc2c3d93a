//! A copy of the daemon's objects in the cluster, which watches keep fresh.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use enginery_base::error::{Result, root_cause};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use kube::api::DynamicObject;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use serde_json::Value;
use tokio::sync::{Notify, watch};

use super::api::{ApiClient, REQUEST_TIMEOUT, request_error, timeout_error, unreachable_error};
use super::kind::Kind;
use super::labels::{DIGEST_ANNOTATION, GROUP_LABEL, MANAGED_BY_LABEL, MANAGER};
use super::object::{Group, Object};

const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(120);
const WATCHED_KINDS: [Kind; 5] =
    [Kind::Job, Kind::Deployment, Kind::LeaderWorkerSet, Kind::Service, Kind::Pod];

type WatchEvents = BoxStream<'static, watcher::Result<Event<DynamicObject>>>;

pub struct Mirror {
    pub api: ApiClient,
    has_leader_worker_sets: AtomicBool,
    /// Each group is a channel, so that a task can wait for its changes. A group with a receiver is in use.
    groups: Mutex<HashMap<String, watch::Sender<Group>>>,
    /// This is notified when an object may have become superfluous.
    pub sweep_is_due: Notify,
}

/// Access to one group's objects. The sweep spares the group while this lives.
pub struct GroupHandle {
    pub name: String,
    group: watch::Receiver<Group>,
    mirror: Arc<Mirror>,
}

/// An object of a group that has no handle.
pub struct UnusedObject {
    pub group: String,
    pub kind: Kind,
    pub object: Arc<Object>,
}

impl Mirror {
    /// Starts the watches, and returns once the copy is complete.
    pub async fn start(api: ApiClient) -> Result<Arc<Self>> {
        let mirror = Arc::new(Self {
            api,
            has_leader_worker_sets: AtomicBool::new(false),
            groups: Mutex::default(),
            sweep_is_due: Notify::new(),
        });
        for kind in WATCHED_KINDS {
            let config = watcher::Config::default().labels(&format!("{MANAGED_BY_LABEL}={MANAGER}"));
            let mut events = watcher::watcher(mirror.api.resource(kind), config).default_backoff().boxed();
            let first_list =
                tokio::time::timeout(FIRST_LIST_TIMEOUT, mirror.follow_until_listed(kind, &mut events));
            match first_list.await.map_err(|_| timeout_error())? {
                Ok(()) => {}
                // A cluster may lack these, since only a model that spans nodes needs them.
                Err(watcher::Error::InitialListFailed(kube::Error::Api(status)))
                    if kind == Kind::LeaderWorkerSet && [403, 404].contains(&status.code) =>
                {
                    continue;
                }
                Err(watcher::Error::InitialListFailed(cause)) => return Err(request_error(cause)),
                Err(cause) => return Err(unreachable_error(&root_cause(&cause))),
            }
            if kind == Kind::LeaderWorkerSet {
                mirror.has_leader_worker_sets.store(true, Ordering::SeqCst);
            }
            tokio::spawn(mirror.clone().follow_forever(kind, events));
        }
        Ok(mirror)
    }

    pub fn has_leader_worker_sets(&self) -> bool {
        self.has_leader_worker_sets.load(Ordering::SeqCst)
    }

    async fn follow_forever(self: Arc<Self>, kind: Kind, mut events: WatchEvents) {
        loop {
            match self.follow_until_listed(kind, &mut events).await {
                Ok(()) => {}
                // With 410 the server only asks for a new list, which the watcher then fetches.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                Err(cause) => tracing::warn!("the watch on each {kind} broke off: {}", root_cause(&cause)),
            }
        }
    }

    /// Applies events until the watcher has sent a complete list, and then makes the copy match that list.
    async fn follow_until_listed(&self, kind: Kind, events: &mut WatchEvents) -> watcher::Result<()> {
        let mut listed = Vec::new();
        while let Some(event) = events.next().await {
            match event? {
                Event::Apply(object) => self.record_present(kind, Object::new(object)),
                Event::Delete(object) => self.record_deleted(kind, Object::new(object)),
                Event::Init => listed.clear(),
                Event::InitApply(object) => listed.push(Object::new(object)),
                Event::InitDone => break,
            }
        }
        let listed_uids: HashSet<_> = listed.iter().map(|object| object.uid().to_owned()).collect();
        let known: Vec<_> =
            self.groups.lock().unwrap().values().flat_map(|group| group.borrow().all(kind)).collect();
        for object in known {
            if !listed_uids.contains(object.uid()) {
                self.record_deleted(kind, object);
            }
        }
        for object in listed {
            self.record_present(kind, object);
        }
        Ok(())
    }

    fn record_present(&self, kind: Kind, object: Arc<Object>) {
        self.update_group_of(&object, |group| {
            group.objects.insert((kind, object.name().to_owned()), object.clone());
        });
    }

    fn record_deleted(&self, kind: Kind, object: Arc<Object>) {
        self.update_group_of(&object, |group| {
            let was_known = group.objects.remove(&(kind, object.name().to_owned())).is_some();
            if was_known && kind == Kind::Pod {
                group.last_deleted_pod = Some(object.clone());
            }
        });
    }

    fn update_group_of(&self, object: &Object, update: impl FnOnce(&mut Group)) {
        let Some(name) = object.label(GROUP_LABEL) else {
            return;
        };
        self.groups.lock().unwrap().entry(name.into()).or_default().send_modify(update);
        self.sweep_is_due.notify_one();
    }

    /// Returns a group as it is now, without keeping it from the sweep.
    pub fn peek(&self, name: &str) -> Option<Group> {
        Some(self.groups.lock().unwrap().get(name)?.borrow().clone())
    }

    pub fn open_group(self: &Arc<Self>, name: String) -> GroupHandle {
        let group = self.groups.lock().unwrap().entry(name.clone()).or_default().subscribe();
        GroupHandle { name, group, mirror: self.clone() }
    }

    /// Searches the groups that have no handle. `is_match` gets a group's name and one of its objects.
    pub fn find_unused(&self, is_match: impl Fn(&str, &Object) -> bool) -> Option<UnusedObject> {
        let mut groups = self.groups.lock().unwrap();
        // Empty groups are forgotten here, so that the map does not grow for ever.
        groups.retain(|_, group| group.receiver_count() > 0 || !group.borrow().objects.is_empty());
        for (name, group) in groups.iter().filter(|(_, group)| group.receiver_count() == 0) {
            for ((kind, _), object) in &group.borrow().objects {
                if is_match(name, object) {
                    return Some(UnusedObject { group: name.clone(), kind: *kind, object: object.clone() });
                }
            }
        }
        None
    }
}

impl GroupHandle {
    pub fn snapshot(&mut self) -> Group {
        self.group.borrow_and_update().clone()
    }

    /// Waits until the group has changed since the last snapshot.
    pub async fn changed(&mut self) {
        // This cannot fail, as the mirror keeps a sender that has a receiver.
        let _ = self.group.changed().await;
    }

    /// Records the pods that are there now as left over from an earlier Deployment or LeaderWorkerSet.
    pub fn mark_pods_as_preexisting(&self) {
        self.mirror.groups.lock().unwrap()[&self.name].send_modify(|group| {
            group.preexisting_pods = group.all(Kind::Pod).iter().map(|pod| pod.uid().into()).collect();
        });
    }

    /// Applies an object, unless it is there as it was last applied. Returns once the copy has it.
    pub async fn ensure(&mut self, kind: Kind, object: &Value) -> Result<()> {
        let wanted_digest = object["metadata"]["annotations"][DIGEST_ANNOTATION].as_str();
        let has_digest = |existing: &Object| existing.annotation(DIGEST_ANNOTATION) == wanted_digest;
        if let Some(existing) = self.snapshot().applied(kind)
            && has_digest(&existing)
            && !existing.has_foreign_edits
        {
            return Ok(());
        }
        self.mirror.api.apply(kind, object).await?;
        self.wait_until(|group| group.applied(kind).is_some_and(|existing| has_digest(&existing))).await
    }

    /// Undoes all that others have changed in an object's spec.
    pub async fn restore(&mut self, kind: Kind, object: &Value) -> Result<()> {
        self.ensure(kind, object).await?;
        self.mirror.api.replace_spec(kind, object).await
    }

    /// Deletes an object, and returns once the copy shows that.
    pub async fn delete(&mut self, kind: Kind, object: &Object) -> Result<()> {
        self.mirror.api.delete(kind, object).await?;
        let is_still_there = |known: &Arc<Object>| known.uid() == object.uid() && !known.is_terminating();
        self.wait_until(|group| !group.all(kind).iter().any(is_still_there)).await
    }

    async fn wait_until(&mut self, is_done: impl FnMut(&Group) -> bool) -> Result<()> {
        match tokio::time::timeout(REQUEST_TIMEOUT, self.group.wait_for(is_done)).await {
            Ok(_) => Ok(()),
            Err(_) => Err(timeout_error()),
        }
    }
}

impl Drop for GroupHandle {
    fn drop(&mut self) {
        // The receiver is given up first, or the sweep could wake and find the group still in use.
        self.group = watch::Sender::default().subscribe();
        self.mirror.sweep_is_due.notify_one();
    }
}
