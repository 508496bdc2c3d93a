//! The key `pods` of the daemon's config: the image and the nodes for each target.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use enginery_artifact::Placement;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::{clock, secrets};
use enginery_model::{Problem, nearest};
use enginery_spec::{Hardware, Runtime, table};
use enginery_targets::devices::DeviceCatalog;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const DEFAULT_TARGET: &str = "default";
const DEFAULT_SCHEDULING_TIMEOUT: Duration = Duration::from_secs(300);

/// The settings of the pods for one target.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PodConfig {
    /// An image that has this version of `enginery` on its PATH, and the runtime's tool if that is to run.
    #[schemars(length(min = 1, max = 1000))]
    pub image: Option<String>,
    /// The labels that a node must have.
    pub node_selector: BTreeMap<String, String>,
    /// The tolerations, as in a pod's spec.
    pub tolerations: Vec<Toleration>,
    /// The cores of each pod. Default: 4.
    #[schemars(range(min = 1, max = 1024))]
    pub cpu: Option<u32>,
    /// A pod requests the plan's memory times this, and may take twice that. Default: 1.25.
    #[schemars(range(min = 0.01, max = 100))]
    pub memory_factor: Option<f64>,
    /// What the device plugin calls one device, such as `nvidia.com/gpu`.
    pub resource: Option<String>,
    /// A model with more ranks than this spans nodes. Default: no limit.
    #[schemars(range(min = 1, max = 4096))]
    pub devices_per_node: Option<usize>,
    /// How long a pod may wait for a node before that is an error, such as `5m`, which is the default.
    pub patience: Option<String>,
    /// Variables for the pods.
    pub env: BTreeMap<String, String>,
    /// Folders, each with the PersistentVolumeClaim that builds have there: `{/models: my-claim}`.
    pub volumes: BTreeMap<String, String>,
    /// The Secrets with which images are pulled.
    pub pull_secrets: Vec<String>,
    /// The pods' ServiceAccount, for a cloud's identity. The pods get no token for Kubernetes.
    pub service_account: Option<String>,
    /// The pods' RuntimeClass.
    pub runtime_class: Option<String>,
    /// The pods' PriorityClass.
    pub priority_class: Option<String>,
    /// The user id to run as. Default: the image's, which must not be root.
    pub user: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Toleration {
    key: Option<String>,
    operator: Option<String>,
    value: Option<String>,
    effect: Option<String>,
    toleration_seconds: Option<u32>,
}

/// The entries of `pods`, by target. A target is `default`, a kind of hardware, a runtime, RUNTIME/HARDWARE or a device.
#[derive(Serialize)]
pub struct PodConfigs(BTreeMap<String, PodConfig>);

impl PodConfigs {
    /// Reads the key `pods` of a config file. An error has the first problem of each entry.
    pub fn load(file: &Path, catalog: &DeviceCatalog) -> Result<Self> {
        let known_targets = known_targets(catalog);
        let mut configs = BTreeMap::new();
        let mut problems = Vec::new();
        for (target, (config, place)) in table::load::<PodConfig>(file, Some("pods"))? {
            let checked = check_target(&target, &known_targets).and_then(|()| config.check(&target));
            if let Err(problem) = checked {
                problems.push(place.problem(problem.message, problem.hint));
            }
            configs.insert(target, config);
        }
        if !problems.is_empty() {
            return Err(Error { class: ErrorClass::Usage, problems });
        }
        Ok(Self(configs))
    }

    /// Returns the first of the runtime's accelerators that has an entry. In a cluster, `hardware: auto` means that one.
    pub(super) fn first_accelerator(&self, runtime: Runtime) -> Option<Hardware> {
        let has_entry = |hardware: &Hardware| {
            self.0.contains_key(&hardware.to_string())
                || self.0.contains_key(&format!("{runtime}/{hardware}"))
        };
        runtime
            .supported_hardware()
            .iter()
            .copied()
            .filter(|hardware| *hardware != Hardware::Cpu)
            .find(has_entry)
    }

    /// Merges all entries that apply to a placement. A more specific entry wins over a less specific one.
    pub(super) fn resolve(&self, placement: &Placement, device: Option<&str>) -> PodConfig {
        let mut targets = vec![DEFAULT_TARGET.to_owned()];
        targets.extend(target_names(placement.runtime, placement.hardware));
        targets.extend(device.map(String::from));
        let entries = targets.iter().filter_map(|target| self.0.get(target).cloned());
        entries.fold(PodConfig::default(), PodConfig::overridden_by)
    }
}

/// Names the targets that apply to a runtime on some hardware, from the least specific one.
fn target_names(runtime: Runtime, hardware: Hardware) -> [String; 3] {
    [hardware.to_string(), runtime.to_string(), format!("{runtime}/{hardware}")]
}

fn known_targets(catalog: &DeviceCatalog) -> Vec<String> {
    let mut targets: Vec<String> = catalog.0.keys().cloned().collect();
    targets.push(DEFAULT_TARGET.into());
    for runtime in Runtime::EXPORTED.into_iter().chain([Runtime::Embedded]) {
        for hardware in runtime.supported_hardware() {
            targets.extend(target_names(runtime, *hardware));
        }
    }
    targets
}

fn check_target(target: &str, known_targets: &[String]) -> Result<(), Problem> {
    if known_targets.iter().any(|known| known == target) {
        return Ok(());
    }
    let mut hint =
        String::from("a target is `default`, a kind of hardware, a runtime, RUNTIME/HARDWARE or a device");
    if let Some(suggestion) = nearest(target, known_targets.iter().map(String::as_str)) {
        hint = format!("did you mean `{suggestion}`? {hint}");
    }
    Err(Problem::new(format!("unknown target `{target:.100}`"), hint))
}

impl PodConfig {
    /// Single values of `specific` replace these. Maps are merged, and lists are joined.
    fn overridden_by(self, specific: Self) -> Self {
        let merge = |general: BTreeMap<_, _>, specific| general.into_iter().chain(specific).collect();
        Self {
            image: specific.image.or(self.image),
            node_selector: merge(self.node_selector, specific.node_selector),
            tolerations: [self.tolerations, specific.tolerations].concat(),
            cpu: specific.cpu.or(self.cpu),
            memory_factor: specific.memory_factor.or(self.memory_factor),
            resource: specific.resource.or(self.resource),
            devices_per_node: specific.devices_per_node.or(self.devices_per_node),
            patience: specific.patience.or(self.patience),
            env: merge(self.env, specific.env),
            volumes: merge(self.volumes, specific.volumes),
            pull_secrets: [self.pull_secrets, specific.pull_secrets].concat(),
            service_account: specific.service_account.or(self.service_account),
            runtime_class: specific.runtime_class.or(self.runtime_class),
            priority_class: specific.priority_class.or(self.priority_class),
            user: specific.user.or(self.user),
        }
    }

    /// Checks what the schema cannot.
    fn check(&self, target: &str) -> Result<(), Problem> {
        if let Some(patience) = &self.patience
            && let Err(hint) = clock::parse_duration(patience)
        {
            return Err(Problem::new(format!("`{target}.patience` is not a time"), hint));
        }
        // Whoever can read a pod's spec can read its `env`.
        if let Some(name) = self.env.keys().find(|name| secrets::is_secret_variable(name)) {
            let hint = "set it for the daemon, which passes it on in a Secret";
            return Err(Problem::new(format!("`{target}.env` has {name}"), hint));
        }
        if let Some(path) = self.volumes.keys().find(|path| !path.starts_with('/')) {
            let hint = "write an absolute path, and then the claim's name";
            return Err(Problem::new(format!("`{target}.volumes` has `{path:.100}`"), hint));
        }
        Ok(())
    }

    /// Returns how long a pod may wait for a node, which is the key `patience`.
    pub fn scheduling_timeout(&self) -> Duration {
        let configured = self.patience.as_ref().and_then(|time| clock::parse_duration(time).ok());
        configured.unwrap_or(DEFAULT_SCHEDULING_TIMEOUT)
    }

    /// Returns the name under which a pod requests devices. It is `None` for a CPU, and for hardware that has neither a
    /// configured name nor a usual one.
    pub fn device_resource(&self, hardware: Hardware) -> Option<&str> {
        let usual_name = match hardware {
            Hardware::Cpu => return None,
            Hardware::Cuda => Some("nvidia.com/gpu"),
            Hardware::Rocm => Some("amd.com/gpu"),
            Hardware::Neuron => Some("aws.amazon.com/neuroncore"),
            Hardware::Ascend => Some("huawei.com/Ascend910"),
            Hardware::Auto | Hardware::Metal | Hardware::Vulkan => None,
        };
        self.resource.as_deref().or(usual_name)
    }

    /// Returns the fewest nodes that can hold one replica, with the same number of ranks on each.
    pub fn nodes_per_replica(&self, placement: &Placement) -> usize {
        let ranks = placement.parallelism.world_size();
        let max_ranks_per_node = match self.devices_per_node {
            Some(devices) if placement.hardware != Hardware::Cpu => devices,
            _ => ranks,
        };
        let min_nodes = ranks.div_ceil(max_ranks_per_node);
        (min_nodes..ranks).find(|nodes| ranks.is_multiple_of(*nodes)).unwrap_or(ranks)
    }

    /// Whether a path lies on one of the pods' volumes.
    pub fn mounts(&self, path: &Path) -> bool {
        // A `..` could lead out of a volume, so it is resolved first.
        let mut resolved = PathBuf::new();
        for component in std::path::absolute(path).unwrap_or_default().components() {
            if component == Component::ParentDir {
                resolved.pop();
            } else {
                resolved.push(component);
            }
        }
        self.volumes.keys().any(|folder| resolved.starts_with(folder))
    }
}
