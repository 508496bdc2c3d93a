use serde::Deserialize;
use serde_json::Value;

use super::Tokenizer;
use crate::decoding::{Decoding, generation_keys};
use crate::files::{CONFIG, GENERATION_CONFIG};
use crate::{Files, Problem, Result};

/// What a checkpoint says about generating from it.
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
    pub(super) fn load(files: &Files, tokenizer: &Tokenizer) -> Result<Self> {
        let values = Value::Object(generation_keys(files)?);
        let mut config = match Self::deserialize(&values) {
            Ok(config) => config,
            Err(cause) if files.0.contains_key(GENERATION_CONFIG) => {
                return Err(Problem::malformed(GENERATION_CONFIG, cause).into());
            }
            // Other tools use these names in config.json with other meanings, which must not keep an engine from loading.
            Err(_) => Self::default(),
        };
        let ends = match &values["eos_token_id"] {
            Value::Null => files.object(CONFIG)?.remove("eos_token_id").unwrap_or_default(),
            ends => ends.clone(),
        };
        let ends = ends.as_array().map_or(std::slice::from_ref(&ends), Vec::as_slice);
        let ends = ends.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok());
        // Fine-tunes often change the tokenizer's end token and forget the configs.
        // Meta's folders have no config that would name Llama 3's.
        let turns = ["<|eot_id|>", "<|eom_id|>"].into_iter().filter(|_| !files.0.contains_key(CONFIG));
        // ChatGLM3 ends a reply by starting the next turn, which only its code knows.
        let roles = ["<|user|>", "<|observation|>"].into_iter().filter(|_| tokenizer.id("[gMASK]").is_some());
        let turns = turns.chain(roles);
        for id in
            ends.chain(tokenizer.named_id("eos_token")).chain(turns.filter_map(|turn| tokenizer.id(turn)))
        {
            if !config.end_tokens.contains(&id) {
                config.end_tokens.push(id);
            }
        }
        config.decoding = Decoding::read(&values);
        Ok(config)
    }
}
