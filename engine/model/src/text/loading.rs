//! Builds a tokenizer from the files of a model's folder.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::parsing::parse;
use super::pieces::{alphabet, pieces};
use super::tokenizer::{Facts, contained};
use super::{Tokenizer, conversion};
use crate::files::{ADDED_TOKENS, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG};
use crate::{Files, Problem, Result};

/// The usual spellings, for a tokenizer that comes without any config.
const USUAL_NAMES: [(&str, [&str; 2]); 3] = [
    ("bos_token", ["<s>", "<|begin_of_text|>"]),
    ("eos_token", ["</s>", "<|end_of_text|>"]),
    ("unk_token", ["<unk>", "[UNK]"]),
];

/// Llama 2's has 12.
const MAX_GROWTH: usize = 1024;

impl Tokenizer {
    pub fn load(files: &Files) -> Result<Self> {
        let config = Value::from(files.object(TOKENIZER_CONFIG)?);
        let (file, source) = conversion::definition(files, &config)?;
        let malformed = |cause| Problem::malformed(file, cause);
        let mut inner = contained(|| parse(&source)).map_err(malformed)?;
        if growth(&json!([inner.get_normalizer(), inner.get_pre_tokenizer()])) > MAX_GROWTH {
            let cause =
                format!("its replacements could lengthen a text beyond the limit of {MAX_GROWTH} times");
            return Err(malformed(cause.into()).into());
        }
        // Training settings that a saved tokenizer may still carry would cut prompts silently.
        inner.with_truncation(None).map_err(malformed)?.with_padding(None);
        add_configured_tokens(&mut inner, &config, files)?;

        let mut named = BTreeMap::new();
        for (key, spellings) in USUAL_NAMES.into_iter().filter(|_| file != TOKENIZER) {
            let spelling = spellings.into_iter().find(|spelling| inner.token_to_id(spelling).is_some());
            named.extend(spelling.map(|spelling| (key.into(), spelling.into())));
        }
        for (key, value) in
            files.object(SPECIAL_TOKENS)?.iter().chain(config.as_object().into_iter().flatten())
        {
            if let (true, Some(token)) =
                (key.ends_with("_token"), value.get("content").unwrap_or(value).as_str())
            {
                named.insert(key.clone(), token.to_owned());
            }
        }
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
        Ok(Self::of_library(inner, Facts { alphabet, strips_first_space, pieces, named, prefix, suffix }))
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

/// `transformers` also honours tokens that only `tokenizer_config.json` or `added_tokens.json` lists.
fn add_configured_tokens(inner: &mut tokenizers::Tokenizer, config: &Value, files: &Files) -> Result<()> {
    let plain = files.object(ADDED_TOKENS)?;
    let plain = plain
        .iter()
        .filter_map(|(text, id)| Some((id.as_u64()?.try_into().ok()?, json!({ "content": text }))));
    let listed = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let listed: BTreeMap<u32, Value> =
        plain.chain(listed.filter_map(|(id, token)| Some((id.parse().ok()?, token.clone())))).collect();
    for (id, token) in listed {
        let Some(content) = token["content"].as_str() else { continue };
        // ChatGLM3's `sop` and `eop`.
        if inner.token_to_id(&format!("<{content}>")) == Some(id) {
            continue;
        }
        if inner.token_to_id(content).is_none() {
            let flag = |key: &str| token[key].as_bool().unwrap_or(false);
            let added =
                AddedToken::from(content, flag("special")).lstrip(flag("lstrip")).rstrip(flag("rstrip"));
            let added = contained(|| inner.add_tokens([added.normalized(flag("normalized"))]));
            added.map_err(|cause| Problem::malformed(TOKENIZER_CONFIG, cause))?;
        }
        if inner.token_to_id(content) != Some(id) {
            let cause = format!("`{content}` has the id {id} here, but another in {TOKENIZER}");
            return Err(Problem::malformed(TOKENIZER_CONFIG, cause).into());
        }
    }
    Ok(())
}
