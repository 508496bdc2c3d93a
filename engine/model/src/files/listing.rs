//! The list of a model's files, and the reading of those that hold text or JSON.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::names::*;
use super::reading::read_text;
use crate::{Error, Problem, Result};

/// The limit for every file but the weights. The largest tokenizers have about 35 MB.
pub const MAX_COMPANION_BYTES: u64 = 128 << 20;

/// The path of each file, by its name in the model's folder. In the Hub's cache the files do not share a folder.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Files(pub BTreeMap<String, PathBuf>);

impl Files {
    /// Lists the files in a folder, and the few in its subfolders that a model can have.
    pub fn in_folder(folder: &Path) -> Result<Self> {
        let mut files = Self::default();
        for entry in fs::read_dir(folder).map_err(Error::io(folder))? {
            let entry = entry.map_err(Error::io(folder))?;
            if let Ok(name) = entry.file_name().into_string()
                && entry.path().is_file()
            {
                files.0.insert(name, entry.path());
            }
        }
        let configs =
            [POOLING, NORMALIZE, NORMALIZE_AFTER_DENSE, LOGIT_SCORE, DEFAULT_TEMPLATE, TOOLS_TEMPLATE];
        for name in [&configs[..], &DENSE_CONFIGS, &DENSE_WEIGHTS].concat() {
            if folder.join(name).is_file() {
                files.0.insert(name.into(), folder.join(name));
            }
        }
        Ok(files)
    }

    /// Like [`Self::in_folder`], but if `file` lies in a subfolder, it also lists the files of that subfolder.
    pub fn in_folder_and_beside(folder: &Path, file: Option<&str>) -> Result<Self> {
        let mut files = Self::in_folder(folder)?;
        if let Some((subfolder, _)) = file.and_then(|file| file.rsplit_once('/')) {
            for (name, path) in Self::in_folder(&folder.join(subfolder)).unwrap_or_default().0 {
                files.0.insert(format!("{subfolder}/{name}"), path);
            }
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
        self.0.get(name).map(PathBuf::as_path).ok_or_else(|| missing_file(name))
    }

    /// Fails unless there is a file of this name.
    pub(crate) fn require(&self, name: &str) -> Result<(), Problem> {
        self.path(name)?;
        Ok(())
    }

    /// Reads a text file, if there is one of this name.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        self.0.get(name).map(|path| read_text(path, name, MAX_COMPANION_BYTES)).transpose()
    }

    /// Reads a JSON object. An absent file is read as an empty object.
    pub fn object(&self, name: &str) -> Result<Map<String, Value>> {
        let Some(text) = self.text(name)? else { return Ok(Map::new()) };
        let text = crate::exact_json::without_non_finite(&text);
        Ok(serde_json::from_str(&text).map_err(|cause| Problem::malformed(name, cause))?)
    }

    pub fn has_tokenizer(&self) -> bool {
        self.has(TOKENIZER) || TOKENIZER_MODELS.iter().any(|name| self.has(name))
    }

    /// Whether these files change a tokenizer that lies elsewhere, as an adapter's can.
    pub fn has_only_tokenizer_settings(&self) -> bool {
        !self.has_tokenizer() && TOKENIZER_SETTINGS.iter().any(|name| self.has(name))
    }

    /// These files, with the tokenizer, its settings and the templates each taken from the last adapter that brings
    /// them.
    pub fn with_adapter_text_files<'a>(&self, adapters: impl Iterator<Item = &'a Self>) -> Self {
        let templates = [&[CHAT_TEMPLATE][..], &FOLDED_TEMPLATES].concat();
        let settings = [&templates[..], &TOKENIZER_SETTINGS].concat();
        let text_files = [&settings[..], &[TOKENIZER], &TOKENIZER_MODELS].concat();
        let mut files = self.0.clone();
        for adapter in adapters {
            // What is left of the model's files must not overrule the adapter's.
            let replaced: &[&str] = if adapter.has_tokenizer() {
                &text_files
            } else if adapter.has(TOKENIZER_CONFIG) {
                &settings
            } else if adapter.has(CHAT_TEMPLATE) || adapter.has(DEFAULT_TEMPLATE) {
                &templates
            } else {
                &[]
            };
            files.retain(|name, _| !replaced.contains(&name.as_str()));
            files.extend(
                adapter.0.clone().into_iter().filter(|(name, _)| text_files.contains(&name.as_str())),
            );
        }
        Self(files)
    }
}

pub(super) fn missing_file(name: &str) -> Problem {
    Problem::new(
        format!("the checkpoint has no file `{name}`"),
        "name a complete model in the layout of transformers: config.json, a tokenizer and the weights",
    )
}
