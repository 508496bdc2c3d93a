//! An engine's GGUF, as the checks read it without loading it into the runtime.

use std::path::Path;

use enginery_model::files::GGUF;
use enginery_model::header::gguf::GgufMetadata;
use enginery_model::{Result, Summary};
use enginery_runtime::ggml::Gguf;

use crate::setup::GateSetup;

/// The tensor that holds a model's learned position embeddings.
pub const POSITION_EMBEDDING: &str = "position_embd.weight";

pub struct EngineFile {
    /// The tensors, as ggml reads them.
    pub data: Gguf,
    pub header: GgufMetadata,
    pub summary: Summary,
}

impl EngineFile {
    pub fn open(engine: &Path) -> Result<Self> {
        let path = engine.join(GGUF);
        let data = Gguf::open(&path)?;
        let header = GgufMetadata::open(&path)?;
        let summary = Summary::from_gguf(GGUF, &[&header])?;
        Ok(Self { data, header, summary })
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.data.tensor(name).is_ok()
    }

    /// Returns the most tokens that one text can have when the engine is served.
    pub fn served_length(&self, setup: &GateSetup) -> usize {
        if setup.serving.attention_sinks.is_none() {
            return setup.load.sequence_length;
        }
        // With attention sinks, a prompt may fill the whole KV cache, as far as the model has positions.
        let Summary { positions, ignored_window, soft_prompt, .. } = self.summary;
        let usable_positions = ignored_window.unwrap_or(positions).saturating_sub(soft_prompt);
        setup.load.cells().min(usable_positions).max(setup.load.sequence_length)
    }
}
