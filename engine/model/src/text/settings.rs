//! A tokenizer's settings, gathered from its files as `transformers` gathers them.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::files::{CONFIG, SPECIAL_TOKENS, TOKENIZER_CONFIG};
use crate::{Files, Result};

const ADDED_TOKENS_KEY: &str = "added_tokens_decoder";
/// The keys that list special tokens without a name. The second may also be a map of named ones.
const LISTS: [&str; 2] = ["additional_special_tokens", "extra_special_tokens"];
/// In the order in which `transformers` gives ids to those that the vocabulary lacks.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// The class that `AutoTokenizer` picks. It decides which keys count, and what they are if left out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Bert,
    Gemma,
    Gpt2,
    Llama,
    Qwen2,
    XlmRoberta,
    /// It takes `tokenizer.json` as it is.
    Generic,
}

impl Class {
    fn pick(tokenizer_config: &Value, model_config: &Value) -> Self {
        let declared =
            tokenizer_config["tokenizer_class"].as_str().or(model_config["tokenizer_class"].as_str());
        let model_type = model_config["model_type"].as_str().unwrap_or_default();
        match (model_type, declared) {
            // For these families `transformers` overrules the class that the files name.
            ("mistral" | "mixtral" | "granite" | "granitemoe" | "glm" | "glm4" | "phi3", _) => Self::Generic,
            ("qwen2", _) => Self::Qwen2,
            (_, Some(name)) => Self::named(name),
            ("bert", None) => Self::Bert,
            ("gemma2" | "gemma3" | "gemma3_text", None) => Self::Gemma,
            ("gpt2", None) => Self::Gpt2,
            ("qwen3" | "qwen3_moe", None) => Self::Qwen2,
            ("xlm-roberta", None) => Self::XlmRoberta,
            (_, None) => Self::Generic,
        }
    }

    fn named(name: &str) -> Self {
        match name.trim_end_matches("Fast").trim_end_matches("Tokenizer") {
            "Bert" | "DistilBert" | "Electra" => Self::Bert,
            "Gemma" => Self::Gemma,
            "GPT2" => Self::Gpt2,
            "Llama" => Self::Llama,
            "Qwen2" => Self::Qwen2,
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

pub struct Settings {
    /// `tokenizer_config.json`, with the keys of `special_tokens_map.json` where those count.
    pub values: Value,
    /// `config.json`.
    pub model: Value,
    pub class: Class,
    /// The `eos_token` of each of the two files. They can disagree after a fine-tune.
    pub eos_tokens: Vec<String>,
}

impl Settings {
    pub fn read(files: &Files) -> Result<Self> {
        let mut values = files.object(TOKENIZER_CONFIG)?;
        let older = files.object(SPECIAL_TOKENS)?;
        let eos_tokens = [&values, &older].into_iter().filter_map(|file| spelling(file.get("eos_token")?));
        let eos_tokens = eos_tokens.map(String::from).collect();
        if !values.contains_key(ADDED_TOKENS_KEY) {
            overlay(&mut values, older);
        }
        let values = Value::Object(values);
        let model = Value::Object(files.object(CONFIG)?);
        Ok(Self { class: Class::pick(&values, &model), values, model, eos_tokens })
    }

    /// The added tokens by id, if the settings list them. Only without this list do the older files count.
    pub fn added_tokens(&self) -> Option<&Map<String, Value>> {
        self.values[ADDED_TOKENS_KEY].as_object()
    }

    /// The spellings of `bos_token` and its kin, as far as the files give them.
    pub fn named_tokens(&self) -> BTreeMap<String, String> {
        self.named_entries()
            .into_iter()
            .filter_map(|(key, token)| Some((key.into(), spelling(token)?.into())))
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
        let listed = LISTS.iter().filter_map(|key| self.values[key].as_array()).flatten();
        named.into_iter().map(|(_, token)| token).chain(listed).collect()
    }

    fn named_entries(&self) -> Vec<(&str, &Value)> {
        let top = self.values.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("_token"));
        let nested = self.values[LISTS[1]].as_object().into_iter().flatten();
        let all = top.chain(nested).filter(|(_, token)| spelling(token).is_some());
        all.map(|(key, token)| (key.as_str(), token)).collect()
    }
}

pub fn spelling(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

fn overlay(values: &mut Map<String, Value>, older: Map<String, Value>) {
    for (key, value) in older {
        match (values.get_mut(&key), value) {
            (Some(Value::Array(list)), Value::Array(more)) => list.extend(more),
            (_, value) => {
                values.insert(key, value);
            }
        }
    }
}
