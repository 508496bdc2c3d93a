//! Picks the small files that a build reads, as far as their names tell.

use super::names::*;
use super::selection::FolderKind;

/// One of a model's files other than its weights.
#[derive(Debug, Clone, PartialEq)]
pub struct SmallFile {
    /// The name under which readers look for it in [`Files`].
    pub name: String,
    /// Its name in the folder or the repository.
    pub source: String,
}

impl FolderKind<'_> {
    /// The files other than weights that may matter. Those that [`Self::drop_redundant`] leaves are part of the recipe,
    /// from which the engine's id is computed.
    pub fn small_files(self, available: &[&str]) -> Vec<SmallFile> {
        let mut names = vec![TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE];
        names.extend(FOLDED_TEMPLATES);
        if self.find_source(TOKENIZER, available).is_some() {
            names.push(ADDED_TOKENS);
        } else if !self.is_gguf() {
            names.push(ADDED_TOKENS);
            names.extend(TOKENIZER_MODELS);
        }
        match self {
            Self::Adapter => names.push(ADAPTER_CONFIG),
            Self::File(_) => names.extend([CONFIG, GENERATION_CONFIG]),
            Self::Checkpoint | Self::Base => {
                names.extend([CONFIG, GENERATION_CONFIG]);
                names.extend(EXTRA_CONFIGS);
                match standard_weights(available) {
                    None => names.push(PARAMS),
                    Some(index) if !is_weights(index) => names.push(index),
                    Some(_) => {}
                }
            }
        }
        let mut files = Vec::new();
        for name in names {
            if let Some(source) = self.find_source(name, available) {
                files.push(SmallFile { name: name.into(), source });
            }
        }
        files
    }

    /// The available file that is read as `name`. It may lie beside a GGUF in a subfolder, or have an older name.
    fn find_source(self, name: &str, available: &[&str]) -> Option<String> {
        let mut candidates = Vec::new();
        // A file beside the GGUF wins over the one in the top folder.
        if let Self::File(file) = self
            && let Some((folder, _)) = file.rsplit_once('/')
            && self.is_gguf()
        {
            candidates.push(format!("{folder}/{name}"));
        }
        candidates.push(name.to_owned());
        if name == SENTENCE_CONFIG {
            candidates.extend(OLDER_SENTENCE_CONFIGS.map(String::from));
        }
        if name == NORMALIZE {
            candidates.push(NORMALIZE_AFTER_DENSE.into());
        }
        candidates.into_iter().find(|candidate| available.contains(&candidate.as_str()))
    }
}
