//! The files that make up a checkpoint or an engine.

mod choice;
mod companions;
mod decoding;
mod idle;
mod refusals;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::choice::{WEIGHTS_KEY, Wanted, is_meta, is_used, is_weights};
pub use self::companions::{SmallFile, is_nested_companion};
pub use self::decoding::decode_text;
use crate::{Error, Problem, Result};

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub const DEFAULT_TEMPLATE: &str = "additional_chat_templates/default.jinja";
pub const TOOLS_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
/// A processor's files that can hold a chat template, in the order of preference.
pub const PROCESSOR_TEMPLATES: [&str; 2] = ["processor_config.json", "chat_template.json"];
/// The files with templates that an engine does not take over. What they hold goes into its [`COMPANIONS`].
pub const FOLDED_TEMPLATES: [&str; 4] =
    [DEFAULT_TEMPLATE, TOOLS_TEMPLATE, PROCESSOR_TEMPLATES[0], PROCESSOR_TEMPLATES[1]];
/// The files that add to a tokenizer, and name its special tokens.
const TOKENIZER_SETTINGS: [&str; 3] = [TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS];
pub const ADDED_TOKENS: &str = "added_tokens.json";
/// SentencePiece's or tiktoken's. They are read only where there is no `tokenizer.json`.
pub const TOKENIZER_MODELS: [&str; 2] = ["tokenizer.model", "sentencepiece.bpe.model"];
pub const PARAMS: &str = "params.json";
/// Of AutoGPTQ and of AutoAWQ.
pub const QUANTIZE_CONFIGS: [&str; 2] = ["quantize_config.json", "quant_config.json"];
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const MODULES: &str = "modules.json";
pub const POOLING: &str = "1_Pooling/config.json";
pub const NORMALIZE: &str = "2_Normalize/config.json";
pub const SENTENCE_CONFIG: &str = "sentence_bert_config.json";
pub const SENTENCE_SETTINGS: &str = "config_sentence_transformers.json";
pub const INDEX: &str = "model.safetensors.index.json";
pub const SINGLE_WEIGHTS: &str = "model.safetensors";
/// An engine's weights.
pub const GGUF: &str = "model.gguf";

/// The small files that an engine takes over from its checkpoint.
pub const COMPANIONS: [&str; 9] = [
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    CHAT_TEMPLATE,
    ADDED_TOKENS,
    TOKENIZER_MODELS[0],
    TOKENIZER_MODELS[1],
];

/// The limit for every file but the weights. The largest tokenizers have about 35 MB.
pub const MAX_COMPANION_BYTES: u64 = 128 << 20;

/// Where each file lies, by name. In the Hub's cache they do not share a folder.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Files(pub BTreeMap<String, PathBuf>);

impl Files {
    pub fn in_folder(folder: &Path) -> Result<Self> {
        let mut files = Self::default();
        for entry in fs::read_dir(folder).map_err(Error::io(folder))? {
            let entry = entry.map_err(Error::io(folder))?;
            if let (Ok(name), true) = (entry.file_name().into_string(), entry.path().is_file()) {
                files.0.insert(name, entry.path());
            }
        }
        for name in [POOLING, NORMALIZE, DEFAULT_TEMPLATE, TOOLS_TEMPLATE] {
            if folder.join(name).is_file() {
                files.0.insert(name.into(), folder.join(name));
            }
        }
        Ok(files)
    }

    /// Also those beside `file`, which may lie in a folder within.
    pub fn around(folder: &Path, file: Option<&str>) -> Result<Self> {
        let mut files = Self::in_folder(folder)?;
        if let Some((inner, _)) = file.and_then(|file| file.rsplit_once('/')) {
            let more = Self::in_folder(&folder.join(inner)).unwrap_or_default().0.into_iter();
            files.0.extend(more.map(|(name, path)| (format!("{inner}/{name}"), path)));
        }
        Ok(files)
    }

    pub fn names(&self) -> Vec<&str> {
        self.0.keys().map(String::as_str).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn path(&self, name: &str) -> Result<&Path, Problem> {
        self.0.get(name).map(PathBuf::as_path).ok_or_else(|| missing(name))
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        self.0.get(name).map(|path| read_text(path, name, MAX_COMPANION_BYTES)).transpose()
    }

    /// A JSON object; an absent file reads as an empty one.
    pub fn object(&self, name: &str) -> Result<Map<String, Value>> {
        let Some(text) = self.text(name)? else { return Ok(Map::new()) };
        let text = crate::exact_json::without_non_finite(&text);
        Ok(serde_json::from_str(&text).map_err(|cause| Problem::malformed(name, cause))?)
    }

    pub fn has_tokenizer(&self) -> bool {
        [TOKENIZER].iter().chain(&TOKENIZER_MODELS).any(|name| self.0.contains_key(*name))
    }

    /// Whether these files change a tokenizer that lies elsewhere, as an adapter's can.
    pub fn has_only_tokenizer_settings(&self) -> bool {
        !self.has_tokenizer() && TOKENIZER_SETTINGS.iter().any(|name| self.has(name))
    }

    /// With the tokenizer, its settings and the templates of the last adapter that brings each.
    pub fn with_text_of<'a>(&self, adapters: impl Iterator<Item = &'a Self>) -> Self {
        let templates = [&[CHAT_TEMPLATE][..], &FOLDED_TEMPLATES].concat();
        let settings = [&templates[..], &TOKENIZER_SETTINGS].concat();
        let all = [&settings[..], &[TOKENIZER], &TOKENIZER_MODELS].concat();
        let mut files = self.0.clone();
        for adapter in adapters {
            // What is left of the model's files must not overrule the adapter's.
            let replaced: &[&str] = if adapter.has_tokenizer() {
                &all
            } else if adapter.has(TOKENIZER_CONFIG) {
                &settings
            } else if adapter.has(CHAT_TEMPLATE) || adapter.has(DEFAULT_TEMPLATE) {
                &templates
            } else {
                &[]
            };
            files.retain(|name, _| !replaced.contains(&name.as_str()));
            files.extend(adapter.0.clone().into_iter().filter(|(name, _)| all.contains(&name.as_str())));
        }
        Self(files)
    }
}

fn missing(name: &str) -> Problem {
    Problem::new(
        format!("the checkpoint has no file `{name}`"),
        "name a complete model in the layout of transformers: config.json, a tokenizer and the weights",
    )
}

/// Reads a text file of at most `limit` bytes. `label` names the file in errors.
pub fn read_text(path: &Path, label: &str, limit: u64) -> Result<String> {
    let bytes = read_limited(path, label, limit)?;
    decode_text(&bytes).map_err(|problem| Problem::new(format!("{label}: {problem}"), problem.hint).into())
}

pub fn read_limited(path: &Path, label: &str, limit: u64) -> Result<Vec<u8>> {
    // Opening a named pipe would block for ever.
    if !path.metadata().map_err(Error::io(path))?.is_file() {
        return Err(Problem::new(format!("{label}: this is not a plain file"), "check the path").into());
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(Error::io(path))?;
    if bytes.len() as u64 > limit {
        let message = format!("{label}: the file is larger than the limit of {} KiB", limit >> 10);
        return Err(Problem::new(message, "check that this is the right file").into());
    }
    Ok(bytes)
}
