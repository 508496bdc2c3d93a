//! The config's `pods`: the image and the nodes for each target.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use enginery_artifact::Placement;
use enginery_base::error::{Class, Error, Result};
use enginery_base::{clock, secrets};
use enginery_model::{Problem, nearest};
use enginery_spec::{Hardware, Runtime, table};
use enginery_targets::devices::Catalog;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const DEFAULT: &str = "default";

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Pods {
    /// An image that has this version of `enginery` on its PATH, and the runtime's tool if that is to run.
    #[schemars(length(min = 1, max = 1000))]
    pub image: Option<String>,
    /// The labels that a node must have.
    pub node_selector: BTreeMap<String, String>,
    /// As in a pod's spec.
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
    /// For a cloud's identity. The pods get no token for Kubernetes.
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

#[derive(Serialize)]
pub struct Targets(BTreeMap<String, Pods>);

impl Targets {
    /// From the key `pods` of a config file.
    pub fn load(file: &Path, catalog: &Catalog) -> Result<Self> {
        let mut known: Vec<String> = catalog.0.keys().cloned().chain([DEFAULT.into()]).collect();
        for runtime in Runtime::OTHERS.into_iter().chain([Runtime::Embedded]) {
            known.extend(runtime.hardware().iter().flat_map(|hardware| names(runtime, *hardware)));
        }
        let all = table::load::<Pods>(file, Some("pods"))?;
        let faults = all.iter().filter_map(|(name, (pods, place))| {
            let unknown = (!known.contains(name)).then(|| {
                let meant = nearest(name, known.iter().map(String::as_str))
                    .map(|name| format!("did you mean `{name}`? "));
                let hint =
                    "a target is `default`, a kind of hardware, a runtime, RUNTIME/HARDWARE or a device";
                Problem::new(format!("unknown target `{name:.100}`"), meant.unwrap_or_default() + hint)
            });
            unknown.or_else(|| pods.fault(name)).map(|problem| place.problem(problem.message, problem.hint))
        });
        match faults.collect::<Vec<_>>() {
            problems if !problems.is_empty() => Err(Error { class: Class::Usage, problems }),
            _ => Ok(Self(all.into_iter().map(|(name, (pods, _))| (name, pods)).collect())),
        }
    }

    /// What `hardware: auto` finds: the first accelerator of the runtime's that has an entry.
    pub fn best(&self, runtime: Runtime) -> Option<Hardware> {
        let has_entry = |own: &Hardware| {
            [own.to_string(), format!("{runtime}/{own}")].iter().any(|name| self.0.contains_key(name))
        };
        runtime.hardware().iter().copied().filter(|own| *own != Hardware::Cpu).find(has_entry)
    }

    /// All that apply, the more specific over the less.
    pub fn of(&self, placement: &Placement, device: Option<&str>) -> Pods {
        let all = [DEFAULT.into()]
            .into_iter()
            .chain(names(placement.runtime, placement.hardware))
            .chain(device.map(String::from));
        all.filter_map(|name| self.0.get(&name).cloned()).fold(Pods::default(), Pods::under)
    }
}

fn names(runtime: Runtime, hardware: Hardware) -> [String; 3] {
    [hardware.to_string(), runtime.to_string(), format!("{runtime}/{hardware}")]
}

impl Pods {
    fn under(self, more: Self) -> Self {
        let merged = |own: BTreeMap<_, _>, more| own.into_iter().chain(more).collect();
        Self {
            image: more.image.or(self.image),
            node_selector: merged(self.node_selector, more.node_selector),
            tolerations: [self.tolerations, more.tolerations].concat(),
            cpu: more.cpu.or(self.cpu),
            memory_factor: more.memory_factor.or(self.memory_factor),
            resource: more.resource.or(self.resource),
            devices_per_node: more.devices_per_node.or(self.devices_per_node),
            patience: more.patience.or(self.patience),
            env: merged(self.env, more.env),
            volumes: merged(self.volumes, more.volumes),
            pull_secrets: [self.pull_secrets, more.pull_secrets].concat(),
            service_account: more.service_account.or(self.service_account),
            runtime_class: more.runtime_class.or(self.runtime_class),
            priority_class: more.priority_class.or(self.priority_class),
            user: more.user.or(self.user),
        }
    }

    fn fault(&self, name: &str) -> Option<Problem> {
        let refuse =
            |key: &str, cause: &str, hint: &str| Problem::new(format!("`{name}.{key}` {cause}"), hint);
        let patience = self.patience.as_ref().and_then(|time| clock::duration(time).err());
        let secret = self.env.keys().find(|name| secrets::is_one(name));
        let relative = self.volumes.keys().find(|path| !path.starts_with('/'));
        (patience.map(|hint| refuse("patience", "is not a time", &hint)))
            .or(secret.map(|own| {
                refuse("env", &format!("has {own}"), "set it for the daemon, which passes it on in a Secret")
            }))
            .or(relative.map(|path| {
                refuse(
                    "volumes",
                    &format!("has `{path:.100}`"),
                    "write an absolute path, and then the claim's name",
                )
            }))
    }

    pub fn patience(&self) -> Duration {
        self.patience.as_ref().and_then(|time| clock::duration(time).ok()).unwrap_or(Duration::from_secs(300))
    }

    /// `None` for a CPU, and for hardware that has no usual name.
    pub fn resource(&self, hardware: Hardware) -> Option<&str> {
        let usual = match hardware {
            Hardware::Cpu => return None,
            Hardware::Cuda => Some("nvidia.com/gpu"),
            Hardware::Rocm => Some("amd.com/gpu"),
            Hardware::Neuron => Some("aws.amazon.com/neuroncore"),
            Hardware::Ascend => Some("huawei.com/Ascend910"),
            Hardware::Auto | Hardware::Metal | Hardware::Vulkan => None,
        };
        self.resource.as_deref().or(usual)
    }

    /// For one replica. Each has the same number of ranks.
    pub fn nodes(&self, placement: &Placement) -> usize {
        let ranks = placement.parallelism.world();
        let most = self.devices_per_node.filter(|_| placement.hardware != Hardware::Cpu).unwrap_or(ranks);
        (ranks.div_ceil(most)..ranks).find(|nodes| ranks.is_multiple_of(*nodes)).unwrap_or(ranks)
    }

    pub fn reaches(&self, path: &Path) -> bool {
        let path = std::path::absolute(path).unwrap_or_default();
        let mut plain = std::path::PathBuf::new();
        for part in path.components() {
            if part == std::path::Component::ParentDir { _ = plain.pop() } else { plain.push(part) }
        }
        self.volumes.keys().any(|folder| plain.starts_with(folder))
    }
}
