//! The names of the files that a model can have, and what a name alone tells about a file.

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
/// The template files that are not copied into an engine. Their contents are folded into its [`COMPANIONS`].
pub const FOLDED_TEMPLATES: [&str; 4] =
    [DEFAULT_TEMPLATE, TOOLS_TEMPLATE, PROCESSOR_TEMPLATES[0], PROCESSOR_TEMPLATES[1]];
/// The files that add to a tokenizer, and name its special tokens.
pub(super) const TOKENIZER_SETTINGS: [&str; 3] = [TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS];
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const TEKKEN: &str = "tekken.json";
/// The files of SentencePiece, tiktoken or Tekken. They are read only where there is no `tokenizer.json`.
pub const TOKENIZER_MODELS: [&str; 4] =
    ["tokenizer.model", "sentencepiece.bpe.model", "tiktoken.model", TEKKEN];
/// The config of a checkpoint in Meta's form.
pub const PARAMS: &str = "params.json";
/// The config files of AutoGPTQ and of AutoAWQ, in that order.
pub const QUANTIZE_CONFIGS: [&str; 2] = ["quantize_config.json", "quant_config.json"];
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// This file and those up to [`SENTENCE_SETTINGS`] belong to `sentence-transformers`.
pub const MODULES: &str = "modules.json";
pub const POOLING: &str = "1_Pooling/config.json";
pub const NORMALIZE: &str = "2_Normalize/config.json";
/// In a model with two Dense modules, this file is read as [`NORMALIZE`].
pub const NORMALIZE_AFTER_DENSE: &str = "4_Normalize/config.json";
pub const DENSE_FOLDERS: [&str; 2] = ["2_Dense", "3_Dense"];
pub const DENSE_CONFIGS: [&str; 2] = ["2_Dense/config.json", "3_Dense/config.json"];
pub const DENSE_WEIGHTS: [&str; 2] = ["2_Dense/model.safetensors", "3_Dense/model.safetensors"];
pub const LOGIT_SCORE: &str = "1_LogitScore/config.json";
pub const SENTENCE_CONFIG: &str = "sentence_bert_config.json";
pub const SENTENCE_SETTINGS: &str = "config_sentence_transformers.json";
/// The file that tells which shard has each tensor.
pub const INDEX: &str = "model.safetensors.index.json";
pub const SINGLE_WEIGHTS: &str = "model.safetensors";
/// An engine's weights.
pub const GGUF: &str = "model.gguf";

/// The small files that an engine takes over from its checkpoint.
pub const COMPANIONS: [&str; 11] = [
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    CHAT_TEMPLATE,
    ADDED_TOKENS,
    TOKENIZER_MODELS[0],
    TOKENIZER_MODELS[1],
    TOKENIZER_MODELS[2],
    TOKENIZER_MODELS[3],
];

pub(super) const TORCH_INDEX: &str = "pytorch_model.bin.index.json";
const TORCH_WEIGHTS: &str = "pytorch_model.bin";
pub(super) const INDEX_SUFFIX: &str = ".safetensors.index.json";
/// An adapter's weights, in the order of preference.
pub(super) const ADAPTER_WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// The files that configure quantization or `sentence-transformers`.
pub(super) const EXTRA_CONFIGS: [&str; 10] = [
    QUANTIZE_CONFIGS[0],
    QUANTIZE_CONFIGS[1],
    MODULES,
    POOLING,
    NORMALIZE,
    DENSE_CONFIGS[0],
    DENSE_CONFIGS[1],
    LOGIT_SCORE,
    SENTENCE_CONFIG,
    SENTENCE_SETTINGS,
];

/// Older names of `sentence_bert_config.json`, in the order in which `sentence-transformers` tries them.
pub(super) const OLDER_SENTENCE_CONFIGS: [&str; 6] = [
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_camembert_config.json",
    "sentence_albert_config.json",
    "sentence_xlm-roberta_config.json",
    "sentence_xlnet_config.json",
];
/// Forms of a tokenizer that `transformers` reads where there is no other, and Enginery does not.
pub(super) const UNREAD_TOKENIZERS: [&str; 3] = ["vocab.json", "vocab.txt", "spiece.model"];

/// Whether a file is one rank of a checkpoint in Meta's form.
pub fn is_meta_shard(name: &str) -> bool {
    name.starts_with("consolidated.") && name.ends_with(".pth")
}

pub fn is_weights(name: &str) -> bool {
    let is_torch =
        name.ends_with(".bin") && (name.starts_with("pytorch_model") || name == ADAPTER_WEIGHTS[1]);
    is_torch || is_meta_shard(name) || name.ends_with(".safetensors") || is_selectable_weights(name)
}

/// Whether a spec can select the file in `model.file`: a ready GGUF, or NVIDIA's `.npz`.
pub fn is_selectable_weights(name: &str) -> bool {
    is_gguf(name) || name.ends_with(".npz")
}

/// Whether a name or a path is that of a GGUF. Ollama stores one under its digest, without an extension.
pub fn is_gguf(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let is_digest = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    name.ends_with(".gguf") || name.strip_prefix("sha256-").is_some_and(is_digest)
}

/// Whether some build may read a file of this name. Weights lie in a subfolder only if a spec selects them, or if
/// they are those of a Dense module.
pub fn is_used(name: &str) -> bool {
    if is_small_file(name) || DENSE_WEIGHTS.contains(&name) {
        return true;
    }
    if name.contains('/') { is_selectable_weights(name) && is_plain_path(name) } else { is_weights(name) }
}

/// Whether some build may read a file of this name other than weights, relative to the model's own folder.
fn is_small_file(name: &str) -> bool {
    let lists: [&[&str]; 6] = [
        &COMPANIONS,
        &FOLDED_TEMPLATES,
        &EXTRA_CONFIGS,
        &OLDER_SENTENCE_CONFIGS,
        &UNREAD_TOKENIZERS,
        &[TORCH_INDEX, PARAMS, ADAPTER_CONFIG, NORMALIZE_AFTER_DENSE],
    ];
    lists.iter().any(|list| list.contains(&name)) || (name.ends_with(INDEX_SUFFIX) && is_plain_name(name))
}

/// Whether a file in a subfolder would be read for a GGUF that lies beside it.
pub fn is_nested_companion(name: &str) -> bool {
    COMPANIONS.iter().chain(&FOLDED_TEMPLATES).any(|companion| {
        let folder = name.strip_suffix(companion).and_then(|prefix| prefix.strip_suffix('/'));
        folder.is_some_and(is_plain_path)
    })
}

/// Whether a name is that of a visible file or folder, and not a path.
pub(super) fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && !name.contains(['/', '\\', '\0'])
}

fn is_plain_path(path: &str) -> bool {
    path.split('/').all(is_plain_name)
}

/// The weights or the index that `transformers` picks, unless `config.json` names another.
pub(super) fn standard_weights(available: &[&str]) -> Option<&'static str> {
    [SINGLE_WEIGHTS, INDEX, TORCH_WEIGHTS, TORCH_INDEX].into_iter().find(|name| available.contains(name))
}
