//! Builds a tokenizer from the files of a model's folder.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::conversion::{TokenizerSource, read_or_convert};
use super::parsing::parse;
use super::pieces::{detect_alphabet, read_pieces};
use super::settings::{TokenizerClass, TokenizerSettings};
use super::tokenizer::{Tokenizer, TokenizerBackend, catch_panics};
use super::{special, splitting};
use crate::files::TOKENIZER;
use crate::{Files, Problem, Result};

/// The usual spellings, for a tokenizer that comes without any config.
const COMMON_SPELLINGS: [(&str, [&str; 2]); 3] = [
    ("bos_token", ["<s>", "<|begin_of_text|>"]),
    ("eos_token", ["</s>", "<|end_of_text|>"]),
    ("unk_token", ["<unk>", "[UNK]"]),
];

/// The limit for how many times as long a tokenizer's rules can make a text. For Llama 2's it is 12.
const MAX_GROWTH: usize = 1024;

/// How a tokenizer's settings have changed what its `tokenizer.json` says.
#[derive(Debug, Clone, Copy, Default)]
pub struct TokenizerAmendments {
    /// Whether the tokenizer splits plain text by other rules.
    pub splitting: bool,
    /// Whether the tokenizer has other added tokens.
    pub tokens: bool,
}

impl Tokenizer {
    pub(super) fn load(files: &Files, settings: &TokenizerSettings) -> Result<(Self, TokenizerAmendments)> {
        let TokenizerSource { file, json } = read_or_convert(files, &settings.values)?;
        let malformed = |cause| Problem::malformed(file, cause);
        let mut library = parse_checked(&json).map_err(malformed)?;

        let is_converted = file != TOKENIZER;
        let mut amendments = TokenizerAmendments::default();
        // A conversion has already followed the settings.
        if !is_converted {
            amendments.splitting =
                catch_panics(|| splitting::apply_settings(&mut library, settings)).map_err(malformed)?;
        }
        amendments.tokens = special::add_tokens(&mut library, settings, files, is_converted)?;

        let mut named = if is_converted { guess_named_tokens(&library) } else { BTreeMap::new() };
        named.extend(settings.named_tokens());
        let decoder_json = serde_json::to_string(&library.get_decoder()).unwrap_or_default();
        let alphabet = detect_alphabet(library.get_model(), &decoder_json)?;
        let pieces = read_pieces(&library, alphabet, &named)?;

        let Affixes { mut prefix, suffix } = find_affixes(&library).map_err(malformed)?;
        let bos = named.get("bos_token").and_then(|spelling| library.token_to_id(spelling));
        if prefix.is_empty() && settings.values["add_bos_token"] == true {
            prefix.extend(bos);
        }
        // The tokenizers of Gemma 4's tuned models add no BOS.
        let required_bos = if settings.class == TokenizerClass::Gemma { bos } else { None };
        let tokenizer = Self {
            backend: TokenizerBackend::Library(library.into()),
            alphabet,
            strips_first_space: decoder_json.contains("\"Strip\""),
            pieces,
            named,
            prefix,
            suffix,
            required_bos,
        };
        Ok((tokenizer, amendments))
    }
}

/// Parses a `tokenizer.json`, and makes sure that it neither inflates nor cuts a text.
fn parse_checked(source: &str) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut library = catch_panics(|| parse(source))?;
    if max_growth(&json!([library.get_normalizer(), library.get_pre_tokenizer()])) > MAX_GROWTH {
        return Err(
            format!("its replacements could lengthen a text beyond the limit of {MAX_GROWTH} times").into()
        );
    }
    // A saved tokenizer may still carry these settings from training. They would silently change prompts.
    library.with_truncation(None)?.with_padding(None);
    Ok(library)
}

fn guess_named_tokens(library: &tokenizers::Tokenizer) -> BTreeMap<String, String> {
    let mut named = BTreeMap::new();
    for (name, spellings) in COMMON_SPELLINGS {
        if let Some(spelling) = spellings.into_iter().find(|spelling| library.token_to_id(spelling).is_some())
        {
            named.insert(name.into(), spelling.into());
        }
    }
    named
}

/// The special tokens that a tokenizer's post-processor puts around every text.
struct Affixes {
    prefix: Vec<u32>,
    suffix: Vec<u32>,
}

/// Finds the prefix and the suffix by encoding a sample text.
fn find_affixes(library: &tokenizers::Tokenizer) -> tokenizers::Result<Affixes> {
    let sample = catch_panics(|| library.encode("a", true))?;
    let ids = sample.get_ids();
    let special_mask = sample.get_special_tokens_mask();
    let prefix_length = special_mask.iter().take_while(|flag| **flag == 1).count();
    let suffix_length = special_mask[prefix_length..].iter().rev().take_while(|flag| **flag == 1).count();
    Ok(Affixes { prefix: ids[..prefix_length].to_vec(), suffix: ids[ids.len() - suffix_length..].to_vec() })
}

/// How many times as long these steps can make a text. The factors multiply, as each step works on the output of
/// the one before.
fn max_growth(steps: &Value) -> usize {
    if let Some(sequence) =
        steps.as_array().or(steps["normalizers"].as_array()).or(steps["pretokenizers"].as_array())
    {
        return sequence.iter().map(max_growth).fold(1, usize::saturating_mul);
    }
    let length = |text: &Value| text.as_str().map_or(0, str::len);
    match steps["type"].as_str() {
        Some("Replace") => {
            length(&steps["content"]).div_ceil(length(&steps["pattern"]["String"]).max(1)).max(1)
        }
        Some("Prepend") => 1 + length(&steps["prepend"]),
        Some("ByteLevel" | "Metaspace" | "Precompiled") => 2,
        _ => 1,
    }
}
