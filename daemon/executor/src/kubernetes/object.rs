//! What the daemon remembers of the objects in its namespace.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use enginery_base::clock;
use kube::api::{DynamicObject, ObjectMeta};
use serde_json::Value;

use super::kind::Kind;
use super::labels::{DIGEST_ANNOTATION, MANAGER};

/// One object, without its spec.
#[derive(Default)]
pub struct Object {
    pub meta: ObjectMeta,
    pub status: Value,
    /// Whether somebody other than the daemon has written to its spec.
    pub has_foreign_edits: bool,
}

/// The objects of one build, or of one release.
#[derive(Clone, Default)]
pub struct Group {
    /// The objects, by kind and name.
    pub objects: BTreeMap<(Kind, String), Arc<Object>>,
    /// The pod that was deleted last, as it was then. Its status may say why it went.
    pub last_deleted_pod: Option<Arc<Object>>,
    /// The uids of the pods that were there before their Deployment or LeaderWorkerSet was created anew.
    pub preexisting_pods: HashSet<String>,
}

impl Object {
    pub fn new(object: DynamicObject) -> Arc<Self> {
        let DynamicObject { mut metadata, mut data, .. } = object;
        let has_foreign_edits = metadata.managed_fields.take().into_iter().flatten().any(|entry| {
            let is_foreign = entry.manager.as_deref() != Some(MANAGER);
            is_foreign && entry.fields_v1.is_some_and(|fields| fields.0.get("f:spec").is_some())
        });
        Arc::new(Self { meta: metadata, status: data["status"].take(), has_foreign_edits })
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

    /// Whether its deletion has begun.
    pub fn is_terminating(&self) -> bool {
        self.meta.deletion_timestamp.is_some()
    }

    pub fn age(&self) -> Duration {
        let created_at = self.meta.creation_timestamp.as_ref().map_or(0, |time| time.0.as_millisecond());
        Duration::from_millis((clock::now() - created_at).max(0) as u64)
    }

    /// Finds the entry of `status.conditions` that has this type and this status.
    pub fn condition(&self, condition_type: &str, status: &str) -> Option<&Value> {
        let conditions = self.status["conditions"].as_array()?;
        conditions
            .iter()
            .find(|condition| condition["type"] == condition_type && condition["status"] == status)
    }
}

impl Group {
    pub fn all(&self, wanted: Kind) -> Vec<Arc<Object>> {
        let of_kind = self.objects.iter().filter(|((kind, _), _)| *kind == wanted);
        of_kind.map(|(_, object)| object.clone()).collect()
    }

    /// Finds the object of this kind that the daemon has applied, unless it is terminating. Objects that a controller has
    /// made with the same labels do not count.
    pub fn applied(&self, kind: Kind) -> Option<Arc<Object>> {
        let is_applied = |object: &Arc<Object>| object.annotation(DIGEST_ANNOTATION).is_some();
        self.all(kind).into_iter().find(|object| is_applied(object) && !object.is_terminating())
    }

    /// Lists the pods, and after them the one that was deleted last.
    pub fn pods_with_last_deleted(&self) -> Vec<Arc<Object>> {
        let mut pods = self.all(Kind::Pod);
        pods.extend(self.last_deleted_pod.clone());
        pods
    }
}
