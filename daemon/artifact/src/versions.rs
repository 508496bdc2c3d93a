//! The installed versions of a vendor's tool.

use std::collections::BTreeMap;

use enginery_spec::Runtime;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The installed versions of a vendor's tool.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ToolVersions {
    /// The version that `target.sdk` is about.
    pub sdk: String,
    /// The versions of its Python packages, by name.
    pub packages: BTreeMap<String, String>,
}

impl ToolVersions {
    /// Whether this installation has an OpenAI server.
    pub fn has_server(&self, runtime: Runtime) -> bool {
        match runtime {
            Runtime::OptimumNeuron => self.packages.contains_key("vllm"),
            Runtime::Mindspeed => false,
            Runtime::Embedded | Runtime::Vllm | Runtime::TensorrtLlm => true,
        }
    }
}

impl std::fmt::Display for ToolVersions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let packages: Vec<_> =
            self.packages.iter().map(|(name, version)| format!("{name} {version}")).collect();
        f.write_str(&packages.join(", "))
    }
}
