//! An engine for another runtime, in the worker: its files, the gate on them, the vendor's tool, and its server.
//!
//! The files that Enginery writes are an engine by themselves. With a tool, a second engine links to them and adds what
//! that makes, so a tool that fails or changes costs no second calibration.

mod endpoint;
mod folder;

use enginery_artifact::Recipe;
use enginery_artifact::engine::{self, Manifest};
use enginery_artifact::export::commands::{self, LAUNCH};
use enginery_base::error::{Error, Result};
use enginery_compiler::export::Writer;
use enginery_gate::{Endpoint, Export as Format, Gate, Observer, Trial};
use enginery_model::Files;
use enginery_spec::Runtime;
use enginery_targets::tools::{Running, Tool};
use serde::{Deserialize, Serialize};

use self::endpoint::Asked;
pub use self::endpoint::hold;
pub use self::folder::write;
use crate::compile::Compile;
use crate::opened::Opened;
use crate::worker::{Order, Outcome, Work, log};

/// The part of an order that is for another runtime.
#[derive(Serialize, Deserialize)]
pub struct Vendor {
    /// The engine that has only Enginery's own files, or that came from elsewhere.
    pub bare: String,
    /// Of the engine that the order names.
    pub recipe: Recipe,
    pub tool: Option<Tool>,
    pub serves: bool,
    /// Its server spans nodes, so its leader asks the gate's questions.
    pub serves_later: bool,
}

pub fn run(
    order: &Order,
    vendor: &Vendor,
    opened: Option<&Opened>,
    trial: Trial,
    observer: &mut dyn Observer,
) -> Result<Outcome> {
    let (state, export) = (&order.state, vendor.recipe.export.as_ref().expect("a vendor has an export"));
    let existing =
        |name: &String| engine::verify(&state.engine(name), None).map(|manifest| (name.clone(), manifest));
    let finished = (order.engine != vendor.bare).then(|| existing(&order.engine).ok()).flatten();
    let (mut name, mut manifest) = finished.map_or_else(|| existing(&vendor.bare), Ok).or_else(|damage| {
        let opened = opened.ok_or(damage)?;
        let compile = Compile { opened, state, trial };
        let manifest = folder::from_kin(&compile, observer).map_or_else(|| compile.run(observer), Ok)?;
        Ok::<_, Error>((vendor.bare.clone(), manifest))
    })?;

    let (gated, cache) = (state.engine(&name), state.cache("reference"));
    let format = match export.artifact.writer {
        Writer::HuggingFace(_) => Format::HuggingFace {
            tensor: export.launch.split.tensor,
            long_context: vendor.recipe.changes.long_context,
            applies_window: export.runtime == Runtime::Vllm,
        },
        Writer::TensorRt { .. } => Format::TensorRt,
        Writer::Megatron { .. } => {
            let words = Files::in_folder(&gated)?.object(LAUNCH)?.remove("launch").unwrap_or_default();
            Format::Megatron { arguments: serde_json::from_value(words).unwrap_or_default() }
        }
    };
    let trial = Trial { engine: &gated, ..trial };
    let gate = match opened {
        Some(opened) => opened.gate(trial, &cache),
        None => Gate {
            checkpoint: None,
            leeway: Default::default(),
            original: None,
            text: None,
            trial,
            cache: &cache,
        },
    };
    let earlier = if let Work::Adopt(verdict) = &order.work { verdict.as_deref() } else { None };
    let simulated = gate.simulate(&format, earlier, observer)?;

    let mut server = None;
    if let Some(tool) = vendor.tool.as_ref().filter(|_| !simulated.has_failure()) {
        let log = state.cache("tools").join(format!("{}.log", order.engine));
        // Each build starts it anew.
        let _ = std::fs::remove_file(&log);
        if name != order.engine {
            manifest = finish(order, vendor, tool, manifest, &log, observer)?;
            name.clone_from(&order.engine);
        }
        if vendor.serves {
            observer.step("launch");
            let place = (order.placement.hardware, &*state.seats());
            server = Some(Asked::start(tool, (export, &state.engine(&name)), place, &log)?);
        }
    }
    let choices = simulated.choices().filter(|_| vendor.serves_later);
    let verdict =
        simulated.finish(&format, server.as_ref().map(|server| server as &dyn Endpoint), observer)?;
    server.iter().try_for_each(Asked::require_alive)?;
    Ok(Outcome {
        engine: name,
        sha256: manifest.sha256(),
        verdict,
        contents: manifest.contents,
        tuning: None,
        adapters: Default::default(),
        choices,
    })
}

/// Makes the engine that has what the tool adds.
fn finish(
    order: &Order,
    vendor: &Vendor,
    tool: &Tool,
    bare: Manifest,
    file: &std::path::Path,
    observer: &mut dyn Observer,
) -> Result<Manifest> {
    let (state, export) = (&order.state, vendor.recipe.export.as_ref().expect("a vendor has an export"));
    let (staging, scratch) = (state.stage()?, state.stage()?);
    let folder = staging.folder.path();
    let mut files = folder::link(&state.engine(&vendor.bare), &bare, folder)?;
    if let Some(words) = export.build_in(folder) {
        observer.step("tool");
        log(format!("running {}", commands::line(&words)));
        let name = if export.runtime == Runtime::TensorrtLlm { "trtllm-build" } else { "optimum-neuron" };
        Running::start(name, &tool.invoke(words, export.environment(), scratch.folder.path()), Some(file))?
            .wait()?;
        files.extend(folder::made_by(name, export, folder)?);
    }
    let manifest = Manifest::write(folder, &vendor.recipe, files, bare.contents)?;
    engine::publish(folder, manifest, &order.engine, state)
}
