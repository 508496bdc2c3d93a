//! Gathers the facts about this host that the planner is given.

use std::sync::Arc;

use enginery_artifact::ToolVersions;
use enginery_base::host;
use enginery_model::Problem;
use enginery_plan::{HostDevice, HostInfo};
use enginery_runtime::llama;
use enginery_spec::{Hardware, Job, Runtime};
use enginery_targets::devices::{self, DeviceCatalog};
use enginery_targets::tools::VendorTool;

/// Runs the vendor's tool to ask for its versions.
pub async fn tool_versions(
    tool: Option<&VendorTool>,
    runtime: Runtime,
) -> Option<Result<ToolVersions, Problem>> {
    let versions = tool?.versions(runtime).await;
    Some(versions.map_err(|error| Problem::new(error.to_string(), error.hint())))
}

/// This blocks while it asks the drivers for their devices.
pub fn gather_host_info(
    job: &Job,
    catalog: Arc<DeviceCatalog>,
    tool: Option<VendorTool>,
    tool_versions: Option<Result<ToolVersions, Problem>>,
) -> HostInfo {
    let devices = match job.runtime() {
        // A job for the CPU has no reason to wake a GPU's driver.
        Runtime::Embedded if job.spec.target.hardware == Some(Hardware::Cpu) => Vec::new(),
        Runtime::Embedded => embedded_devices(job),
        vendor => vendor_devices(vendor, &tool.unwrap_or_default()),
    };
    HostInfo {
        catalog,
        threads: host::threads(),
        devices,
        tool_versions,
        has_cpu_ranks: llama::supports_ranks(),
        knows_architecture: llama::LlamaModel::supports_architecture,
    }
}

fn embedded_devices(job: &Job) -> Vec<HostDevice> {
    // Asking a CUDA device for its memory leaves a context on it for as long as this process lives. So it is asked only
    // for `parallelism: auto`, and only if the spec does not say how much there is.
    let target = &job.spec.target;
    let needs_memory =
        job.spec.parallelism.layout.is_some() && target.memory.is_none() && target.device.is_none();
    let mut host_devices = Vec::new();
    for &hardware in Runtime::Embedded.supported_hardware() {
        for gpu in devices::gpus(hardware) {
            let memory_bytes = if needs_memory { Some(gpu.memory()) } else { None };
            host_devices.push(HostDevice { hardware, memory_bytes });
        }
    }
    host_devices
}

fn vendor_devices(runtime: Runtime, tool: &VendorTool) -> Vec<HostDevice> {
    let mut host_devices = Vec::new();
    for &hardware in runtime.supported_hardware() {
        for _ in tool.devices(hardware) {
            host_devices.push(HostDevice { hardware, memory_bytes: None });
        }
    }
    host_devices
}
