//! The settings that all objects in a cluster have in common.

use enginery_artifact::{ArtifactStore, Placement, PodConditions};
use enginery_model::digest;
use enginery_spec::{Job, Runtime};
use enginery_targets::tools::VendorTools;
use serde_json::{Value, json};

use super::kind::Kind;
use super::labels::{COMPONENT_LABEL, GROUP_LABEL, JOB_LABEL, MANAGED_BY_LABEL, MANAGER, slug};
use super::pod_config::{PodConfig, PodConfigs};

const MAX_LABEL_LENGTH: usize = 63;

/// The settings from which the daemon, or `enginery render`, makes a cluster's objects.
pub struct ClusterConfig {
    pub namespace: Option<String>,
    pub pods: PodConfigs,
    pub store: ArtifactStore,
    /// The vendors' tools, as they are installed in the images.
    pub tools: VendorTools,
    /// The owner reference that every object gets. It is `None` for objects that are rendered for others to apply.
    pub owner: Option<Value>,
}

/// The group that an object belongs to, and that group's job.
#[derive(Clone, Copy)]
pub struct Membership<'a> {
    pub group: &'a str,
    pub job: &'a str,
}

impl ClusterConfig {
    /// Returns a digest of the config's `pods` and `tools`.
    pub(super) fn config_digest(&self) -> String {
        digest::of_value(&(&self.pods, &self.tools))
    }

    /// Begins an object: its kind and its metadata.
    pub(super) fn new_object(&self, kind: Kind, name: &str) -> Value {
        // A daemon in the same namespace must not take rendered objects for its own.
        let manager = if self.owner.is_some() { MANAGER } else { "enginery-render" };
        let metadata = json!({
            "name": name,
            "namespace": self.namespace,
            "labels": { MANAGED_BY_LABEL: manager },
            "ownerReferences": self.owner.as_ref().map(|owner| [owner]),
        });
        json!({ "apiVersion": kind.resource().api_version, "kind": kind.to_string(), "metadata": metadata })
    }

    /// Begins an object of a group. It has the group's name.
    pub(super) fn new_group_object(&self, kind: Kind, membership: Membership, component: &str) -> Value {
        let mut object = self.new_object(kind, membership.group);
        let labels = &mut object["metadata"]["labels"];
        labels[GROUP_LABEL] = membership.group.into();
        labels[JOB_LABEL] = slug(membership.job, MAX_LABEL_LENGTH).into();
        labels[COMPONENT_LABEL] = component.into();
        object
    }

    /// Returns the conditions under which an engine would be gated now, or `None` if no image is configured.
    pub(super) fn gate_conditions(&self, placement: &Placement, pods: &PodConfig) -> Option<PodConditions> {
        let PodConfig { node_selector, cpu, env, runtime_class, .. } = pods;
        let resource = pods.device_resource(placement.hardware);
        let tool = self.tools.get(placement.runtime);
        let settings = digest::of_value(&(node_selector, cpu, env, runtime_class, resource, tool));
        Some(PodConditions { image: pods.image.clone()?, nodes: pods.nodes_per_replica(placement), settings })
    }

    /// Whether a pod would run the job's engine itself, in its gate or as a replica.
    pub(super) fn runs_engine(&self, job: &Job) -> bool {
        match job.runtime() {
            Runtime::Embedded => true,
            Runtime::Mindspeed => false,
            vendor => job.spec.serve.is_some() && self.tools.get(vendor).is_some(),
        }
    }
}
