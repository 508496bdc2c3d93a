//! The objects of a build and of a release. Nothing here does I/O, so the daemon and `enginery render` make the same.

use enginery_artifact::Placement;
use enginery_model::digest;
use serde_json::{Value, json};

use super::build_plan::PlannedBuild;
use super::cluster_config::{ClusterConfig, Membership};
use super::inside::ReplicaConfig;
use super::kind::Kind;
use super::labels::{COMPONENT_LABEL, DIGEST_ANNOTATION, GROUP_LABEL, REPLICA_COMPONENT};
use super::pod_config::PodConfig;
use super::pod_template::{PodNeeds, PodRole, PodTemplate};

/// The port on which a replica's pod listens.
pub const REPLICA_PORT: u16 = 8642;

/// What a release's objects are made from.
pub struct ReleaseSettings<'a> {
    pub job: &'a str,
    /// The name that the build's delivery has in the artifact store.
    pub delivery: String,
    pub image: &'a str,
    pub pods: &'a PodConfig,
    pub placement: &'a Placement,
    pub replicas: usize,
    /// The memory of one replica, over all its nodes.
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub replica_config: ReplicaConfig,
}

pub struct ReleaseObjects {
    pub service: Value,
    /// This is a Deployment, or a LeaderWorkerSet where a replica spans nodes.
    pub workload_kind: Kind,
    pub workload: Value,
}

/// Makes an object ready to be applied: takes out what is null or empty, and annotates it with the digest of the rest.
pub fn finalize(mut object: Value) -> Value {
    remove_empty_fields(&mut object);
    object["metadata"]["annotations"][DIGEST_ANNOTATION] = digest::of_value(&object).into();
    object
}

fn remove_empty_fields(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|key, value| match value {
                Value::Null => false,
                Value::Array(items) => !items.is_empty(),
                // An empty `emptyDir` means something: it is the volume's kind.
                Value::Object(inner) => !inner.is_empty() || key == "emptyDir",
                _ => true,
            });
            fields.values_mut().for_each(remove_empty_fields);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_empty_fields),
        _ => {}
    }
}

/// Makes a build's Job. `request_location` is the request's name in the artifact store, or a file in the pod.
pub fn build_job(
    cluster_config: &ClusterConfig,
    name: &str,
    build: &PlannedBuild,
    request_location: &str,
) -> Value {
    let membership = Membership { group: name, job: &build.request.job.name };
    let mut job = cluster_config.new_group_object(Kind::Job, membership, "build");
    let pod = PodTemplate {
        cluster_config,
        role: PodRole::Build,
        image: &build.request.conditions.image,
        pods: &build.pods,
        needs: build.needs,
        arguments: &["build", "--order", request_location],
    };
    let mut template = pod.render(&job);
    // Kubernetes must not retry, since the daemon decides what is tried again.
    template["spec"]["restartPolicy"] = "Never".into();
    job["spec"] = json!({ "backoffLimit": 0, "template": template });
    job
}

/// Makes the finalized objects that serve a release.
pub fn release_objects(cluster_config: &ClusterConfig, release: &ReleaseSettings) -> ReleaseObjects {
    let config = &release.replica_config;
    let membership = Membership { group: &config.group, job: release.job };
    let workload_kind = if config.nodes > 1 { Kind::LeaderWorkerSet } else { Kind::Deployment };
    let mut workload = cluster_config.new_group_object(workload_kind, membership, REPLICA_COMPONENT);

    let listen = format!("0.0.0.0:{REPLICA_PORT}");
    let pod = PodTemplate {
        cluster_config,
        role: PodRole::Replica(config),
        image: release.image,
        pods: release.pods,
        needs: PodNeeds {
            hardware: release.placement.hardware,
            memory_bytes: release.memory_bytes.div_ceil(config.nodes as u64),
            disk_bytes: release.disk_bytes,
            devices: release.placement.parallelism.world_size() / config.nodes,
            has_tool: config.tool.is_some(),
        },
        arguments: &["serve", &release.delivery, "--listen", &listen, "--allow-host", "*"],
    };
    let mut leader = pod.render(&workload);
    add_port_and_probe(&mut leader["spec"]["containers"][0]);

    let selector = json!({ GROUP_LABEL: config.group, COMPONENT_LABEL: REPLICA_COMPONENT });
    let mut service = cluster_config.new_group_object(Kind::Service, membership, REPLICA_COMPONENT);
    service["spec"] =
        json!({ "selector": selector, "ports": [{ "name": "http", "port": 80, "targetPort": "http" }] });

    let rolling_update = json!({ "maxUnavailable": 0, "maxSurge": 1 });
    if workload_kind == Kind::Deployment {
        workload["spec"] = json!({
            "replicas": release.replicas,
            "selector": { "matchLabels": selector },
            "template": leader,
            "strategy": { "type": "RollingUpdate", "rollingUpdate": rolling_update },
            "progressDeadlineSeconds": 86_400,
            "revisionHistoryLimit": 1,
        });
    } else {
        // The LeaderWorkerSet's controller makes a Service with the group's name, so ours needs another.
        service["metadata"]["name"] = format!("{}-api", config.group).into();
        let worker = pod.render(&cluster_config.new_group_object(workload_kind, membership, "worker"));
        workload["spec"] = json!({
            "replicas": release.replicas,
            "rolloutStrategy": { "type": "RollingUpdate", "rollingUpdateConfiguration": rolling_update },
            "leaderWorkerTemplate": {
                "size": config.nodes,
                "restartPolicy": "RecreateGroupOnPodRestart",
                "leaderTemplate": leader,
                "workerTemplate": worker,
            },
        });
    }
    ReleaseObjects { service: finalize(service), workload_kind, workload: finalize(workload) }
}

/// A replica needs no liveness probe: it listens only once its engine is checked and loaded, and ends by itself if the
/// engine stops.
fn add_port_and_probe(container: &mut Value) {
    container["ports"] = json!([{ "name": "http", "containerPort": REPLICA_PORT, "protocol": "TCP" }]);
    container["readinessProbe"] = json!({
        "httpGet": { "path": "/readyz", "port": "http" },
        "periodSeconds": 2,
        "timeoutSeconds": 5,
        "failureThreshold": 5,
    });
}
