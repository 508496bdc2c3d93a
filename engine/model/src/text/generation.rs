//! Reads a checkpoint's defaults for generation.

use serde::Deserialize;
use serde_json::Value;

use crate::decoding::{Decoding, generation_keys};
use crate::files::GENERATION_CONFIG;
use crate::{Files, Problem, Result};

/// What a checkpoint says about generating from it. The fields have the names of the keys in
/// `generation_config.json`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct GenerationConfig {
    pub do_sample: Option<bool>,
    pub temperature: Option<f32>,
    pub top_k: Option<i64>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub max_new_tokens: Option<u32>,
    pub max_length: Option<u32>,
    pub repetition_penalty: Option<f32>,
    pub no_repeat_ngram_size: Option<u32>,
    pub num_beams: Option<u32>,
    pub length_penalty: Option<f32>,
    pub early_stopping: Value,
    /// Any of these ends a reply.
    #[serde(skip)]
    pub end_tokens: Vec<u32>,
    #[serde(skip)]
    pub decoding: Decoding,
}

impl GenerationConfig {
    pub(super) fn load(files: &Files) -> Result<Self> {
        let values = Value::Object(generation_keys(files)?);
        let mut config = match Self::deserialize(&values) {
            Ok(config) => config,
            Err(cause) if files.has(GENERATION_CONFIG) => {
                return Err(Problem::malformed(GENERATION_CONFIG, cause).into());
            }
            // Other tools use these names in config.json with other meanings, which must not keep an engine from loading.
            Err(_) => Self::default(),
        };
        config.decoding = Decoding::read(&values);
        Ok(config)
    }
}
