//! The hardware that a spec aims at, and what this host lacks of it.

use enginery_artifact::Versions;
use enginery_compiler::export::{Float, Scheme};
use enginery_model::{Problem, nearest};
use enginery_reference::Numbers;
use enginery_runtime::llama;
use enginery_spec::quantization::size;
use enginery_spec::{Hardware, Job, Requirement, Runtime, excerpt};
use enginery_targets::devices::{self, Catalog, Device};
use enginery_targets::tools::Tool;

/// What a plan is told of this host.
pub struct Site {
    pub catalog: std::sync::Arc<Catalog>,
    /// The job's runtime's, if the config names one, with its versions or why it has none.
    pub tool: Option<(Tool, Result<Versions, Problem>)>,
}

pub struct Aim<'a> {
    pub runtime: Runtime,
    pub hardware: Hardware,
    /// `target.device`, with its name.
    pub device: Option<(&'a str, &'a Device)>,
    /// Of each device.
    pub memory: Option<u64>,
    pub sdk: Option<Requirement>,
    /// Of the tool, if it can be used.
    pub versions: Option<&'a Versions>,
    /// Why it cannot.
    pub tool_fault: Option<Problem>,
    tool: Option<&'a Tool>,
}

impl<'a> Aim<'a> {
    pub fn new(job: &Job, site: &'a Site) -> Result<Self, Problem> {
        let (target, runtime) = (&job.spec.target, job.runtime());
        let refuse = |cause: String, hint: String| job.refusal("target.device", &cause, &hint);
        let device = target.device.as_ref().zip(target.device_key()).map(|(name, key)| {
            let found = site.catalog.0.get_key_value(&key);
            found.map(|(name, device)| (name.as_str(), device)).ok_or_else(|| {
                let meant = nearest(name, site.catalog.0.keys().map(String::as_str)).map(|name| format!("did you mean `{name}`? "));
                let hint = "`enginery devices` lists the known ones, and --devices adds your own; or give `target.memory`";
                refuse(format!("cannot be `{}`", excerpt(name)), meant.unwrap_or_default() + hint)
            })
        });
        let (device, tool) = (device.transpose()?, site.tool.as_ref().map(|(tool, _)| tool));
        let found = || match runtime {
            Runtime::Embedded => {
                runtime.hardware().iter().copied().find(|kind| !devices::gpus(*kind).is_empty())
            }
            _ => runtime
                .hardware()
                .iter()
                .copied()
                .find(|kind| !tool.cloned().unwrap_or_default().devices(*kind).is_empty()),
        };
        let asked = target.hardware.filter(|hardware| *hardware != Hardware::Auto);
        let hardware = asked
            .or(device.map(|(_, device)| device.hardware))
            .or_else(found)
            .unwrap_or(runtime.hardware()[0]);
        if let Some((name, Device { hardware: own, .. })) = device {
            let is_any_gpu = hardware == Hardware::Vulkan && [Hardware::Cuda, Hardware::Rocm].contains(own);
            if !runtime.hardware().contains(own) {
                let cause = format!("is {name}, a {own} device, on which {runtime} does not run");
                return Err(refuse(cause, format!("set `target.runtime` to {}", own.runtimes())));
            } else if *own != hardware && !is_any_gpu {
                return Err(refuse(
                    format!("is {name}, a {own} device, but `target.hardware` is {hardware}"),
                    "remove one of the two".into(),
                ));
            }
        }
        let mut memory =
            target.memory.as_deref().or(device.map(|(_, device)| device.memory.as_str())).and_then(size);
        if memory.is_none() && runtime.is_embedded() && job.spec.parallelism.layout.is_some() {
            memory = devices::gpus(hardware).into_iter().map(|gpu| gpu.memory()).min();
        }

        let sdk: Option<Requirement> = target.sdk.as_ref().and_then(|sdk| sdk.parse().ok());
        let (mut versions, mut tool_fault) = (None, None);
        match site.tool.as_ref().map(|(_, found)| found) {
            Some(Ok(found)) if sdk.as_ref().is_some_and(|sdk| !sdk.allows(&found.sdk)) => tool_fault = Some(job.refusal(
                "target.sdk",
                &format!("is `{}`, but this host has {} ({found})", target.sdk.as_deref().unwrap_or_default(), found.sdk),
                &format!("install such a version where `tools.{runtime}` of the daemon's config points, or change the key"),
            )),
            Some(Ok(found)) => versions = Some(found),
            Some(Err(problem)) => tool_fault = Some(problem.clone()),
            None => {}
        }
        Ok(Self { runtime, hardware, device, memory, sdk, versions, tool_fault, tool })
    }

    /// Whether TensorRT-LLM takes a checkpoint of ranks, as it does up to 1.2. `None` where any version may come.
    pub fn has_builder(&self) -> Option<bool> {
        match self.versions {
            Some(found) => Some("<1.3".parse::<Requirement>().is_ok_and(|old| old.allows(&found.sdk))),
            None => self.sdk.as_ref().map(|sdk| sdk.allows_one_before([1, 3])),
        }
    }

    /// Each as a key, a cause and a hint.
    pub fn device_misfits(&self, scheme: Scheme) -> Vec<(String, String, String)> {
        let Some((name, device)) = self.device else { return Vec::new() };
        let is_fp8 = scheme.weights.is_some_and(|plain| plain.numbers == Numbers::Fp8);
        let all = [
            (
                "quantization.weights",
                is_fp8 && device.fp8 != Some(true),
                "FP8",
                "the nearest form is `method: smoothquant`, in int8",
            ),
            (
                "target.dtype",
                scheme.dtype == Float::Bfloat16 && device.bfloat16 == Some(false),
                "bfloat16",
                "use float16",
            ),
        ];
        let all = all.into_iter().filter(|(_, holds, ..)| *holds);
        all.map(|(key, _, what, hint)| {
            (key.into(), format!("calls for {what}, which {name} lacks"), hint.into())
        })
        .collect()
    }

    /// For an engine that runs on this host, with so many ranks in each of so many replicas.
    pub fn lack_of_devices(&self, job: &Job, ranks: usize, replicas: usize) -> Option<Problem> {
        let hardware = self.hardware;
        let (needed, found) = match self.tool {
            _ if hardware == Hardware::Cpu => {
                let cause = "needs ggml's RPC backend on a CPU, and this build has none";
                let lacks = self.runtime.is_embedded() && ranks > 1 && !llama::has_ranks();
                return lacks.then(|| {
                    job.refusal(
                        "parallelism",
                        cause,
                        "build Enginery with scripts/enginery, or with GGML_RPC=ON",
                    )
                });
            }
            Some(tool) => (ranks * replicas, tool.devices(hardware).len()),
            // Its replicas can share devices.
            None => (ranks, devices::gpus(hardware).len()),
        };
        let (key, hint) = match found {
            0 if self.runtime.is_embedded() => (
                "target.hardware",
                format!(
                    "check the driver, and that Enginery was built with ENGINERY_FEATURES={hardware}; or set `hardware: cpu`"
                ),
            ),
            0 => {
                ("target.hardware", "check the driver; `serve: false` builds without running it here".into())
            }
            _ => ("parallelism", format!("split it over at most {found} devices")),
        };
        let plural = if needed == 1 { "" } else { "s" };
        let cause = format!("calls for {needed} {hardware} device{plural}, but this host has {found}");
        (found < needed).then(|| job.refusal(key, &cause, &hint))
    }
}
