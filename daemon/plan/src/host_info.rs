//! The facts about a host that a plan depends on. The caller gathers them, so the planner never asks the host.

use std::sync::Arc;

use enginery_artifact::ToolVersions;
use enginery_model::Problem;
use enginery_spec::Hardware;
use enginery_targets::devices::DeviceCatalog;

/// What a host offers to the runtime of one job.
pub struct HostInfo {
    /// The devices that `target.device` can name.
    pub catalog: Arc<DeviceCatalog>,
    /// How many threads a build uses.
    pub threads: usize,
    /// The accelerators that the job's runtime can use here.
    pub devices: Vec<HostDevice>,
    /// The versions of the runtime's tool, or why it does not work. It is `None` if the config names no tool.
    pub tool_versions: Option<Result<ToolVersions, Problem>>,
    /// Whether ggml's RPC backend is built in, which ranks on a CPU need.
    pub has_cpu_ranks: bool,
    /// Says whether the embedded runtime can load a GGUF of the named architecture.
    pub knows_architecture: fn(&str) -> bool,
}

pub struct HostDevice {
    pub hardware: Hardware,
    /// Only the embedded runtime reports this.
    pub memory_bytes: Option<u64>,
}

impl HostInfo {
    pub(crate) fn device_count(&self, hardware: Hardware) -> usize {
        self.devices.iter().filter(|device| device.hardware == hardware).count()
    }

    pub(crate) fn smallest_device_memory(&self, hardware: Hardware) -> Option<u64> {
        let devices = self.devices.iter().filter(|device| device.hardware == hardware);
        devices.filter_map(|device| device.memory_bytes).min()
    }
}
