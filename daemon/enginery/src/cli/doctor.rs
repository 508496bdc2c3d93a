//! `enginery doctor`: what this machine and this binary can do.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use enginery_artifact::{Journal, RuntimeIdentity};
use enginery_base::error::{Error, Result};
use enginery_base::host;
use enginery_base::terminal::table;
use enginery_build::{BuildConfig, device};
use enginery_compiler::quantize;
use enginery_hub::Hub;
use enginery_runtime::llama;
use enginery_targets::devices::DeviceCatalog;
use reqwest::Method;
use serde::Serialize;

use super::daemon_client::DaemonClient;
use super::exit::CommandResult;
use super::options::StateOption;
use super::print;
use crate::api::JobList;

/// The Hub is checked with this public model, which most mirrors have.
const PROBE_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const REINSTALL_HINT: &str = if cfg!(feature = "portable") {
    "build for this processor, as docs/install.md says"
} else {
    "use the release archive, or build as docs/install.md says"
};

#[derive(Args)]
pub struct DoctorCommand {
    #[command(flatten)]
    state: StateOption,
}

/// The result of one check.
#[derive(Serialize)]
struct Finding {
    name: &'static str,
    /// This is `ok`, `warning` or `error`.
    status: &'static str,
    detail: String,
    hint: Option<String>,
}

impl Finding {
    /// Records a check whose failure makes the command fail.
    fn required(name: &'static str, result: Result<String>) -> Self {
        Self::new(name, "error", result)
    }

    /// Records a check whose failure is only a warning.
    fn optional(name: &'static str, result: Result<String>) -> Self {
        Self::new(name, "warning", result)
    }

    fn new(name: &'static str, failure_status: &'static str, result: Result<String>) -> Self {
        match result {
            Ok(detail) => Self { name, status: "ok", detail, hint: None },
            Err(error) => {
                Self { name, status: failure_status, detail: error.to_string(), hint: Some(error.hint()) }
            }
        }
    }
}

impl DoctorCommand {
    pub async fn run(self, daemon: &DaemonClient, json: bool) -> CommandResult {
        let config = BuildConfig::open(self.state.open()?, None, DeviceCatalog::load(None)?)?;
        let jobs = daemon.fetch_json::<JobList>(daemon.jobs_request(Method::GET, &[])).await;
        let findings = [
            Finding::required(
                "runtime",
                llama::require_kernels().map(|()| RuntimeIdentity::current().runtime).map_err(Error::from),
            ),
            Finding::optional("kernels", check_kernels()),
            Finding::optional("devices", check_devices()),
            Finding::required("quantizers", Ok(quantize::instruction_set().into())),
            Finding::optional("build device", device::open_gpu().map(|kind| kind.unwrap_or("CPU").into())),
            Finding::required(
                "host",
                Ok(format!("{} threads, {} of memory", host::threads(), ByteSize(host::total_memory()))),
            ),
            Finding::required("state", check_folder(config.state.path())),
            Finding::optional("cache", check_folder(config.hub.cache.path())),
            Finding::optional("hub", check_hub(&config.hub).await),
            Finding::optional(
                "daemon",
                jobs.map(|JobList { jobs, .. }| format!("{}; jobs: {}", daemon.address(), jobs.len())),
            ),
        ];
        let ok = findings.iter().all(|finding| finding.status != "error");
        if json {
            let kernels: Vec<&str> = llama::kernels().split(' ').collect();
            print::json(
                &serde_json::json!({ "ok": ok, "kernels": kernels, "threads": host::threads(), "checks": findings }),
            );
        } else {
            let mut rows: Vec<[String; 3]> = Vec::new();
            for Finding { name, status, detail, hint } in findings {
                rows.push([name.into(), status.into(), detail]);
                if let Some(hint) = hint {
                    rows.push([String::new(), String::new(), format!("hint: {hint}")]);
                }
            }
            print::line(&table(&rows));
        }
        Ok(if ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// Lists the devices, and fails if this binary cannot split an engine on the CPU.
fn check_devices() -> Result<String> {
    let gpus = llama::gpus().into_iter().map(|gpu| format!("{} ({}), ", gpu.backend(), gpu.name()));
    let devices = gpus.collect::<String>() + "cpu";
    if llama::supports_ranks() {
        return Ok(devices);
    }
    Err(Error::stall(format!("{devices}; an engine cannot be split on the CPU"), REINSTALL_HINT))
}

/// Lists the kernels in use, and fails if the processor could run better ones.
fn check_kernels() -> Result<String> {
    let built = llama::kernels();
    let unused = unused_instruction_sets(built, processor_instruction_sets());
    let in_use = format!("Enginery's: {}; llama.cpp's: {built}", llama::own_kernels());
    if unused.is_empty() {
        return Ok(in_use);
    }
    Err(Error::stall(format!("{in_use}; the processor also has {}", unused.join(" ")), REINSTALL_HINT))
}

/// Returns the instruction sets that the processor offers and the built kernels leave unused.
fn unused_instruction_sets<'a>(built: &str, mut offered: Vec<&'a str>) -> Vec<&'a str> {
    let is_built = |name: &str| built.split(' ').any(|built_name| built_name == name);
    // AVX_VNNI is not missed if AVX512_VNNI is built: llama.cpp prefers the latter, and no variant in the release
    // archive has both.
    offered.retain(|name| !(is_built(name) || *name == "AVX_VNNI" && is_built("AVX512_VNNI")));
    offered
}

/// The processor's instruction sets that llama.cpp has kernels for, by its names.
#[cfg(target_arch = "x86_64")]
fn processor_instruction_sets() -> Vec<&'static str> {
    use std::arch::is_x86_feature_detected as has;
    let sets = [
        ("AVX2", has!("avx2")),
        ("AVX_VNNI", has!("avxvnni")),
        ("AVX512", has!("avx512f")),
        ("AVX512_VBMI", has!("avx512vbmi")),
        ("AVX512_VNNI", has!("avx512vnni")),
        ("AVX512_BF16", has!("avx512bf16")),
    ];
    sets.into_iter().filter(|(_, is_present)| *is_present).map(|(name, _)| name).collect()
}

#[cfg(target_arch = "aarch64")]
fn processor_instruction_sets() -> Vec<&'static str> {
    use std::arch::is_aarch64_feature_detected as has;
    let sets = [("NEON", has!("neon")), ("DOTPROD", has!("dotprod")), ("MATMUL_INT8", has!("i8mm"))];
    sets.into_iter().filter(|(_, is_present)| *is_present).map(|(name, _)| name).collect()
}

/// Checks that files can be written in the folder, or in the nearest one above it that exists.
fn check_folder(path: &Path) -> Result<String> {
    let existing = path.ancestors().find(|path| path.exists()).unwrap_or(path);
    tempfile::tempfile_in(existing).map_err(Error::io(existing))?;
    let free_bytes = host::disk(path).map_or(0, |disk| disk.free);
    Ok(format!("{}, {} free", path.display(), ByteSize(free_bytes)))
}

async fn check_hub(hub: &Hub) -> Result<String> {
    if !hub.offline {
        let probe = Journal::run(
            |journal| async move { hub.resolve(PROBE_MODEL, "main", &journal).await },
            |_| async {},
        );
        let timeout_error =
            |_| Error::stall(format!("{}: no answer within 10 s", hub.describe()), "check the network");
        tokio::time::timeout(Duration::from_secs(10), probe).await.map_err(timeout_error)??;
    }
    Ok(hub.describe())
}

#[cfg(test)]
mod tests {
    use super::unused_instruction_sets;

    #[test]
    fn an_instruction_set_is_not_missed_where_a_better_one_does_its_work() {
        let offered = || vec!["AVX2", "AVX_VNNI", "AVX512", "AVX512_VNNI"];
        assert_eq!(unused_instruction_sets("AVX AVX2 AVX512 AVX512_VNNI", offered()), [""; 0]);
        assert_eq!(unused_instruction_sets("AVX AVX2 AVX512", offered()), ["AVX_VNNI", "AVX512_VNNI"]);
        assert_eq!(unused_instruction_sets("AVX AVX2 AVX_VNNI", offered()), ["AVX512", "AVX512_VNNI"]);
    }
}
