//! A tokenizer's settings, gathered from its files as `transformers` gathers them.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::files::{CONFIG, SPECIAL_TOKENS, TOKENIZER_CONFIG};
use crate::{Files, Result};

const ADDED_TOKENS_KEY: &str = "added_tokens_decoder";
/// The keys that list special tokens without a name. The second may also be a map of named ones.
const LIST_KEYS: [&str; 2] = ["additional_special_tokens", "extra_special_tokens"];
/// The names of the standard special tokens, in the order in which `transformers` gives ids to those that the
/// vocabulary lacks.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// The class that `AutoTokenizer` picks. It decides which keys count, and what they are if left out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TokenizerClass {
    Bert,
    Gemma,
    Gpt2,
    Llama,
    Qwen2,
    XlmRoberta,
    /// This class takes `tokenizer.json` as it is.
    Generic,
}

impl TokenizerClass {
    fn pick(tokenizer_config: &Value, model_config: &Value) -> Self {
        let declared =
            tokenizer_config["tokenizer_class"].as_str().or(model_config["tokenizer_class"].as_str());
        let model_type = model_config["model_type"].as_str().unwrap_or_default();
        match (model_type, declared) {
            // For these families `transformers` overrules the class that the files name.
            ("mistral" | "mixtral" | "granite" | "granitemoe" | "glm" | "glm4" | "phi3", _) => Self::Generic,
            ("qwen2" | "qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text", _) => Self::Qwen2,
            ("mistral3" | "ministral3", _) => Self::Generic,
            (_, Some(name)) => Self::from_name(name),
            ("bert", None) => Self::Bert,
            ("gemma2" | "gemma3" | "gemma3_text", None) => Self::Gemma,
            ("gemma4" | "gemma4_text" | "gemma4_unified" | "gemma4_unified_text", None) => Self::Gemma,
            ("gpt2", None) => Self::Gpt2,
            ("qwen3" | "qwen3_moe" | "qwen3_next" | "qwen3_5_text", None) => Self::Qwen2,
            ("xlm-roberta", None) => Self::XlmRoberta,
            (_, None) => Self::Generic,
        }
    }

    fn from_name(name: &str) -> Self {
        match name.trim_end_matches("Fast").trim_end_matches("Tokenizer") {
            "Bert" | "DistilBert" | "Electra" => Self::Bert,
            "Gemma" => Self::Gemma,
            "GPT2" => Self::Gpt2,
            "Llama" => Self::Llama,
            "Qwen2" | "Qwen3_5" => Self::Qwen2,
            "XLMRoberta" => Self::XlmRoberta,
            _ => Self::Generic,
        }
    }

    /// The class's own spellings, in the order of [`STANDARD_NAMES`]. An empty one means that it has none.
    fn default_tokens(self) -> [&'static str; 7] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Bert => ["", "", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
            Self::Gemma => ["<bos>", "<eos>", "<unk>", "", "<pad>", "", "<mask>"],
            Self::Gpt2 => [END, END, END, "", "", "", ""],
            Self::Llama => ["<s>", "</s>", "<unk>", "", "", "", ""],
            Self::Qwen2 => ["", END, END, "", END, "", ""],
            Self::XlmRoberta => ["<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"],
            Self::Generic => [""; 7],
        }
    }
}

/// What the config files say about a tokenizer, apart from `tokenizer.json`.
pub struct TokenizerSettings {
    /// `tokenizer_config.json`, with the keys of `special_tokens_map.json` where those count.
    pub values: Value,
    /// `config.json`.
    pub model: Value,
    pub class: TokenizerClass,
    /// The `eos_token` of each of the two files. They can disagree after a fine-tune.
    pub eos_tokens: Vec<String>,
}

impl TokenizerSettings {
    pub fn read(files: &Files) -> Result<Self> {
        let mut values = files.object(TOKENIZER_CONFIG)?;
        let special_tokens_map = files.object(SPECIAL_TOKENS)?;
        let eos_tokens = [&values, &special_tokens_map]
            .into_iter()
            .filter_map(|file| token_spelling(file.get("eos_token")?));
        let eos_tokens = eos_tokens.map(String::from).collect();
        if !values.contains_key(ADDED_TOKENS_KEY) {
            overlay(&mut values, special_tokens_map);
        }
        let values = Value::Object(values);
        let model = Value::Object(files.object(CONFIG)?);
        Ok(Self { class: TokenizerClass::pick(&values, &model), values, model, eos_tokens })
    }

    /// The added tokens by id, if the settings list them. Only without this list do the older files count.
    pub fn added_tokens(&self) -> Option<&Map<String, Value>> {
        self.values[ADDED_TOKENS_KEY].as_object()
    }

    /// The spellings of `bos_token` and the other named tokens, as far as the files give them.
    pub fn named_tokens(&self) -> BTreeMap<String, String> {
        self.named_entries()
            .into_iter()
            .filter_map(|(key, token)| Some((key.into(), token_spelling(token)?.into())))
            .collect()
    }

    /// The class's spellings for the names that the files leave out.
    pub fn default_tokens(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let defaults = STANDARD_NAMES.into_iter().zip(self.class.default_tokens());
        defaults.filter(|(key, token)| !token.is_empty() && self.values.get(key).is_none())
    }

    /// Every token that the files call special. Each is a text, or an object with `content` and flags.
    pub fn special_tokens(&self) -> Vec<&Value> {
        let mut named = self.named_entries();
        named
            .sort_by_key(|(key, _)| STANDARD_NAMES.iter().position(|name| name == key).unwrap_or(usize::MAX));
        let listed = LIST_KEYS.iter().filter_map(|key| self.values[key].as_array()).flatten();
        named.into_iter().map(|(_, token)| token).chain(listed).collect()
    }

    pub fn control_tokens(&self) -> ControlTokenSettings {
        if let Some(spellings) = self.values["chat_control_tokens"].as_array() {
            ControlTokenSettings::Listed(spellings.clone())
        } else if self.values["sanitize_control_tokens"] == true {
            ControlTokenSettings::AllInTemplate
        } else {
            ControlTokenSettings::Unset
        }
    }

    /// Each key that names one token, with its value.
    fn named_entries(&self) -> Vec<(&str, &Value)> {
        let top_level =
            self.values.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("_token"));
        let nested = self.values[LIST_KEYS[1]].as_object().into_iter().flatten();
        let entries = top_level.chain(nested).filter(|(_, token)| token_spelling(token).is_some());
        entries.map(|(key, token)| (key.as_str(), token)).collect()
    }
}

/// The spelling of a token that a config gives as a string, or as an object with `content`.
pub fn token_spelling(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// Writes the keys of `special_tokens_map.json` over the config's. Lists are joined.
fn overlay(values: &mut Map<String, Value>, special_tokens_map: Map<String, Value>) {
    for (key, value) in special_tokens_map {
        match (values.get_mut(&key), value) {
            (Some(Value::Array(list)), Value::Array(more_items)) => list.extend(more_items),
            (_, value) => {
                values.insert(key, value);
            }
        }
    }
}

/// Which further added tokens `transformers` keeps out of a chat's input, by the tokenizer's config.
pub enum ControlTokenSettings {
    Unset,
    /// The spellings in `chat_control_tokens`.
    Listed(Vec<Value>),
    /// Every added token that the template spells, as `sanitize_control_tokens` asks.
    AllInTemplate,
}
