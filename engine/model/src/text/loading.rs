//! Builds a tokenizer from the files of a model's folder.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::parsing::parse;
use super::pieces::{alphabet, pieces};
use super::settings::Settings;
use super::tokenizer::{Facts, contained};
use super::{Tokenizer, conversion, special, splitting};
use crate::files::TOKENIZER;
use crate::{Files, Problem, Result};

/// The usual spellings, for a tokenizer that comes without any config.
const USUAL_NAMES: [(&str, [&str; 2]); 3] = [
    ("bos_token", ["<s>", "<|begin_of_text|>"]),
    ("eos_token", ["</s>", "<|end_of_text|>"]),
    ("unk_token", ["<unk>", "[UNK]"]),
];

/// Llama 2's has 12.
const MAX_GROWTH: usize = 1024;

/// How a tokenizer's settings have changed what its definition says.
#[derive(Debug, Clone, Copy, Default)]
pub struct Amendments {
    /// It splits plain text by other rules.
    pub splitting: bool,
    /// It has other added tokens.
    pub tokens: bool,
}

impl Tokenizer {
    pub(super) fn load(files: &Files, settings: &Settings) -> Result<(Self, Amendments)> {
        let config = &settings.values;
        let (file, source) = conversion::definition(files, config)?;
        let malformed = |cause| Problem::malformed(file, cause);
        let mut inner = contained(|| parse(&source)).map_err(malformed)?;
        if growth(&json!([inner.get_normalizer(), inner.get_pre_tokenizer()])) > MAX_GROWTH {
            let cause =
                format!("its replacements could lengthen a text beyond the limit of {MAX_GROWTH} times");
            return Err(malformed(cause.into()).into());
        }
        // Training settings that a saved tokenizer may still carry would cut prompts silently.
        inner.with_truncation(None).map_err(malformed)?.with_padding(None);
        let is_converted = file != TOKENIZER;
        let mut amendments = Amendments::default();
        // A conversion has already followed the settings.
        if !is_converted {
            amendments.splitting =
                contained(|| splitting::apply_settings(&mut inner, settings)).map_err(malformed)?;
        }
        amendments.tokens = special::add_tokens(&mut inner, settings, files, is_converted)?;

        let mut named = BTreeMap::new();
        if is_converted {
            for (key, spellings) in USUAL_NAMES {
                let spelling = spellings.into_iter().find(|spelling| inner.token_to_id(spelling).is_some());
                named.extend(spelling.map(|spelling| (key.into(), spelling.into())));
            }
        }
        named.extend(settings.named_tokens());
        let decoder = serde_json::to_string(&inner.get_decoder()).unwrap_or_default();
        let (alphabet, strips_first_space) =
            (alphabet(inner.get_model(), &decoder)?, decoder.contains("\"Strip\""));
        let pieces = pieces(&inner, alphabet, &named)?;

        let probe = contained(|| inner.encode("a", true)).map_err(malformed)?;
        let (ids, mask) = (probe.get_ids(), probe.get_special_tokens_mask());
        let before = mask.iter().take_while(|added| **added == 1).count();
        let after = mask[before..].iter().rev().take_while(|added| **added == 1).count();
        let (mut prefix, suffix) = (ids[..before].to_vec(), ids[ids.len() - after..].to_vec());
        if before == 0 && config["add_bos_token"] == true {
            prefix.extend(named.get("bos_token").and_then(|bos| inner.token_to_id(bos)));
        }
        let facts = Facts { alphabet, strips_first_space, pieces, named, prefix, suffix };
        Ok((Self::of_library(inner, facts), amendments))
    }
}

/// How many times as long these steps can make a text: each works on what the one before wrote.
fn growth(steps: &Value) -> usize {
    if let Some(all) =
        steps.as_array().or(steps["normalizers"].as_array()).or(steps["pretokenizers"].as_array())
    {
        return all.iter().map(growth).fold(1, usize::saturating_mul);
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
