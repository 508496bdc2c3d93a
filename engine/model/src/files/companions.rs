//! Which of the small files on offer a build reads, as far as their names tell.

use super::*;

pub(super) const TORCH_INDEX: &str = "pytorch_model.bin.index.json";
pub(super) const TORCH_WEIGHTS: &str = "pytorch_model.bin";
pub(super) const INDEX_SUFFIX: &str = ".safetensors.index.json";
const SETTINGS: [&str; 7] = [
    QUANTIZE_CONFIGS[0],
    QUANTIZE_CONFIGS[1],
    MODULES,
    POOLING,
    NORMALIZE,
    SENTENCE_CONFIG,
    SENTENCE_SETTINGS,
];
/// Older names of `sentence_bert_config.json`, in the order in which `sentence-transformers` tries them.
const OLDER_SENTENCE_CONFIGS: [&str; 6] = [
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_camembert_config.json",
    "sentence_albert_config.json",
    "sentence_xlm-roberta_config.json",
    "sentence_xlnet_config.json",
];
/// Forms of a tokenizer that `transformers` reads where there is no other, and Enginery does not.
pub(super) const UNREAD_TOKENIZERS: [&str; 5] =
    ["tekken.json", "vocab.json", "vocab.txt", "tiktoken.model", "spiece.model"];

/// A file that is not weights.
#[derive(Debug, Clone, PartialEq)]
pub struct SmallFile {
    /// The name under which readers look for it in [`Files`].
    pub name: String,
    /// Its name in the folder or the repository.
    pub source: String,
}

/// Whether some build may read a small file of this name, in the model's folder itself.
pub(super) fn is_small(name: &str) -> bool {
    let lists: [&[&str]; 6] = [
        &COMPANIONS,
        &FOLDED_TEMPLATES,
        &SETTINGS,
        &OLDER_SENTENCE_CONFIGS,
        &UNREAD_TOKENIZERS,
        &[TORCH_INDEX, PARAMS, ADAPTER_CONFIG],
    ];
    lists.iter().any(|list| list.contains(&name)) || (name.ends_with(INDEX_SUFFIX) && is_plain(name))
}

/// Whether a file in a folder within would be read for a GGUF beside it.
pub fn is_nested_companion(name: &str) -> bool {
    let mut folders = COMPANIONS
        .iter()
        .chain(&FOLDED_TEMPLATES)
        .filter_map(|own| name.strip_suffix(own)?.strip_suffix('/'));
    folders.any(|folder| folder.split('/').all(is_plain))
}

/// Whether a name is that of a visible file or folder, and no path.
pub(super) fn is_plain(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && !name.contains(['/', '\\', '\0'])
}

impl Wanted<'_> {
    /// The files beside the weights that may count. Those that [`Self::drop_idle`] leaves are part of a recipe.
    pub fn small_files(self, offered: &[&str]) -> Vec<SmallFile> {
        let mut names = vec![TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE];
        names.extend(FOLDED_TEMPLATES);
        if self.source_of(TOKENIZER, offered).is_some() {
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
                names.extend(SETTINGS);
                match standard_weights(offered) {
                    None => names.push(PARAMS),
                    Some(index) if !is_weights(index) => names.push(index),
                    Some(_) => {}
                }
            }
        }
        let found = names
            .into_iter()
            .filter_map(|name| Some(SmallFile { name: name.into(), source: self.source_of(name, offered)? }));
        found.collect()
    }

    fn source_of(self, name: &str, offered: &[&str]) -> Option<String> {
        let mut places = vec![name.to_owned()];
        if let Self::File(file) = self
            && let Some((folder, _)) = file.rsplit_once('/')
            && self.is_gguf()
        {
            // A file beside the GGUF wins over that at the top.
            places.insert(0, format!("{folder}/{name}"));
        }
        if name == SENTENCE_CONFIG {
            places.extend(OLDER_SENTENCE_CONFIGS.map(String::from));
        }
        places.into_iter().find(|place| offered.contains(&place.as_str()))
    }
}

/// The weights or the index that `transformers` picks, unless `config.json` names another.
pub(super) fn standard_weights(offered: &[&str]) -> Option<&'static str> {
    [SINGLE_WEIGHTS, INDEX, TORCH_WEIGHTS, TORCH_INDEX].into_iter().find(|name| offered.contains(name))
}
