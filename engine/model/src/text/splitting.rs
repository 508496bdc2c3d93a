//! Applies the settings that change how `tokenizer.json` splits a text.
//!
//! `transformers` 5 also replaces the file's rules with the defaults of the tokenizer's class. That is not
//! followed: the file has the rules that the model was trained with, and no setting asks for others.

use serde_json::{Value, json};
use tokenizers::{DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Result, Tokenizer};

use super::settings::{TokenizerClass, TokenizerSettings};
use super::{TEKKEN_SPLIT, sentence_piece};

/// `fix_mistral_regex` counts only for a vocabulary that is larger than this.
const MIN_MISTRAL_VOCABULARY: usize = 100_000;

/// Applies the settings, and returns whether that made a change that a GGUF's keys would show. The functions that it
/// calls return the same for their own changes.
pub fn apply_settings(tokenizer: &mut Tokenizer, settings: &TokenizerSettings) -> Result<bool> {
    let is_changed = match settings.class {
        TokenizerClass::Bert => set_bert_options(tokenizer, &settings.values)?,
        TokenizerClass::Llama => set_llama_prefix(tokenizer, &settings.values)?,
        TokenizerClass::Gpt2 | TokenizerClass::Qwen2 | TokenizerClass::XlmRoberta => {
            set_prefix_space(tokenizer, &settings.values)?
        }
        TokenizerClass::Gemma | TokenizerClass::Generic => false,
    };
    Ok(fix_mistral_regex(tokenizer, settings)? || is_changed)
}

fn set_bert_options(tokenizer: &mut Tokenizer, values: &Value) -> Result<bool> {
    let before = json!(tokenizer.get_normalizer());
    if before["type"] != "BertNormalizer" {
        return Ok(false);
    }
    let mut normalizer = before.clone();
    normalizer["lowercase"] = (values["do_lower_case"] != false).into();
    normalizer["handle_chinese_chars"] = (values["tokenize_chinese_chars"] != false).into();
    normalizer["strip_accents"] = values["strip_accents"].as_bool().into();
    let is_changed = normalizer != before;
    if is_changed {
        tokenizer.with_normalizer(Some(deserialize::<NormalizerWrapper>(&normalizer)?))?;
    }
    Ok(is_changed)
}

/// Applies `add_prefix_space` to each step of the pre-tokenizer that can add a space.
fn set_prefix_space(tokenizer: &mut Tokenizer, values: &Value) -> Result<bool> {
    let Some(adds_space) = values["add_prefix_space"].as_bool() else { return Ok(false) };
    let mut pre_tokenizer = json!(tokenizer.get_pre_tokenizer());
    let mut is_changed = false;
    for step in steps(&mut pre_tokenizer) {
        if prefixes_space(step) == Some(!adds_space) {
            is_changed = true;
            if step["type"] == "ByteLevel" {
                step["add_prefix_space"] = adds_space.into();
            } else {
                step["prepend_scheme"] = if adds_space { "always" } else { "never" }.into();
            }
        }
    }
    if is_changed {
        tokenizer.with_pre_tokenizer(Some(deserialize::<PreTokenizerWrapper>(&pre_tokenizer)?));
    }
    Ok(is_changed)
}

/// Applies `add_prefix_space` and `legacy` to a tokenizer like Llama 2's.
fn set_llama_prefix(tokenizer: &mut Tokenizer, values: &Value) -> Result<bool> {
    // Some byte-level tokenizers name this class by mistake.
    if !json!(tokenizer.get_decoder()).to_string().contains("\"ByteFallback\"") {
        return Ok(false);
    }
    let mut rules = [json!(tokenizer.get_normalizer()), json!(tokenizer.get_pre_tokenizer())];
    let file_adds_space = rules.iter_mut().flat_map(steps).any(|step| prefixes_space(step) == Some(true));
    let adds_space = values["add_prefix_space"].as_bool().unwrap_or(file_adds_space);
    let legacy = values["legacy"].as_bool();
    let is_changed = adds_space != file_adds_space;
    if is_changed || (adds_space && legacy.is_some()) {
        let pre_tokenizer = sentence_piece::pre_tokenizer(adds_space, legacy == Some(true));
        tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
        tokenizer.with_pre_tokenizer(Some(deserialize::<PreTokenizerWrapper>(&pre_tokenizer)?));
        tokenizer.with_decoder(Some(deserialize::<DecoderWrapper>(&sentence_piece::decoder(adds_space))?));
    }
    Ok(is_changed)
}

/// Some Mistral models were published with a wrong pattern, which this key replaces. Every `mistral3` model was trained
/// with Tekken's pattern, which `transformers` takes from `tekken.json` where it can, so there the key is on by default.
fn fix_mistral_regex(tokenizer: &mut Tokenizer, settings: &TokenizerSettings) -> Result<bool> {
    let saved_by = settings.model["transformers_version"].as_str().unwrap_or("4.");
    let key = &settings.values["fix_mistral_regex"];
    let is_wanted = match settings.model["model_type"].as_str() {
        Some("mistral") => *key == true,
        Some("mistral3") => *key != false,
        _ => false,
    };
    let applies =
        is_wanted && saved_by.starts_with("4.") && tokenizer.get_vocab_size(false) > MIN_MISTRAL_VOCABULARY;
    if !applies {
        return Ok(false);
    }
    let split = json!({ "type": "Split", "pattern": { "Regex": TEKKEN_SPLIT }, "behavior": "Isolated", "invert": false });
    let before = json!(tokenizer.get_pre_tokenizer());
    let mut pre_tokenizer = before.clone();
    match pre_tokenizer.pointer_mut("/pretokenizers/0") {
        Some(first) => *first = split,
        None => pre_tokenizer = json!({ "type": "Sequence", "pretokenizers": [split, before] }),
    }
    tokenizer.with_pre_tokenizer(Some(deserialize::<PreTokenizerWrapper>(&pre_tokenizer)?));
    Ok(pre_tokenizer != before)
}

/// The steps of a normalizer or a pre-tokenizer, whether it is a sequence or a single one.
fn steps(rule: &mut Value) -> Vec<&mut Value> {
    match ["normalizers", "pretokenizers"].into_iter().find(|key| rule[key].is_array()) {
        Some(key) => rule[key].as_array_mut().into_iter().flatten().collect(),
        None => vec![rule],
    }
}

/// Whether a step puts a space before a text. `None` for a kind of step that cannot.
fn prefixes_space(step: &Value) -> Option<bool> {
    match step["type"].as_str()? {
        "Prepend" => Some(true),
        "ByteLevel" => Some(step["add_prefix_space"] == true),
        "Metaspace" => Some(step["prepend_scheme"] != "never"),
        _ => None,
    }
}

/// Deserializes by way of text, because some of the library's types borrow from their input.
fn deserialize<T: serde::de::DeserializeOwned>(value: &Value) -> Result<T> {
    Ok(serde_json::from_str(&value.to_string())?)
}
