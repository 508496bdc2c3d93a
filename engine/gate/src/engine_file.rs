//! An engine's GGUF, as the checks read it without the runtime.

use std::path::Path;

use enginery_model::files::GGUF;
use enginery_model::header::gguf::Table;
use enginery_model::{Result, Summary};
use enginery_runtime::ggml::Gguf;

use crate::Trial;

pub struct EngineFile {
    pub data: Gguf,
    pub header: Table,
    pub summary: Summary,
}

impl EngineFile {
    pub fn open(engine: &Path) -> Result<Self> {
        let path = engine.join(GGUF);
        let (data, header) = (Gguf::open(&path)?, Table::open(&path)?);
        let summary = Summary::of_gguf(GGUF, &[&header])?;
        Ok(Self { data, header, summary })
    }

    /// The most tokens that one text can have when the engine is served. Sinks let a prompt fill the whole KV cache.
    pub fn served_length(&self, trial: &Trial) -> usize {
        let Summary { positions, ignored_window, soft_prompt, .. } = self.summary;
        if trial.serving.attention_sinks.is_none() {
            return trial.load.sequence_length;
        }
        let room = ignored_window.unwrap_or(positions).saturating_sub(soft_prompt);
        trial.load.cells().min(room).max(trial.load.sequence_length)
    }
}
