//! The installed versions of a vendor's tool.

use std::collections::BTreeMap;

use enginery_spec::Runtime;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Versions {
    /// The one that `target.sdk` is about.
    pub sdk: String,
    pub packages: BTreeMap<String, String>,
}

impl Versions {
    /// Whether it has an OpenAI server.
    pub fn serves(&self, runtime: Runtime) -> bool {
        match runtime {
            Runtime::OptimumNeuron => self.packages.contains_key("vllm"),
            _ => runtime != Runtime::Mindspeed,
        }
    }
}

impl std::fmt::Display for Versions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let all: Vec<_> = self.packages.iter().map(|(name, version)| format!("{name} {version}")).collect();
        f.write_str(&all.join(", "))
    }
}
