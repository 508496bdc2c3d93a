//! Where an engine runs.

use enginery_compiler::shard::Split;
use enginery_spec::{Hardware, Runtime, RuntimeKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where an engine runs, and how it is split there. A report holds for one placement only.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Placement {
    pub runtime: Runtime,
    pub hardware: Hardware,
    pub parallelism: Split,
    /// The experts of this many of the first layers stay in main memory, beside a GPU.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub host_expert_layers: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl Placement {
    /// Whether the embedded runtime starts a process for each rank.
    pub fn has_cpu_ranks(&self) -> bool {
        match self.runtime.kind() {
            RuntimeKind::Embedded => self.hardware == Hardware::Cpu && self.parallelism.world_size() > 1,
            RuntimeKind::Export => false,
        }
    }

    /// Whether a replica starts ranks or a vendor's server, which listen without a key.
    pub fn needs_private_network(&self) -> bool {
        match self.runtime.kind() {
            RuntimeKind::Embedded => self.has_cpu_ranks(),
            RuntimeKind::Export => true,
        }
    }
}

/// A family of AWS instances with Neuron devices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NeuronFamily {
    Inf2,
    Trn1,
    Trn1n,
    Trn2,
}
