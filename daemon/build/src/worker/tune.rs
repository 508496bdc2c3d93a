//! Measures the settings with which an engine runs fastest on this machine, and caches them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use enginery_artifact::engine::Manifest;
use enginery_artifact::{AutoGoal, RuntimeIdentity};
use enginery_base::host;
use enginery_base::state::write_atomically;
use enginery_gate::{ProgressObserver, Skip, TunedEngine};
use enginery_model::digest;
use enginery_model::files::GGUF;
use enginery_runtime::llama::{Devices, LlamaModel};
use enginery_runtime::{Load, Tuning};

use super::progress::log;
use crate::protocol::WorkerRequest;

/// Batch sizes from this one up share their tuning.
const LARGEST_DISTINCT_BATCH: usize = 4;

/// Returns the tuning for the report, and what the gate needs of it. There is no tuning for a model that generates no
/// text, if the spec skips the speed check, or if the engine cannot run. The gate explains the last case.
pub fn tune(
    request: &WorkerRequest,
    manifest: &Manifest,
    devices: &Devices,
    observer: &mut dyn ProgressObserver,
) -> (Option<Tuning>, TunedEngine) {
    if !request.limits.generates_text() || request.limits.skip.contains(&Skip::Speed) {
        return Default::default();
    }
    let load = Load { flash_attention: fixed_flash_attention(request, manifest), ..request.load };
    let threads = host::threads_per_replica(request.serving.replicas);
    let cache_file = cache_file(request, manifest, load, threads);

    let mut tuning = read_cached(&cache_file);
    let mut model = None;
    if tuning.is_none() {
        observer.step("tune");
        // The tuning loads no adapters. A failure to load is left for the gate to report.
        model = LlamaModel::load_on(
            devices,
            &request.state.engine(&request.engine).join(GGUF),
            &[],
            load.batch_size,
        )
        .ok();
        if let Some(model) = &model {
            tuning = measure(model, load, threads, &cache_file);
        }
    }
    let flash_attention = tuning.as_ref().and_then(|tuning| tuning.flash_attention);
    (tuning, TunedEngine { flash_attention, model })
}

/// Returns whether flash attention must be on or off, or `None` if the tuning is free to choose.
fn fixed_flash_attention(request: &WorkerRequest, manifest: &Manifest) -> Option<bool> {
    if let Some(fixed) = request.load.fixed_flash_attention() {
        return Some(fixed);
    }
    // The smallest engine that passes was found with flash attention, and may not pass without it.
    let goal = manifest.recipe.rounding.as_ref().and_then(|tuning| tuning.goal.as_ref());
    let barely_passes = matches!(goal, Some(AutoGoal::Gate(_)));
    // A split engine is not timed both ways, because that takes two llama.cpp contexts, and a rank that frees one
    // context forgets the other's graph.
    let is_split = request.placement.parallelism.world_size() > 1;
    if barely_passes || is_split { Some(true) } else { None }
}

fn cache_file(request: &WorkerRequest, manifest: &Manifest, load: Load, threads: usize) -> PathBuf {
    let conditions = (
        load.batch_size.min(LARGEST_DISTINCT_BATCH),
        load.kv_cache,
        load.flash_attention,
        threads,
        RuntimeIdentity::current(),
        &request.placement,
    );
    request.state.cache("tuning").join(digest::of_value(&(
        manifest.weights_sha256(),
        conditions,
        request.rebuilt_at,
    )))
}

fn read_cached(cache_file: &Path) -> Option<Tuning> {
    serde_json::from_slice(&std::fs::read(cache_file).ok()?).ok()
}

fn measure(model: &Arc<LlamaModel>, load: Load, threads: usize, cache_file: &Path) -> Option<Tuning> {
    let tuning = match Tuning::measure(model, load, threads) {
        Ok(tuning) => tuning,
        Err(problem) => {
            log(format!("the engine has the usual settings: {}", problem.message));
            return None;
        }
    };
    if tuning.step_seconds.is_none() {
        log("the machine was too busy to tune the engine, so it has the usual settings; a rebuild tries again".into());
    }
    // If the file cannot be written, the next build only measures again.
    let _ = write_atomically(cache_file, serde_json::json!(tuning).to_string().as_bytes());
    Some(tuning)
}
