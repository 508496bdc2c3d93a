//! `enginery doctor`: what this machine and this binary can do.

use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use enginery_artifact::{Journal, runtime_identity};
use enginery_base::error::{Error, Result};
use enginery_base::host;
use enginery_base::terminal::table;
use enginery_build::{BuildConfig, device};
use enginery_compiler::quantize;
use enginery_hub::Hub;
use enginery_runtime::llama;
use enginery_targets::devices::Catalog;
use reqwest::Method;
use serde::Serialize;

use super::remote::Remote;
use super::{Outcome, StateFolder, print};
use crate::api::Jobs;

/// A public model that mirrors tend to have.
const PROBE: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const REINSTALL: &str = if cfg!(feature = "portable") {
    "build for this processor, as docs/install.md says"
} else {
    "use the release archive, or build as docs/install.md says"
};

#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    state: StateFolder,
}

#[derive(Serialize)]
struct Finding {
    name: &'static str,
    /// `ok`, `warning` or `error`.
    status: &'static str,
    detail: String,
    hint: Option<String>,
}

fn finding(name: &'static str, if_failed: &'static str, found: Result<String>) -> Finding {
    match found {
        Ok(detail) => Finding { name, status: "ok", detail, hint: None },
        Err(error) => {
            Finding { name, status: if_failed, detail: error.to_string(), hint: Some(error.hint()) }
        }
    }
}

impl Doctor {
    pub async fn run(self, daemon: &Remote, json: bool) -> Outcome {
        let config = BuildConfig::open(self.state.open()?, None, Catalog::load(None)?)?;
        let jobs = daemon.ask::<Jobs>(daemon.jobs(Method::GET, &[])).await;
        let findings = [
            finding(
                "runtime",
                "error",
                llama::require_kernels().map(|()| runtime_identity().0).map_err(Error::from),
            ),
            finding("kernels", "warning", kernels()),
            finding("devices", "warning", devices()),
            finding("quantizers", "error", Ok(quantize::instruction_set().into())),
            finding("build device", "warning", device::open().map(|kind| kind.unwrap_or("CPU").into())),
            finding(
                "host",
                "error",
                Ok(format!("{} threads, {} of memory", host::threads(), ByteSize(host::memory()))),
            ),
            finding("state", "error", folder(config.state.path())),
            finding("cache", "warning", folder(config.hub.cache.path())),
            finding("hub", "warning", hub(&config.hub).await),
            finding(
                "daemon",
                "warning",
                jobs.map(|Jobs { jobs, .. }| format!("{}; jobs: {}", daemon.address(), jobs.len())),
            ),
        ];
        let ok = findings.iter().all(|finding| finding.status != "error");
        if json {
            let kernels: Vec<&str> = llama::kernels().split(' ').collect();
            print::json(
                &serde_json::json!({ "ok": ok, "kernels": kernels, "threads": host::threads(), "checks": findings }),
            );
        } else {
            let rows = findings.into_iter().flat_map(|Finding { name, status, detail, hint }| {
                let hint = hint.map(|hint| [String::new(), String::new(), format!("hint: {hint}")]);
                [[name.into(), status.into(), detail]].into_iter().chain(hint)
            });
            print::line(&table(&rows.collect::<Vec<_>>()));
        }
        Ok(u8::from(!ok).into())
    }
}

fn devices() -> Result<String> {
    let gpus = llama::gpus().into_iter().map(|gpu| format!("{} ({}), ", gpu.backend(), gpu.name()));
    let all = gpus.collect::<String>() + "cpu";
    if llama::has_ranks() {
        return Ok(all);
    }
    Err(Error::stall(format!("{all}; an engine cannot be split on the CPU"), REINSTALL))
}

fn kernels() -> Result<String> {
    let built = llama::kernels();
    let unused = unused(built, offered());
    if unused.is_empty() {
        return Ok(built.into());
    }
    Err(Error::stall(format!("{built}; the processor also has {}", unused.join(" ")), REINSTALL))
}

fn unused<'a>(built: &str, mut offered: Vec<&'a str>) -> Vec<&'a str> {
    let is_built = |name: &str| built.split(' ').any(|on| on == name);
    // llama.cpp prefers the AVX-512 form wherever it has both, and none of the archive's variants has both.
    offered.retain(|name| !(is_built(name) || *name == "AVX_VNNI" && is_built("AVX512_VNNI")));
    offered
}

/// The processor's instruction sets that llama.cpp has kernels for, by its names.
#[cfg(target_arch = "x86_64")]
fn offered() -> Vec<&'static str> {
    use std::arch::is_x86_feature_detected as has;
    let all = [
        ("AVX2", has!("avx2")),
        ("AVX_VNNI", has!("avxvnni")),
        ("AVX512", has!("avx512f")),
        ("AVX512_VBMI", has!("avx512vbmi")),
        ("AVX512_VNNI", has!("avx512vnni")),
        ("AVX512_BF16", has!("avx512bf16")),
    ];
    all.into_iter().filter(|(_, has)| *has).map(|(name, _)| name).collect()
}

#[cfg(target_arch = "aarch64")]
fn offered() -> Vec<&'static str> {
    use std::arch::is_aarch64_feature_detected as has;
    let all = [("NEON", has!("neon")), ("DOTPROD", has!("dotprod")), ("MATMUL_INT8", has!("i8mm"))];
    all.into_iter().filter(|(_, has)| *has).map(|(name, _)| name).collect()
}

fn folder(path: &Path) -> Result<String> {
    let existing = path.ancestors().find(|path| path.exists()).unwrap_or(path);
    tempfile::tempfile_in(existing).map_err(Error::io(existing))?;
    Ok(format!("{}, {} free", path.display(), ByteSize(host::disk(path).map_or(0, |disk| disk.free))))
}

async fn hub(hub: &Hub) -> Result<String> {
    if !hub.offline {
        let probe =
            Journal::keep(|journal| async move { hub.resolve(PROBE, "main", &journal).await }, |_| async {});
        let late =
            |_| Error::stall(format!("{}: no answer within 10 s", hub.describe()), "check the network");
        tokio::time::timeout(Duration::from_secs(10), probe).await.map_err(late)??;
    }
    Ok(hub.describe())
}

#[cfg(test)]
mod tests {
    use super::unused;

    #[test]
    fn an_instruction_set_is_not_missed_where_a_better_one_does_its_work() {
        let offered = || vec!["AVX2", "AVX_VNNI", "AVX512", "AVX512_VNNI"];
        assert_eq!(unused("AVX AVX2 AVX512 AVX512_VNNI", offered()), [""; 0]);
        assert_eq!(unused("AVX AVX2 AVX512", offered()), ["AVX_VNNI", "AVX512_VNNI"]);
        assert_eq!(unused("AVX AVX2 AVX_VNNI", offered()), ["AVX512", "AVX512_VNNI"]);
    }
}
