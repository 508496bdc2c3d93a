//! Builds an engine for a vendor's runtime: its files, the gate on them, the vendor's tool, and its server.
//!
//! The files that Enginery writes are an engine by themselves, the base engine. With a tool, a second engine links to
//! them and adds what the tool makes. So a tool that fails or changes costs no second calibration.

mod derive;

use std::path::Path;

use enginery_artifact::engine::{self, Manifest};
use enginery_artifact::export::commands::LAUNCH_FILE;
use enginery_base::error::Result;
use enginery_compiler::export::Writer;
use enginery_gate::{ExportFormat, Gate, GateSetup, ProgressObserver, RuntimeEndpoint};
use enginery_model::Files;
use enginery_spec::Runtime;
use enginery_targets::tools::VendorServer;

use super::compile::compile_engine;
use super::opened::OpenSource;
use crate::export::VendorClient;
use crate::protocol::{ExportRequest, ServerCheck, WorkerRequest, WorkerResult};

/// Builds and gates the export. `source` is `None` for an engine that is adopted, which means that it was built
/// elsewhere.
pub fn build(
    request: &WorkerRequest,
    export_request: &ExportRequest,
    source: Option<&OpenSource>,
    setup: GateSetup,
    observer: &mut dyn ProgressObserver,
) -> Result<WorkerResult> {
    let state = &request.state;
    let (mut engine_name, mut manifest) = find_or_compile(request, export_request, source, setup, observer)?;

    let gated_folder = state.engine(&engine_name);
    let cache = state.cache("reference");
    let format = export_format(export_request, &gated_folder)?;
    let setup = GateSetup { engine: &gated_folder, ..setup };
    let gate = match source {
        Some(source) => source.gate(setup, &cache),
        None => Gate {
            checkpoint: None,
            transforms: Default::default(),
            original: None,
            text: None,
            setup,
            cache: &cache,
        },
    };
    let simulated = gate.simulate(&format, request.task.earlier_verdict(), observer)?;

    let mut client = None;
    if let Some(tool) = &export_request.tool
        && !simulated.has_failure()
    {
        let log_file = state.cache("tools").join(format!("{}.log", request.engine));
        // Each build starts a new log. There may be no old one to remove.
        let _ = std::fs::remove_file(&log_file);
        if engine_name != request.engine {
            manifest = derive::run_tool(request, export_request, tool, manifest, &log_file, observer)?;
            engine_name.clone_from(&request.engine);
        }
        if export_request.server_check == ServerCheck::InWorker {
            observer.step("launch");
            let folder = state.engine(&engine_name);
            let leases = state.device_leases();
            let hardware = request.placement.hardware;
            let export = &export_request.export;
            let start = VendorServer::start(tool, export, &folder, hardware, &leases, None, Some(&log_file));
            client = Some(VendorClient::start(start, &log_file)?);
        }
    }
    let probes = match export_request.server_check {
        ServerCheck::OnLeader => simulated.probes(),
        ServerCheck::InWorker | ServerCheck::Skipped => None,
    };
    let endpoint = client.as_ref().map(|client| client as &dyn RuntimeEndpoint);
    let verdict = simulated.finish(&format, endpoint, observer)?;
    if let Some(client) = &client {
        client.require_alive()?;
    }
    Ok(WorkerResult {
        engine: engine_name,
        sha256: manifest.weights_sha256(),
        verdict,
        contents: manifest.contents,
        tuning: None,
        adapters: Default::default(),
        probes,
    })
}

/// Returns the name and the manifest of the requested engine if it is intact, and else those of the base engine.
fn find_or_compile(
    request: &WorkerRequest,
    export_request: &ExportRequest,
    source: Option<&OpenSource>,
    setup: GateSetup,
    observer: &mut dyn ProgressObserver,
) -> Result<(String, Manifest)> {
    let state = &request.state;
    let base_name = export_request.base_engine.clone();
    if request.engine != base_name
        && let Ok(manifest) = engine::verify(&state.engine(&request.engine), None)
    {
        return Ok((request.engine.clone(), manifest));
    }
    let manifest = match (engine::verify(&state.engine(&base_name), None), source) {
        (Ok(manifest), _) => manifest,
        (Err(damage), None) => return Err(damage),
        (Err(_), Some(source)) => match derive::reuse_weights(source, state, observer) {
            Some(manifest) => manifest,
            None => compile_engine(source, state, setup, observer)?,
        },
    };
    Ok((base_name, manifest))
}

/// Tells the gate how the vendor's runtime will read the files in `folder`.
fn export_format(export_request: &ExportRequest, folder: &Path) -> Result<ExportFormat> {
    let export = &export_request.export;
    Ok(match export.artifact.writer {
        Writer::HuggingFace(_) => ExportFormat::HuggingFace {
            tensor: export.launch.split.tensor,
            long_context: export_request.recipe.changes.long_context,
            applies_window: export.runtime == Runtime::Vllm,
        },
        Writer::TensorRt { .. } => ExportFormat::TensorRt,
        Writer::Megatron { .. } => {
            let arguments =
                Files::in_folder(folder)?.object(LAUNCH_FILE)?.remove("launch").unwrap_or_default();
            ExportFormat::Megatron { arguments: serde_json::from_value(arguments).unwrap_or_default() }
        }
    })
}
