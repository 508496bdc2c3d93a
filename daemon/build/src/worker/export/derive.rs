//! Makes one export from the files of another: with other scripts, or with what a vendor's tool adds.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use enginery_artifact::engine::{self, Manifest};
use enginery_artifact::export::commands::ToolOutput;
use enginery_artifact::export::{ExportRecipe, commands};
use enginery_artifact::{EngineKind, Recipe};
use enginery_base::engine_files::{self, is_engine_file_name};
use enginery_base::error::{Error, Result};
use enginery_base::state::StateFolder;
use enginery_gate::ProgressObserver;
use enginery_model::{Weights, digest};
use enginery_spec::Runtime;
use enginery_targets::tools::{ToolProcess, VendorTool};

use crate::protocol::{ExportRequest, WorkerRequest};
use crate::worker::compile::write_text_files;
use crate::worker::opened::OpenSource;
use crate::worker::progress::log;

/// The digest of each file of an engine, by the file's name.
type FileDigests = BTreeMap<String, String>;

/// Makes the source's engine by reusing the weights of one whose recipe differs only in its commands. Returns `None` if
/// there is no such engine, or if anything fails, since a full compile can still succeed.
pub fn reuse_weights(
    opened: &OpenSource,
    state: &StateFolder,
    observer: &mut dyn ProgressObserver,
) -> Option<Manifest> {
    let recipe = &opened.source.recipe;
    let EngineKind::Export(export) = recipe.kind() else { return None };
    let scripts = export.command_files(opened.checkpoint()?.description(), opened.text.as_ref()?);
    let donor = find_engine_with_same_weights(recipe, export, state)?;
    observer.step("compile");
    let staging = state.create_staging().ok()?;
    let folder = staging.folder.path();
    let mut digests = link_base_files(&state.engine(&donor.engine), &donor, folder).ok()?;
    write_text_files(folder, scripts, &mut digests).ok()?;
    Manifest::write(folder, recipe, digests, donor.contents).ok()?;
    let manifest = engine::verify(folder, None).ok()?;
    log(format!("the weights are those of the engine {}", donor.engine));
    engine::install(folder, manifest, &recipe.id(), state).ok()
}

fn find_engine_with_same_weights(
    recipe: &Recipe,
    export: &ExportRecipe,
    state: &StateFolder,
) -> Option<Manifest> {
    for name in state.engine_names() {
        let Ok(manifest) = Manifest::read(&state.engine(&name)) else { continue };
        let EngineKind::Export(candidate) = manifest.recipe.kind() else { continue };
        let has_same_weights = candidate.runtime == export.runtime
            && candidate.artifact == export.artifact
            && manifest.recipe.clone().with_export(Some(export.clone())) == *recipe;
        // An engine whose name is not its id came from elsewhere, and may have other bytes.
        if has_same_weights && name == manifest.engine && name != recipe.id() {
            return Some(manifest);
        }
    }
    None
}

/// Makes the requested engine, which has the base engine's files and whatever the tool adds.
pub fn run_tool(
    request: &WorkerRequest,
    export_request: &ExportRequest,
    tool: &VendorTool,
    base: Manifest,
    log_file: &Path,
    observer: &mut dyn ProgressObserver,
) -> Result<Manifest> {
    let state = &request.state;
    let export = &export_request.export;
    let staging = state.create_staging()?;
    let scratch = state.create_staging()?;
    let folder = staging.folder.path();
    let mut digests = link_base_files(&state.engine(&export_request.base_engine), &base, folder)?;
    if let Some(arguments) = export.build_command_in(folder) {
        observer.step("tool");
        log(format!("running {}", commands::quote_command(&arguments)));
        let tool_name =
            if export.runtime == Runtime::TensorrtLlm { "trtllm-build" } else { "optimum-neuron" };
        let invocation = tool.invocation(arguments, export.environment(), scratch.folder.path());
        ToolProcess::start(tool_name, &invocation, Some(log_file))?.wait()?;
        digests.extend(digest_tool_output(tool_name, export, folder)?);
    }
    let manifest = Manifest::write(folder, &export_request.recipe, digests, base.contents)?;
    engine::install(folder, manifest, &request.engine, state)
}

/// Hard-links an engine's files into `destination`, but not those that a tool made. It copies where links fail.
fn link_base_files(engine: &Path, manifest: &Manifest, destination: &Path) -> Result<FileDigests> {
    let mut digests = manifest.files.clone();
    if let Some(tool_output) = manifest.recipe.export.as_ref().and_then(ExportRecipe::tool_output) {
        digests.retain(|name, _| !Path::new(name).starts_with(tool_output.folder));
    }
    for name in digests.keys() {
        let original = engine.join(name);
        let link = destination.join(name);
        let linked =
            fs::create_dir_all(link.with_file_name("")).and_then(|()| fs::hard_link(&original, &link));
        if linked.is_err() {
            fs::copy(&original, &link).map_err(Error::io(&original))?;
        }
    }
    Ok(digests)
}

/// Checks that the tool has written what it should, and returns the digests of its files.
fn digest_tool_output(tool_name: &str, export: &ExportRecipe, folder: &Path) -> Result<FileDigests> {
    let ToolOutput { folder: output, required_files } =
        export.tool_output().expect("a runtime with a tool has an output folder");
    let bad_output = |what: String| {
        Error::stall(format!("{tool_name} ended well, but {what}"), "see its output in the job's log")
    };
    if let Some(name) = required_files.iter().find(|name| !folder.join(output).join(name).is_file()) {
        return Err(bad_output(format!("wrote no {name}")));
    }
    let mut digests = FileDigests::new();
    for name in engine_files::list_file_names(folder) {
        if !Path::new(&name).starts_with(output) {
            continue;
        }
        if !is_engine_file_name(&name) {
            return Err(bad_output(format!("wrote {name:?}, which no engine can hold")));
        }
        let digest = digest::of_file(&folder.join(&name))?;
        digests.insert(name, digest);
    }
    Ok(digests)
}
