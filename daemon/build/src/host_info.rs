//! Gathers the facts about this host that the planner is given.

use std::sync::Arc;

use enginery_artifact::Versions;
use enginery_base::host;
use enginery_model::Problem;
use enginery_plan::{HostDevice, HostInfo};
use enginery_runtime::llama;
use enginery_spec::{Hardware, Job, Runtime};
use enginery_targets::devices::{self, Catalog};
use enginery_targets::tools::Tool;

/// Runs the vendor's tool to ask for its versions.
pub async fn tool_versions(tool: Option<&Tool>, runtime: Runtime) -> Option<Result<Versions, Problem>> {
    let versions = tool?.versions(runtime).await;
    Some(versions.map_err(|error| Problem::new(error.to_string(), error.hint())))
}

/// This blocks while it asks the drivers for their devices.
pub fn gather_host_info(
    job: &Job,
    catalog: Arc<Catalog>,
    tool: Option<Tool>,
    tool_versions: Option<Result<Versions, Problem>>,
) -> HostInfo {
    let devices = match job.runtime() {
        // A job for the CPU has no reason to wake a GPU's driver.
        Runtime::Embedded if job.spec.target.hardware == Some(Hardware::Cpu) => Vec::new(),
        Runtime::Embedded => embedded_devices(),
        vendor => vendor_devices(vendor, &tool.unwrap_or_default()),
    };
    HostInfo {
        catalog,
        threads: host::threads(),
        devices,
        tool_versions,
        has_cpu_ranks: llama::has_ranks(),
        knows_architecture: llama::Model::knows,
    }
}

fn embedded_devices() -> Vec<HostDevice> {
    let mut host_devices = Vec::new();
    for &hardware in Runtime::Embedded.hardware() {
        for gpu in devices::gpus(hardware) {
            host_devices.push(HostDevice { hardware, memory_bytes: Some(gpu.memory()) });
        }
    }
    host_devices
}

fn vendor_devices(runtime: Runtime, tool: &Tool) -> Vec<HostDevice> {
    let mut host_devices = Vec::new();
    for &hardware in runtime.hardware() {
        for _ in tool.devices(hardware) {
            host_devices.push(HostDevice { hardware, memory_bytes: None });
        }
    }
    host_devices
}
