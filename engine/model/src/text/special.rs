//! Adds the tokens that a tokenizer's settings list beyond those of `tokenizer.json`.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;
use tokenizers::{AddedToken, Tokenizer};

use super::settings::{TokenizerSettings, token_spelling};
use super::tokenizer::catch_panics;
use crate::files::{ADDED_TOKENS, TOKENIZER, TOKENIZER_CONFIG};
use crate::{Files, Problem, Result};

/// Adds first the tokens that the settings give ids to, and then the remaining special ones. Returns whether the
/// tokenizer has changed. `is_converted` says that it comes from a `tokenizer.model`.
pub fn add_tokens(
    tokenizer: &mut Tokenizer,
    settings: &TokenizerSettings,
    files: &Files,
    is_converted: bool,
) -> Result<bool> {
    let existing_tokens = tokenizer.get_added_tokens_decoder();
    let (file, mut numbered) = match settings.added_tokens() {
        Some(listed) => (TOKENIZER_CONFIG, read_decoder_entries(listed)),
        None => {
            let mut numbered = read_added_tokens_file(files, settings)?;
            // This file has no flags, so `tokenizer.json` knows better.
            numbered.retain(|id, token| {
                existing_tokens.get(id).is_none_or(|existing| existing.content != token.content)
            });
            (ADDED_TOKENS, numbered)
        }
    };
    // ChatGLM3's `sop` and `eop` are there already, with brackets.
    numbered.retain(|id, token| tokenizer.token_to_id(&bracketed(token)) != Some(*id));
    if is_converted {
        // The makers' code treats these as special, whatever its saved settings say.
        for (id, token) in &mut numbered {
            token.special |= existing_tokens.get(id).is_some_and(|existing| existing.special);
        }
    }
    numbered.retain(|id, token| existing_tokens.get(id) != Some(token));
    add(tokenizer, numbered.values().cloned().collect())?;
    for (id, AddedToken { content, .. }) in &numbered {
        if tokenizer.token_to_id(content) != Some(*id) {
            let cause = format!("`{content}` has the id {id} here, but another in {TOKENIZER}");
            return Err(Problem::malformed(file, cause).into());
        }
    }

    let unlisted = unlisted_special_tokens(tokenizer, settings);
    let is_changed = !numbered.is_empty() || !unlisted.is_empty();
    add(tokenizer, unlisted)?;
    Ok(is_changed)
}

/// The special tokens that are not yet matched whole. One that the vocabulary lacks gets the next id.
fn unlisted_special_tokens(tokenizer: &Tokenizer, settings: &TokenizerSettings) -> Vec<AddedToken> {
    let added = tokenizer.get_added_tokens_decoder();
    let mut known: HashSet<String> = added.values().map(|token| token.content.clone()).collect();
    let configured = settings.special_tokens().into_iter().filter_map(|token| read_token(token, true));
    let defaults = settings.default_tokens().filter(|(_, token)| tokenizer.token_to_id(token).is_some());
    let defaults = defaults.map(|(_, token)| AddedToken::from(token, true));
    let mut unlisted = Vec::new();
    for token in configured.chain(defaults) {
        if token.content.is_empty() || known.contains(&bracketed(&token)) {
            continue;
        }
        if known.insert(token.content.clone()) {
            unlisted.push(token);
        }
    }
    unlisted
}

/// Reads the `added_tokens_decoder` of `tokenizer_config.json`.
fn read_decoder_entries(listed: &serde_json::Map<String, Value>) -> BTreeMap<u32, AddedToken> {
    let numbered = listed
        .iter()
        .filter_map(|(id, token)| Some((id.parse().ok()?, read_token(token, token["special"] == true)?)));
    numbered.collect()
}

/// Reads `added_tokens.json`, which older tokenizers have.
fn read_added_tokens_file(files: &Files, settings: &TokenizerSettings) -> Result<BTreeMap<u32, AddedToken>> {
    let special: HashSet<&str> = settings.special_tokens().into_iter().filter_map(token_spelling).collect();
    let numbered = files.object(ADDED_TOKENS)?.into_iter().filter_map(|(text, id)| {
        let is_special = special.contains(text.as_str());
        Some((u32::try_from(id.as_u64()?).ok()?, AddedToken::from(text, is_special)))
    });
    Ok(numbered.collect())
}

fn read_token(token: &Value, is_special: bool) -> Option<AddedToken> {
    let added = AddedToken::from(token_spelling(token)?, is_special)
        .single_word(token["single_word"] == true)
        .lstrip(token["lstrip"] == true)
        .rstrip(token["rstrip"] == true)
        .normalized(token["normalized"].as_bool().unwrap_or(!is_special));
    Some(added)
}

/// ChatGLM3's `sop` and `eop` are in the tokenizer under this spelling.
fn bracketed(token: &AddedToken) -> String {
    format!("<{}>", token.content)
}

fn add(tokenizer: &mut Tokenizer, tokens: Vec<AddedToken>) -> Result<(), Problem> {
    // The library builds its matcher again even for an empty list.
    if !tokens.is_empty() {
        catch_panics(|| tokenizer.add_tokens(tokens))
            .map_err(|cause| Problem::malformed(TOKENIZER_CONFIG, cause))?;
    }
    Ok(())
}
