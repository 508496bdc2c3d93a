//! The engine under test, and how the checks load and run it.

use std::path::Path;
use std::sync::Arc;

use enginery_model::Result;
use enginery_model::text::Text;
use enginery_runtime::llama::{Devices, Model};
use enginery_runtime::{Load, Serving};

use crate::eval::cases::Eval;
use crate::limits::Limits;

/// An engine, the settings with which it will be served, and the limits that it must meet.
#[derive(Clone, Copy)]
// RENAME: GateSetup
pub struct Trial<'a> {
    /// The engine's folder.
    pub engine: &'a Path,
    pub devices: &'a Devices,
    pub load: Load,
    pub serving: Serving,
    pub threads: usize,
    pub limits: &'a Limits,
    pub eval: Option<&'a Eval>,
}

/// What the checks take over from the tuning of the runtime.
#[derive(Default)]
// RENAME: TunedEngine
pub struct Tuned {
    pub flash_attention: Option<bool>,
    /// The loaded engine, if the tuning had to load it.
    pub model: Option<Arc<Model>>,
}

/// An engine's weights in the runtime, with the engine's copy of the tokenizer and template.
pub(crate) struct LoadedEngine {
    pub model: Arc<Model>,
    pub text: Arc<Text>,
}

impl Trial<'_> {
    /// Returns this setup with the settings that the tuning chose.
    pub(crate) fn with_tuning(self, tuned: &Tuned) -> Self {
        let flash_attention = tuned.flash_attention.or(self.load.flash_attention);
        Self { load: Load { flash_attention, ..self.load }, ..self }
    }

    /// Loads the engine, unless the tuning has done so already.
    pub(crate) fn load_engine(&self, tuned: Tuned) -> Result<LoadedEngine> {
        let (model, text) = match tuned.model {
            Some(model) => model.with_text(self.engine)?,
            None => Model::open(self.engine, self.devices, self.load.batch_size)?,
        };
        Ok(LoadedEngine { model, text })
    }
}
