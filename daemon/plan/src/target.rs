//! Resolves a spec's `target` against the device catalog and the host.

use enginery_artifact::ToolVersions;
use enginery_compiler::export::{FloatType, Scheme};
use enginery_model::{Problem, counted, nearest};
use enginery_reference::NumberType;
use enginery_spec::quantization::parse_size;
use enginery_spec::{Hardware, Job, Runtime, VersionRequirement, excerpt};
use enginery_targets::devices::Device;

use crate::host_info::HostInfo;

pub struct ResolvedTarget<'a> {
    pub host: &'a HostInfo,
    pub runtime: Runtime,
    pub hardware: Hardware,
    pub device: Option<CatalogEntry<'a>>,
    /// The memory of one device, if it is known.
    pub device_memory: Option<u64>,
    /// The versions of the runtime's tool, if the host has one that the job can use.
    pub tool_versions: Option<&'a ToolVersions>,
    /// Why the job cannot use the tool that the config names.
    pub tool_problem: Option<Problem>,
    sdk: Option<VersionRequirement>,
}

/// What the catalog has for `target.device`.
#[derive(Clone, Copy)]
pub struct CatalogEntry<'a> {
    pub name: &'a str,
    pub device: &'a Device,
}

/// A number format that a scheme needs and the target device does not have.
pub struct UnsupportedFormat {
    pub key: &'static str,
    pub cause: String,
    pub hint: &'static str,
}

impl<'a> ResolvedTarget<'a> {
    pub fn resolve(job: &Job, host: &'a HostInfo) -> Result<Self, Problem> {
        let runtime = job.runtime();
        let device = find_device(job, host)?;
        let hardware = choose_hardware(job, host, device.map(|entry| entry.device));
        if let Some(CatalogEntry { name, device }) = device {
            check_device_hardware(job, name, device.hardware, hardware)?;
        }

        let catalog_memory = device.map(|entry| entry.device.memory.as_str());
        let mut device_memory = job.spec.target.memory.as_deref().or(catalog_memory).and_then(parse_size);
        if device_memory.is_none() && job.spec.parallelism.layout.is_some() {
            device_memory = host.smallest_device_memory(hardware);
        }

        let sdk: Option<VersionRequirement> = job.spec.target.sdk.as_ref().and_then(|sdk| sdk.parse().ok());
        let (tool_versions, tool_problem) = match usable_tool(job, host, sdk.as_ref()) {
            Ok(versions) => (versions, None),
            Err(problem) => (None, Some(problem)),
        };
        Ok(Self { host, runtime, hardware, device, device_memory, tool_versions, tool_problem, sdk })
    }

    /// Whether TensorRT-LLM is known to be 1.3 or newer. Those versions have no `trtllm-build`, and do not take a
    /// checkpoint that is split into ranks.
    pub fn lacks_trtllm_build(&self) -> bool {
        match (self.tool_versions, &self.sdk) {
            (Some(versions), _) => {
                !"<1.3".parse::<VersionRequirement>().is_ok_and(|older| older.allows(&versions.sdk))
            }
            (None, Some(sdk)) => !sdk.allows_version_before([1, 3]),
            (None, None) => false,
        }
    }

    pub fn unsupported_formats(&self, scheme: Scheme) -> Vec<UnsupportedFormat> {
        let mut formats = Vec::new();
        let Some(CatalogEntry { name, device }) = self.device else { return formats };
        let is_fp8 = scheme.weights.is_some_and(|plain| plain.numbers == NumberType::Fp8);
        if is_fp8 && device.fp8 != Some(true) {
            formats.push(UnsupportedFormat {
                key: "quantization.weights",
                cause: format!("calls for FP8, which {name} lacks"),
                hint: "the nearest form is `method: smoothquant`, in int8",
            });
        }
        if scheme.dtype == FloatType::Bfloat16 && device.bfloat16 == Some(false) {
            formats.push(UnsupportedFormat {
                key: "target.dtype",
                cause: format!("calls for bfloat16, which {name} lacks"),
                hint: "use float16",
            });
        }
        formats
    }

    /// Says why this host cannot run an embedded engine of so many ranks. The replicas are not counted, because they
    /// can share devices.
    pub fn embedded_shortage(&self, job: &Job, ranks: usize) -> Option<Problem> {
        let hardware = self.hardware;
        if hardware != Hardware::Cpu {
            let hint = format!(
                "check the driver, and that Enginery was built with ENGINERY_FEATURES={hardware}; or set `hardware: cpu`"
            );
            return self.device_shortage(job, ranks, &hint);
        }
        if ranks > 1 && !self.host.has_cpu_ranks {
            let cause = "needs ggml's RPC backend on a CPU, and this build has none";
            let hint = "build Enginery with scripts/enginery, or with GGML_RPC=ON";
            return Some(job.key_problem("parallelism", cause, hint));
        }
        None
    }

    /// Says why this host cannot run a vendor's server of so many ranks. Each replica needs devices of its own.
    pub fn vendor_shortage(&self, job: &Job, ranks: usize) -> Option<Problem> {
        if self.hardware == Hardware::Cpu {
            return None;
        }
        let hint = "check the driver; `serve: false` builds without running it here";
        self.device_shortage(job, ranks * job.replicas(), hint)
    }

    fn device_shortage(&self, job: &Job, needed: usize, no_device_hint: &str) -> Option<Problem> {
        let hardware = self.hardware;
        let available = self.host.device_count(hardware);
        if available >= needed {
            return None;
        }
        let devices = counted(needed, &format!("{hardware} device"));
        let cause = format!("calls for {devices}, but this host has {available}");
        if available == 0 {
            Some(job.key_problem("target.hardware", &cause, no_device_hint))
        } else {
            Some(job.key_problem(
                "parallelism",
                &cause,
                &format!("split it over at most {}", counted(available, "device")),
            ))
        }
    }
}

/// Looks up `target.device` in the catalog.
fn find_device<'a>(job: &Job, host: &'a HostInfo) -> Result<Option<CatalogEntry<'a>>, Problem> {
    let (Some(spelling), Some(key)) = (&job.spec.target.device, job.spec.target.device_key()) else {
        return Ok(None);
    };
    if let Some((name, device)) = host.catalog.0.get_key_value(&key) {
        return Ok(Some(CatalogEntry { name, device }));
    }
    let mut hint = match nearest(spelling, host.catalog.0.keys().map(String::as_str)) {
        Some(name) => format!("did you mean `{name}`? "),
        None => String::new(),
    };
    hint += "`enginery devices` lists the known ones, and --devices adds your own; or give `target.memory`";
    Err(job.key_problem("target.device", &format!("cannot be `{}`", excerpt(spelling)), &hint))
}

/// Takes the spec's hardware, else the named device's, else the first kind that the host has for the runtime.
fn choose_hardware(job: &Job, host: &HostInfo, device: Option<&Device>) -> Hardware {
    if let Some(hardware) = job.spec.target.hardware
        && hardware != Hardware::Auto
    {
        return hardware;
    }
    if let Some(device) = device {
        return device.hardware;
    }
    let supported = job.runtime().supported_hardware();
    let present = supported.iter().copied().find(|hardware| host.device_count(*hardware) > 0);
    present.unwrap_or(supported[0])
}

fn check_device_hardware(job: &Job, name: &str, kind: Hardware, chosen: Hardware) -> Result<(), Problem> {
    let runtime = job.runtime();
    if !runtime.supported_hardware().contains(&kind) {
        let cause = format!("is {name}, a {kind} device, on which {runtime} does not run");
        let hint = format!("set `target.runtime` to {}", kind.runtime_choices());
        return Err(job.key_problem("target.device", &cause, &hint));
    }
    let is_gpu_under_vulkan = chosen == Hardware::Vulkan && matches!(kind, Hardware::Cuda | Hardware::Rocm);
    if kind != chosen && !is_gpu_under_vulkan {
        let cause = format!("is {name}, a {kind} device, but `target.hardware` is {chosen}");
        return Err(job.key_problem("target.device", &cause, "remove one of the two"));
    }
    Ok(())
}

/// Returns the versions of the host's tool, unless it is broken or `target.sdk` rules it out.
fn usable_tool<'a>(
    job: &Job,
    host: &'a HostInfo,
    sdk: Option<&VersionRequirement>,
) -> Result<Option<&'a ToolVersions>, Problem> {
    let versions = match &host.tool_versions {
        None => return Ok(None),
        Some(Err(problem)) => return Err(problem.clone()),
        Some(Ok(versions)) => versions,
    };
    if sdk.is_some_and(|sdk| !sdk.allows(&versions.sdk)) {
        let required = job.spec.target.sdk.as_deref().unwrap_or_default();
        let cause = format!("is `{required}`, but this host has {} ({versions})", versions.sdk);
        let hint = format!(
            "install such a version where `tools.{}` of the daemon's config points, or change the key",
            job.runtime()
        );
        return Err(job.key_problem("target.sdk", &cause, &hint));
    }
    Ok(Some(versions))
}
