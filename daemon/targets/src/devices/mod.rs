//! Devices: those that a plan knows by name, those that this host has, and which process has which.

mod ranks;
mod seats;

use std::collections::BTreeMap;
use std::path::Path;

use enginery_artifact::Family;
use enginery_base::error::{Class, Error, Result};
use enginery_runtime::llama::{self, Gpu};
use enginery_spec::quantization::size;
use enginery_spec::{Hardware, table};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::ranks::{free_port, open, serve_rank};
pub use self::seats::Seats;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Device {
    /// Its kind, as in `target.hardware`.
    pub hardware: Hardware,
    /// Of one device, such as `80GiB`.
    pub memory: String,
    /// How many an instance has. Without it, any number.
    #[schemars(range(min = 1, max = 4096))]
    pub count: Option<usize>,
    /// Default: true.
    pub bfloat16: Option<bool>,
    /// Default: false.
    pub fp8: Option<bool>,
    /// What AWS's compiler calls it.
    pub family: Option<Family>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Catalog(pub BTreeMap<String, Device>);

impl Catalog {
    /// The built-in devices, and over them those of the user's file.
    pub fn load(own: Option<&Path>) -> Result<Self> {
        let mut all = table::read::<Device>("catalog.yaml", include_str!("catalog.yaml"), None)?;
        if let Some(path) = own {
            all.extend(table::load(path, None)?);
        }
        let checked = all.into_iter().map(|(name, (device, place))| match size(&device.memory) {
            Some(_) if device.hardware != Hardware::Auto => Ok((name, device)),
            _ => {
                let message = format!("`{name}` needs a kind of `hardware`, and a size as its `memory`");
                Err(Error {
                    class: Class::Usage,
                    problems: vec![place.problem(message, "write `{hardware: cuda, memory: 24GiB}`")],
                })
            }
        });
        checked.collect::<Result<_>>().map(Self)
    }
}

/// Those that the embedded runtime can use.
pub fn gpus(hardware: Hardware) -> Vec<Gpu> {
    llama::gpus().into_iter().filter(|gpu| gpu.backend() == hardware.to_string()).collect()
}

/// The variable by which a vendor's runtime is told its devices.
pub fn selector(hardware: Hardware) -> Option<&'static str> {
    match hardware {
        Hardware::Cuda => Some("CUDA_VISIBLE_DEVICES"),
        Hardware::Rocm => Some("HIP_VISIBLE_DEVICES"),
        Hardware::Ascend => Some("ASCEND_RT_VISIBLE_DEVICES"),
        Hardware::Neuron => Some("NEURON_RT_VISIBLE_CORES"),
        _ => None,
    }
}

/// The names of the devices that a vendor's runtime may use here: those `listed` in its variable, or else all.
pub fn visible(hardware: Hardware, listed: Option<String>) -> Vec<String> {
    const MOST: usize = 4096;
    if let Some(listed) = listed {
        let range =
            |part: &str| Some((part.split_once('-')?.0.parse().ok()?, part.split_once('-')?.1.parse().ok()?));
        let parts = listed.split(',').map(str::trim).filter(|part| !part.is_empty() && *part != "-1");
        let each = |part: &str| match range(part) {
            Some((first, last)) => (first..=last).take(MOST).map(|index: usize| index.to_string()).collect(),
            None => vec![part.to_owned()],
        };
        return parts.flat_map(each).collect();
    }
    let (folder, stem, per_node) = match hardware {
        Hardware::Cuda => ("/dev", "nvidia", 1),
        Hardware::Rocm if Path::new("/dev/kfd").exists() => ("/dev/dri", "renderD", 1),
        Hardware::Ascend => ("/dev", "davinci", 1),
        Hardware::Neuron => ("/dev", "neuron", 2),
        _ => return Vec::new(),
    };
    let nodes = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let nodes = nodes.filter_map(|node| node.file_name().to_str()?.strip_prefix(stem)?.parse::<usize>().ok());
    (0..per_node * nodes.count()).map(|index| index.to_string()).collect()
}
