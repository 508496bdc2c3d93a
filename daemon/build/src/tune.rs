//! The worker's step that tunes an engine for this machine, once.

use std::path::Path;

use enginery_artifact::engine::Manifest;
use enginery_artifact::{Goal, runtime_identity};
use enginery_base::host;
use enginery_base::state::write_whole;
use enginery_gate::{Observer, Skip, Tuned};
use enginery_model::digest;
use enginery_model::files::GGUF;
use enginery_runtime::llama::{Devices, Model};
use enginery_runtime::{Load, Tuning};

use crate::worker::{Order, log};

/// There is no tuning where there is nothing to tune. An engine that cannot run is the gate's to explain.
pub fn tune(
    order: &Order,
    manifest: &Manifest,
    devices: &Devices,
    observer: &mut dyn Observer,
) -> (Option<Tuning>, Tuned) {
    if order.limits.min_cosine.is_some() || order.limits.skip.contains(&Skip::Speed) {
        return Default::default();
    }
    // The smallest engine that passes was found with the usual attention, and may not pass with the other.
    let is_tight =
        matches!(manifest.recipe.tuning.as_ref().and_then(|own| own.goal.as_ref()), Some(Goal::Gate(_)));
    // To compare the two takes two contexts, and a rank that frees one forgets the other's graph.
    let is_split = order.placement.parallelism.world() > 1;
    let usual = (is_tight || is_split).then_some(true);
    let load = Load { flash_attention: order.load.flash_attention_fixed().or(usual), ..order.load };
    let threads = host::threads_of_one(order.serving.replicas);
    let conditions = (
        load.batch_size.min(4),
        load.kv_cache,
        load.flash_attention,
        threads,
        runtime_identity(),
        &order.placement,
    );
    let path = order.state.cache("tuning").join(digest::of_value(&(
        manifest.sha256(),
        conditions,
        order.rebuilt_at,
    )));
    let mut model = None;
    let tuning = recall(&path).or_else(|| {
        observer.step("tune");
        model = Model::on(devices, &order.state.engine(&order.engine).join(GGUF), &[], load.batch_size).ok();
        let tuning = Tuning::measure(model.as_ref()?, load, threads)
            .inspect_err(|problem| log(format!("the engine has the usual settings: {}", problem.message)))
            .ok()?;
        if tuning.step_seconds.is_none() {
            log("the machine was too busy to tune the engine, so it has the usual settings; a rebuild tries again".into());
        }
        // Without the file it is only measured again.
        let _ = write_whole(&path, serde_json::json!(tuning).to_string().as_bytes());
        Some(tuning)
    });
    let flash_attention = tuning.as_ref().and_then(|tuning| tuning.flash_attention);
    (tuning, Tuned { flash_attention, model })
}

fn recall(path: &Path) -> Option<Tuning> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}
