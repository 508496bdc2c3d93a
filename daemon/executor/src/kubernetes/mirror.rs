//! The API server's client, and a copy of the daemon's objects that watches keep fresh.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use enginery_base::error::{Class, Error, Result, root_cause};
use futures_util::{Stream, StreamExt};
use kube::api::{DeleteParams, DynamicObject, ObjectMeta, Patch, PatchParams, Preconditions};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};
use serde_json::Value;
use tokio::sync::{Notify, watch};

use super::kind::Kind;
use super::objects::{DIGEST, GROUP, MANAGED_BY, MANAGER};

const PATIENCE: Duration = Duration::from_secs(30);

pub struct Mirror {
    client: Client,
    pub namespace: String,
    pub has_leader_worker_sets: AtomicBool,
    groups: Mutex<HashMap<String, watch::Sender<Group>>>,
    /// Something may have become superfluous.
    pub stir: Notify,
}

/// The objects of one build, or of one release.
#[derive(Clone, Default)]
pub struct Group {
    pub objects: BTreeMap<(Kind, String), Arc<Object>>,
    /// The pod that was deleted last, as it was then.
    pub gone: Option<Arc<Object>>,
    /// The uids of the pods that were there before their set was made anew.
    pub forerunners: HashSet<String>,
}

#[derive(Default)]
pub struct Object {
    pub meta: ObjectMeta,
    pub status: Value,
    /// Somebody else has written to its spec.
    pub is_touched: bool,
}

/// While this lives, the sweep spares the group.
pub struct Hold {
    pub name: String,
    group: watch::Receiver<Group>,
    mirror: Arc<Mirror>,
}

impl Mirror {
    /// As kubectl does, or with the pod's service account.
    pub async fn connect(namespace: Option<String>) -> Result<Self> {
        enginery_base::http::install_cryptography();
        let unusable = |cause: &(dyn std::error::Error + 'static)| {
            let hint = "run the daemon in a pod, or name a kubeconfig in KUBECONFIG";
            Error::usage(format!("no cluster can be used: {}", root_cause(cause)), hint)
        };
        let config = kube::Config::infer().await.map_err(|cause| unusable(&cause))?;
        let namespace = namespace.unwrap_or(config.default_namespace.clone());
        let (has_leader_worker_sets, groups, stir) = Default::default();
        let client = Client::try_from(config).map_err(|cause| unusable(&cause))?;
        Ok(Self { client, namespace, has_leader_worker_sets, groups, stir })
    }

    fn api(&self, kind: Kind) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), &self.namespace, &kind.resource())
    }

    pub fn pods(&self) -> Api<k8s_openapi::api::core::v1::Pod> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// Returns once the copy is whole.
    pub async fn watch(self) -> Result<Arc<Self>> {
        let mirror = Arc::new(self);
        for kind in [Kind::Job, Kind::Deployment, Kind::LeaderWorkerSet, Kind::Service, Kind::Pod] {
            let config = watcher::Config::default().labels(&format!("{MANAGED_BY}={MANAGER}"));
            let mut events = watcher::watcher(mirror.api(kind), config).default_backoff().boxed();
            match tokio::time::timeout(4 * PATIENCE, mirror.follow(kind, &mut events))
                .await
                .map_err(|_| late())?
            {
                Ok(()) => {
                    _ = mirror
                        .has_leader_worker_sets
                        .fetch_or(kind == Kind::LeaderWorkerSet, Ordering::SeqCst)
                }
                // Only a model that spans nodes needs them.
                Err(watcher::Error::InitialListFailed(kube::Error::Api(status)))
                    if kind == Kind::LeaderWorkerSet && [403, 404].contains(&status.code) =>
                {
                    continue;
                }
                Err(watcher::Error::InitialListFailed(cause)) => return Err(failure(cause)),
                Err(cause) => return Err(unreachable(&root_cause(&cause))),
            }
            let mirror = mirror.clone();
            tokio::spawn(async move {
                loop {
                    match mirror.follow(kind, &mut events).await {
                        // It only asks for a new list.
                        Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                        Err(cause) => {
                            tracing::warn!("the watch on each {kind} broke off: {}", root_cause(&cause))
                        }
                        Ok(()) => {}
                    }
                }
            });
        }
        Ok(mirror)
    }

    /// Until a list is complete.
    async fn follow(
        &self,
        kind: Kind,
        events: &mut (impl Stream<Item = watcher::Result<Event<DynamicObject>>> + Unpin),
    ) -> watcher::Result<()> {
        let mut listed = Vec::new();
        while let Some(event) = events.next().await {
            match event? {
                Event::Apply(object) => self.note(kind, Object::new(object), true),
                Event::Delete(object) => self.note(kind, Object::new(object), false),
                Event::Init => listed.clear(),
                Event::InitApply(object) => listed.push(Object::new(object)),
                Event::InitDone => break,
            }
        }
        let there: HashSet<_> = listed.iter().map(|object| object.uid().to_owned()).collect();
        let known: Vec<_> =
            self.groups.lock().unwrap().values().flat_map(|group| group.borrow().all(kind)).collect();
        known
            .into_iter()
            .filter(|old| !there.contains(old.uid()))
            .for_each(|old| self.note(kind, old, false));
        listed.into_iter().for_each(|object| self.note(kind, object, true));
        Ok(())
    }

    fn note(&self, kind: Kind, object: Arc<Object>, is_there: bool) {
        let Some(name) = object.label(GROUP) else { return };
        self.groups.lock().unwrap().entry(name.into()).or_default().send_modify(|group| {
            let key = (kind, object.name().to_owned());
            if is_there {
                group.objects.insert(key, object.clone());
            } else if group.objects.remove(&key).is_some() && kind == Kind::Pod {
                group.gone = Some(object.clone());
            }
        });
        self.stir.notify_one();
    }

    pub fn has(&self, name: &str, holds: impl Fn(&Group) -> bool) -> bool {
        self.groups.lock().unwrap().get(name).is_some_and(|group| holds(&group.borrow()))
    }

    pub fn hold(self: &Arc<Self>, name: String) -> Hold {
        let group = self.groups.lock().unwrap().entry(name.clone()).or_default().subscribe();
        Hold { name, group, mirror: self.clone() }
    }

    /// Among the groups that nobody holds, by their names.
    pub fn find_unheld(
        &self,
        is_sought: impl Fn(&str, &Object) -> bool,
    ) -> Option<(String, Kind, Arc<Object>)> {
        let mut groups = self.groups.lock().unwrap();
        groups.retain(|_, group| group.receiver_count() > 0 || !group.borrow().objects.is_empty());
        groups.iter().filter(|(_, group)| group.receiver_count() == 0).find_map(|(name, group)| {
            let group = group.borrow();
            let ((kind, _), object) = group.objects.iter().find(|(_, object)| is_sought(name, object))?;
            Some((name.clone(), *kind, object.clone()))
        })
    }

    pub async fn get(&self, kind: Kind, name: &str) -> Result<Option<DynamicObject>> {
        call(self.api(kind).get_opt(name)).await
    }

    /// Returns its uid.
    pub async fn apply(&self, kind: Kind, object: &Value) -> Result<String> {
        let (name, parameters) =
            (object["metadata"]["name"].as_str().unwrap_or_default(), PatchParams::apply(MANAGER).force());
        let applied = call(self.api(kind).patch(name, &parameters, &Patch::Apply(object))).await?;
        Ok(applied.metadata.uid.unwrap_or_default())
    }
}

impl Hold {
    pub fn now(&mut self) -> Group {
        self.group.borrow_and_update().clone()
    }

    /// Since the last [`Self::now`].
    pub async fn changed(&mut self) {
        // The sender is kept while it has a receiver.
        let _ = self.group.changed().await;
    }

    pub fn note_forerunners(&self) {
        self.mirror.groups.lock().unwrap()[&self.name].send_modify(|group| {
            group.forerunners = group.all(Kind::Pod).iter().map(|pod| pod.uid().into()).collect();
        });
    }

    /// Asks nothing if the object is there as it was last applied. Returns once the copy has it.
    pub async fn ensure(&mut self, kind: Kind, object: &Value) -> Result<()> {
        let wanted = object["metadata"]["annotations"][DIGEST].as_str();
        let is_right = |group: &Group| group.one(kind).is_some_and(|own| own.annotation(DIGEST) == wanted);
        let group = self.now();
        if is_right(&group) && !group.one(kind).is_some_and(|own| own.is_touched) {
            return Ok(());
        }
        self.mirror.apply(kind, object).await?;
        self.until(is_right).await
    }

    /// An apply leaves the fields that others have added, so this replaces the whole spec.
    pub async fn restore(&mut self, kind: Kind, object: &Value) -> Result<()> {
        self.ensure(kind, object).await?;
        let steps = serde_json::json!([{ "op": "replace", "path": "/spec", "value": object["spec"] }]);
        let patch = Patch::<()>::Json(serde_json::from_value(steps).expect("it is a JSON patch"));
        let parameters = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        call(self.mirror.api(kind).patch(name, &parameters, &patch)).await.map(drop)
    }

    /// Only this very object goes, with what it owns.
    pub async fn delete(&mut self, kind: Kind, object: &Object) -> Result<()> {
        let only = Preconditions { uid: object.meta.uid.clone(), resource_version: None };
        let (api, parameters) = (self.mirror.api(kind), DeleteParams::background().preconditions(only));
        call(async {
            match api.delete(object.name(), &parameters).await {
                Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => Ok(()),
                other => other.map(drop),
            }
        })
        .await?;
        self.until(|group| group.all(kind).iter().all(|own| own.uid() != object.uid() || own.is_leaving()))
            .await
    }

    async fn until(&mut self, is_done: impl FnMut(&Group) -> bool) -> Result<()> {
        tokio::time::timeout(PATIENCE, self.group.wait_for(is_done)).await.map(drop).map_err(|_| late())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // The sweep must not wake to find it still held.
        self.group = watch::Sender::default().subscribe();
        self.mirror.stir.notify_one();
    }
}

impl Group {
    pub fn all(&self, kind: Kind) -> Vec<Arc<Object>> {
        self.objects.iter().filter(|((own, _), _)| *own == kind).map(|(_, object)| object.clone()).collect()
    }

    /// Unless it is being deleted, or a controller has made it with the labels of ours.
    pub fn one(&self, kind: Kind) -> Option<Arc<Object>> {
        self.all(kind).into_iter().find(|object| !object.is_leaving() && object.annotation(DIGEST).is_some())
    }
}

impl Object {
    fn new(DynamicObject { metadata, mut data, .. }: DynamicObject) -> Arc<Self> {
        let mut others =
            metadata.managed_fields.iter().flatten().filter(|own| own.manager.as_deref() != Some(MANAGER));
        let is_touched =
            others.any(|own| own.fields_v1.as_ref().is_some_and(|fields| fields.0.get("f:spec").is_some()));
        Arc::new(Self {
            meta: ObjectMeta { managed_fields: None, ..metadata },
            status: data["status"].take(),
            is_touched,
        })
    }

    pub fn name(&self) -> &str {
        self.meta.name.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.meta.uid.as_deref().unwrap_or_default()
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.meta.labels.as_ref()?.get(name).map(String::as_str)
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.meta.annotations.as_ref()?.get(name).map(String::as_str)
    }

    pub fn is_owned_by(&self, uid: &str) -> bool {
        self.meta.owner_references.iter().flatten().any(|owner| owner.uid == uid)
    }

    pub fn is_leaving(&self) -> bool {
        self.meta.deletion_timestamp.is_some()
    }

    pub fn age(&self) -> Duration {
        let created = self.meta.creation_timestamp.as_ref().map_or(0, |time| time.0.as_millisecond());
        Duration::from_millis((enginery_base::clock::now() - created).max(0) as u64)
    }
}

async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    tokio::time::timeout(PATIENCE, request).await.map_err(|_| late())?.map_err(failure)
}

fn failure(cause: kube::Error) -> Error {
    let kube::Error::Api(status) = &cause else { return unreachable(&root_cause(&cause)) };
    let (class, hint) = match status.code {
        403 if status.message.contains("quota") => (Class::Wait, "raise the namespace's ResourceQuota"),
        401 | 403 => {
            (Class::Denied, "give the daemon the Role in deploy/kubernetes/rbac.yaml, in this namespace")
        }
        404 => (Class::Denied, "create the namespace, or name another with --namespace"),
        400 | 422 => (Class::Denied, "correct `pods` in the daemon's config"),
        _ => return unreachable(&status.message),
    };
    Error::new(class, format!("Kubernetes refuses: {:.1000}", status.message), hint)
}

fn unreachable(cause: &str) -> Error {
    Error::new(
        Class::Unreachable,
        format!("Kubernetes cannot be asked: {cause:.500}"),
        "check its API server, and the way to it",
    )
}

fn late() -> Error {
    unreachable("no answer came in time")
}
