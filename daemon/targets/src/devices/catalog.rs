//! The devices that `target.device` can name, so that a plan can aim at hardware that this host lacks.

use std::collections::BTreeMap;
use std::path::Path;

use enginery_artifact::NeuronFamily;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_spec::quantization::parse_size;
use enginery_spec::{Hardware, table};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A model of accelerator, or a kind of cloud instance.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Device {
    /// Its kind, as in `target.hardware`.
    pub hardware: Hardware,
    /// The memory of one device, such as `80GiB`.
    pub memory: String,
    /// How many devices an instance has. Without it, any number can be used.
    #[schemars(range(min = 1, max = 4096))]
    pub count: Option<usize>,
    /// Whether it computes in bfloat16. Default: true.
    pub bfloat16: Option<bool>,
    /// Whether it computes in FP8. Default: false.
    pub fp8: Option<bool>,
    /// What AWS's compiler calls it.
    pub family: Option<NeuronFamily>,
}

/// The known devices, by name.
#[derive(Debug, Clone, Serialize)]
pub struct DeviceCatalog(pub BTreeMap<String, Device>);

impl DeviceCatalog {
    /// Loads the built-in devices, and then those of the user's file, which win.
    pub fn load(user_file: Option<&Path>) -> Result<Self> {
        let mut entries = table::parse_built_in::<Device>("catalog.yaml", include_str!("catalog.yaml"))?;
        if let Some(path) = user_file {
            entries.extend(table::load(path, None)?);
        }
        let mut devices = BTreeMap::new();
        for (name, (device, place)) in entries {
            if device.hardware == Hardware::Auto || parse_size(&device.memory).is_none() {
                let message = format!("`{name}` needs a kind of `hardware`, and a size as its `memory`");
                let problem = place.problem(message, "write `{hardware: cuda, memory: 24GiB}`");
                return Err(Error { class: ErrorClass::Usage, problems: vec![problem] });
            }
            devices.insert(name, device);
        }
        Ok(Self(devices))
    }
}
