//! The files that make up a checkpoint or an engine.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Error, Problem, Result};

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub const INDEX: &str = "model.safetensors.index.json";
pub const SINGLE_WEIGHTS: &str = "model.safetensors";
/// An engine's weights.
pub const GGUF: &str = "model.gguf";

/// The small files that an engine takes over from its checkpoint.
pub const COMPANIONS: [&str; 6] =
    [CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE];

/// The limit for every file but the weights. The largest tokenizers have about 35 MB.
pub const MAX_COMPANION_BYTES: u64 = 128 << 20;

pub fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors")
}

/// Whether a build may read a checkpoint's file of this name.
pub fn is_used(name: &str) -> bool {
    is_weights(name) || name == INDEX || COMPANIONS.contains(&name)
}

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
        Ok(files)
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
        Ok(serde_json::from_str(&text).map_err(|cause| Problem::malformed(name, cause))?)
    }

    /// The one set of weight files that `transformers` would load, out of the files on offer.
    pub fn weight_names(&self, offered: &[&str]) -> Result<Vec<String>> {
        if offered.contains(&SINGLE_WEIGHTS) {
            return Ok(vec![SINGLE_WEIGHTS.into()]);
        }
        if !offered.contains(&INDEX) {
            return Err(Problem::new(
                format!("the checkpoint has neither {SINGLE_WEIGHTS} nor {INDEX}"),
                "only safetensors checkpoints are read; `save_pretrained` of transformers writes one",
            )
            .into());
        }
        let index = self.object(INDEX)?;
        let shards = index.get("weight_map").and_then(Value::as_object).into_iter().flat_map(Map::values);
        let shards: BTreeSet<&str> = shards.filter_map(Value::as_str).collect();
        if shards.is_empty() {
            return Err(Problem::malformed(INDEX, "`weight_map` names no file").into());
        }
        // Only names on offer pass, so an index cannot point outside its folder.
        match shards.iter().find(|shard| !offered.contains(shard) || !is_weights(shard)) {
            Some(shard) => Err(missing(shard).into()),
            None => Ok(shards.into_iter().map(String::from).collect()),
        }
    }
}

fn missing(name: &str) -> Problem {
    Problem::new(
        format!("the checkpoint has no file `{name}`"),
        "name a complete model in the layout of transformers: config.json, tokenizer.json and safetensors",
    )
}

/// Reads UTF-8 text without its byte order mark. `label` names the file in errors.
pub fn read_text(path: &Path, label: &str, limit: u64) -> Result<String> {
    let bytes = read_limited(path, label, limit)?;
    let text = String::from_utf8(bytes)
        .map_err(|_| Problem::new(format!("{label}: the file is not UTF-8 text"), "save it as UTF-8"))?;
    Ok(text.strip_prefix('\u{feff}').map(String::from).unwrap_or(text))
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
