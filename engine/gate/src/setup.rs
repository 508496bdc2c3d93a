//! The engine under test, and how the checks load and run it.

use std::path::Path;
use std::sync::Arc;

use enginery_model::Result;
use enginery_model::text::TextProcessor;
use enginery_runtime::llama::{Devices, LlamaModel, OpenEngine};
use enginery_runtime::{Load, Serving};

use crate::eval::cases::Eval;
use crate::limits::Limits;

/// An engine, the settings with which it will be served, and the limits that it must meet.
#[derive(Clone, Copy)]
pub struct GateSetup<'a> {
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
pub struct TunedEngine {
    pub flash_attention: Option<bool>,
    /// The loaded engine, if the tuning had to load it.
    pub model: Option<Arc<LlamaModel>>,
}

/// An engine's weights in the runtime, with the engine's copy of the tokenizer and template.
pub(crate) struct EngineUnderTest {
    pub model: Arc<LlamaModel>,
    pub text: Arc<TextProcessor>,
}

impl GateSetup<'_> {
    /// Returns this setup with the settings that the tuning chose.
    pub(crate) fn with_tuning(self, tuned: &TunedEngine) -> Self {
        let flash_attention = tuned.flash_attention.or(self.load.flash_attention);
        Self { load: Load { flash_attention, ..self.load }, ..self }
    }

    /// Loads the engine, unless the tuning has done so already.
    pub(crate) fn load_engine(&self, tuned: TunedEngine) -> Result<EngineUnderTest> {
        let OpenEngine { model, text } = match tuned.model {
            Some(model) => model.with_text(self.engine)?,
            None => LlamaModel::open(self.engine, self.devices, self.load.batch_size)?,
        };
        Ok(EngineUnderTest { model, text })
    }
}
