//! The template of a build's or a replica's pod.

use std::collections::BTreeMap;

use enginery_spec::Hardware;
use serde_json::{Value, json};

use super::cluster_config::ClusterConfig;
use super::inside::{REPLICA_CONFIG_VARIABLE, ReplicaConfig, TERMINATION_LOG_VARIABLE};
use super::labels::CONTAINER;
use super::pod_config::PodConfig;
use super::secrets::{BUILDS_SECRET, REPLICAS_SECRET};

const WORK_FOLDER: &str = "/work";
const DEFAULT_CORES: u32 = 4;
const DEFAULT_MEMORY_FACTOR: f64 = 1.25;
/// A pod needs disk beyond the plan's figure for reference results, tokenizers and logs.
const SPARE_DISK_BYTES: u64 = 512 << 20;
/// This is roughly the host memory that a vendor's runtime takes for each device.
const TOOL_BYTES_PER_DEVICE: u64 = 4 << 30;
/// A replica drains for a minute.
const REPLICA_GRACE_SECONDS: u32 = 70;
const BUILD_GRACE_SECONDS: u32 = 5;

/// What one pod needs of its node.
#[derive(Clone, Copy)]
pub struct PodNeeds {
    pub hardware: Hardware,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub devices: usize,
    /// Whether it runs a vendor's tool, whose memory the plan can only guess.
    pub has_tool: bool,
}

#[derive(Clone, Copy)]
pub enum PodRole<'a> {
    Build,
    Replica(&'a ReplicaConfig),
}

pub struct PodTemplate<'a> {
    pub cluster_config: &'a ClusterConfig,
    pub role: PodRole<'a>,
    pub image: &'a str,
    pub pods: &'a PodConfig,
    pub needs: PodNeeds,
    /// The arguments of `enginery`, but for `--store`.
    pub arguments: &'a [&'a str],
}

/// A pod's volumes, and where its container mounts them.
#[derive(Default)]
struct Volumes {
    sources: Vec<Value>,
    mounts: Vec<Value>,
}

impl PodTemplate<'_> {
    /// Returns the template. Its pods get the labels of `parent`.
    pub fn render(&self, parent: &Value) -> Value {
        let pods = self.pods;
        let volumes = self.volumes();
        let pull_secrets: Vec<_> = pods.pull_secrets.iter().map(|name| json!({ "name": name })).collect();
        let grace_seconds = match self.role {
            PodRole::Build => BUILD_GRACE_SECONDS,
            PodRole::Replica(_) => REPLICA_GRACE_SECONDS,
        };
        let spec = json!({
            "containers": [self.container(&volumes.mounts)],
            "volumes": volumes.named_sources(),
            "nodeSelector": pods.node_selector,
            "tolerations": pods.tolerations,
            "imagePullSecrets": pull_secrets,
            "serviceAccountName": pods.service_account,
            "runtimeClassName": pods.runtime_class,
            "priorityClassName": pods.priority_class,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": grace_seconds,
            "securityContext": {
                "runAsNonRoot": pods.user != Some(0),
                "runAsUser": pods.user,
                "seccompProfile": { "type": "RuntimeDefault" },
            },
        });
        json!({ "metadata": { "labels": parent["metadata"]["labels"] }, "spec": spec })
    }

    fn container(&self, mounts: &[Value]) -> Value {
        let store = match &self.cluster_config.store.folder {
            Some(folder) => folder.display().to_string(),
            None => self.cluster_config.store.location.clone(),
        };
        let arguments = [self.arguments, &["--store", &store]].concat();
        let secret = match self.role {
            PodRole::Build => BUILDS_SECRET,
            PodRole::Replica(_) => REPLICAS_SECRET,
        };
        json!({
            "name": CONTAINER,
            "image": self.image,
            "command": ["enginery"],
            "args": arguments,
            "env": self.environment(),
            "envFrom": [{ "secretRef": { "name": secret } }],
            "resources": self.resources(),
            "volumeMounts": mounts,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
        })
    }

    fn environment(&self) -> Vec<Value> {
        let mut variables: BTreeMap<&str, String> = BTreeMap::from([
            ("HOME", WORK_FOLDER.into()),
            ("USER", "enginery".into()),
            ("ENGINERY_STATE", format!("{WORK_FOLDER}/state")),
            ("HF_HOME", format!("{WORK_FOLDER}/hub")),
            (TERMINATION_LOG_VARIABLE, "/dev/termination-log".into()),
        ]);
        for (name, value) in &self.pods.env {
            variables.insert(name, value.clone());
        }
        if let PodRole::Replica(config) = self.role {
            // Dollars are escaped, or Kubernetes would put a secret's value in place of a `$(NAME)` in a spec's text.
            variables.insert(REPLICA_CONFIG_VARIABLE, json!(config).to_string().replace('$', r"\u0024"));
        }
        variables.iter().map(|(name, value)| json!({ "name": name, "value": value })).collect()
    }

    fn volumes(&self) -> Volumes {
        let mut volumes = Volumes::default();
        volumes.mount(WORK_FOLDER, json!({ "emptyDir": {} }));
        // Ranks talk through shared memory, of which a container has only 64 MB by default.
        volumes.mount("/dev/shm", json!({ "emptyDir": { "medium": "Memory" } }));

        let is_replica = matches!(self.role, PodRole::Replica(_));
        for (path, claim) in &self.pods.volumes {
            // A replica only reads, and only from the artifact store.
            let holds_store =
                self.cluster_config.store.folder.as_ref().is_some_and(|folder| folder.starts_with(path));
            if holds_store || !is_replica {
                volumes.mount(
                    path,
                    json!({ "persistentVolumeClaim": { "claimName": claim, "readOnly": is_replica } }),
                );
            }
        }
        volumes
    }

    fn resources(&self) -> Value {
        let needs = self.needs;
        let cores = self.pods.cpu.unwrap_or(DEFAULT_CORES).to_string();
        let mut planned_memory = needs.memory_bytes;
        if needs.has_tool {
            planned_memory = planned_memory.max(TOOL_BYTES_PER_DEVICE * needs.devices as u64);
        }
        let memory =
            (planned_memory as f64 * self.pods.memory_factor.unwrap_or(DEFAULT_MEMORY_FACTOR)) as u64;
        // A limit that rests on a guess could kill a sound tool.
        let memory_limit = if needs.has_tool { None } else { Some(mebibytes(memory.saturating_mul(2))) };
        let disk = needs.disk_bytes.saturating_add(SPARE_DISK_BYTES);

        // Without a limit on the cores, an engine would start a thread for each of the node's.
        let mut resources = json!({
            "requests": { "cpu": cores, "memory": mebibytes(memory), "ephemeral-storage": mebibytes(disk) },
            "limits": { "cpu": cores, "memory": memory_limit },
        });
        if needs.devices > 0
            && let Some(resource) = self.pods.device_resource(needs.hardware)
        {
            resources["requests"][resource] = needs.devices.to_string().into();
            resources["limits"][resource] = needs.devices.to_string().into();
        }
        resources
    }
}

impl Volumes {
    /// Mounts of the same source share one volume, since a pod with two volumes of one claim never starts.
    fn mount(&mut self, path: &str, source: Value) {
        let index = match self.sources.iter().position(|known| *known == source) {
            Some(index) => index,
            None => {
                self.sources.push(source);
                self.sources.len() - 1
            }
        };
        self.mounts.push(json!({ "name": format!("volume-{index}"), "mountPath": path }));
    }

    fn named_sources(&self) -> Vec<Value> {
        let mut sources = self.sources.clone();
        for (index, source) in sources.iter_mut().enumerate() {
            source["name"] = format!("volume-{index}").into();
        }
        sources
    }
}

/// Writes a size as a Kubernetes quantity, rounded up.
fn mebibytes(bytes: u64) -> String {
    format!("{}Mi", bytes.div_ceil(1 << 20))
}
