//! Compiles, tunes and gates an engine for the embedded runtime.

use std::collections::BTreeMap;

use enginery_artifact::engine::{self, Manifest};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_gate::{AdoptedEngine, GateSetup, ProgressObserver};
use enginery_runtime::Load;

use super::adapter::build_adapter;
use super::compile::compile_engine;
use super::opened::OpenSource;
use super::progress::log;
use super::tune::tune;
use crate::protocol::{WorkerRequest, WorkerResult};

/// Builds and gates the engine. `source` is `None` for an engine that is adopted, which means that it was built
/// elsewhere.
pub fn build(
    request: &WorkerRequest,
    source: Option<&OpenSource>,
    setup: GateSetup,
    observer: &mut dyn ProgressObserver,
) -> Result<WorkerResult> {
    let state = &request.state;
    let manifest = verify_or_compile(request, source, setup, observer)?;
    verify_baseline(setup)?;

    let mut tuning = None;
    let mut run_tuning = |observer: &mut dyn ProgressObserver| {
        let (measured, tuned) = tune(request, &manifest, setup.devices, observer);
        tuning = measured;
        tuned
    };
    let verdict = match source {
        Some(source) => source.gate(setup, &state.cache("reference")).run_tuned(run_tuning, observer),
        None => {
            let adopted = AdoptedEngine {
                verdict: request.task.earlier_verdict(),
                is_compiled: manifest.recipe.is_compiled(),
            };
            setup.adopt(adopted, run_tuning(observer), observer)
        }
    };
    let mut verdict = verdict.map_err(|error| as_retryable(error.into()))?;

    let mut adapters = BTreeMap::new();
    if let Some(opened) = source
        && verdict.passed
        && !opened.source.served_adapters.is_empty()
    {
        observer.step("adapters");
        let tuned_attention = tuning.as_ref().and_then(|tuning| tuning.flash_attention);
        let load = Load { flash_attention: tuned_attention.or(request.load.flash_attention), ..request.load };
        for adapter in &opened.source.served_adapters {
            let attached =
                build_adapter(adapter, opened, state, GateSetup { load, ..setup }, &mut verdict, observer)?;
            adapters.insert(adapter.name.clone(), attached);
        }
    }
    Ok(WorkerResult {
        engine: request.engine.clone(),
        sha256: manifest.weights_sha256(),
        verdict,
        contents: manifest.contents,
        tuning,
        adapters,
        probes: None,
    })
}

/// Takes the engine in the state folder if it is intact, and else compiles it.
fn verify_or_compile(
    request: &WorkerRequest,
    source: Option<&OpenSource>,
    setup: GateSetup,
    observer: &mut dyn ProgressObserver,
) -> Result<Manifest> {
    let damage = match engine::verify(setup.engine, None) {
        Ok(manifest) => return Ok(manifest),
        Err(damage) => damage,
    };
    let Some(source) = source else { return Err(damage) };
    if setup.engine.exists() {
        log(damage.to_string());
    }
    compile_engine(source, &request.state, setup, observer)
}

fn verify_baseline(setup: GateSetup) -> Result<()> {
    let Some(baseline) = setup.eval.and_then(|eval| eval.baseline.as_ref()) else { return Ok(()) };
    match engine::verify(&baseline.folder, Some(&baseline.sha256)) {
        Ok(_) => Ok(()),
        Err(damage) => {
            let message = format!("`validate.eval` needs the current release, but {damage}");
            Err(Error::stall(message, "leave out `validate.eval` for one release"))
        }
    }
}

/// Makes an error of the gate one that is retried. The plan has already caught the mistakes of a spec, so a gate that
/// cannot run is the host's fault, and most often a lack of memory.
fn as_retryable(error: Error) -> Error {
    if error.class == ErrorClass::Stall { Error { class: ErrorClass::Retry, ..error } } else { error }
}
