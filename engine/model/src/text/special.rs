//! Adds the tokens that a tokenizer's settings list beyond those of `tokenizer.json`.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;
use tokenizers::{AddedToken, Tokenizer};

use super::settings::{TokenizerSettings, token_spelling};
use super::tokenizer::catch_panics;
use crate::files::{ADDED_TOKENS, TOKENIZER, TOKENIZER_CONFIG};
use crate::{Files, Problem, Result};

/// Adds first the tokens that the settings give ids to, and then the remaining special ones. Returns whether the
/// tokenizer has changed. `is_converted` says that the tokenizer comes from a `tokenizer.model`.
pub fn add_tokens(
    tokenizer: &mut Tokenizer,
    settings: &TokenizerSettings,
    files: &Files,
    is_converted: bool,
) -> Result<bool> {
    let has_added_numbered = add_numbered_tokens(tokenizer, settings, files, is_converted)?;
    let unlisted = unlisted_special_tokens(tokenizer, settings);
    let is_changed = has_added_numbered || !unlisted.is_empty();
    add_to_library(tokenizer, unlisted)?;
    Ok(is_changed)
}

/// Adds the tokens that the settings give ids to, and checks that they get those ids. Returns whether any was new.
fn add_numbered_tokens(
    tokenizer: &mut Tokenizer,
    settings: &TokenizerSettings,
    files: &Files,
    is_converted: bool,
) -> Result<bool> {
    let existing_tokens = tokenizer.get_added_tokens_decoder();
    let (file, mut tokens) = match settings.added_tokens() {
        Some(entries) => (TOKENIZER_CONFIG, read_decoder_entries(entries)),
        None => {
            let mut tokens = read_added_tokens_file(files, settings)?;
            // This file has no flags, so for a token that both list, `tokenizer.json` knows better.
            tokens.retain(|id, token| {
                existing_tokens.get(id).is_none_or(|existing| existing.content != token.content)
            });
            (ADDED_TOKENS, tokens)
        }
    };
    tokens.retain(|id, token| tokenizer.token_to_id(&bracketed(token)) != Some(*id));
    if is_converted {
        // The makers' code treats the model's own control pieces as special, whatever its saved settings say.
        for (id, token) in &mut tokens {
            token.special |= existing_tokens.get(id).is_some_and(|existing| existing.special);
        }
    }
    tokens.retain(|id, token| existing_tokens.get(id) != Some(token));

    add_to_library(tokenizer, tokens.values().cloned().collect())?;
    for (id, AddedToken { content, .. }) in &tokens {
        if tokenizer.token_to_id(content) != Some(*id) {
            let cause = format!("`{content}` has the id {id} here, but another in {TOKENIZER}");
            return Err(Problem::malformed(file, cause).into());
        }
    }
    Ok(!tokens.is_empty())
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

/// Reads the `added_tokens_decoder` of `tokenizer_config.json`. Malformed entries are skipped.
fn read_decoder_entries(entries: &serde_json::Map<String, Value>) -> BTreeMap<u32, AddedToken> {
    let mut tokens = BTreeMap::new();
    for (id, entry) in entries {
        if let Ok(id) = id.parse()
            && let Some(token) = read_token(entry, entry["special"] == true)
        {
            tokens.insert(id, token);
        }
    }
    tokens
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

/// Reads a token that a config gives as a string, or as an object with flags.
fn read_token(token: &Value, is_special: bool) -> Option<AddedToken> {
    let added = AddedToken::from(token_spelling(token)?, is_special)
        .single_word(token["single_word"] == true)
        .lstrip(token["lstrip"] == true)
        .rstrip(token["rstrip"] == true)
        .normalized(token["normalized"].as_bool().unwrap_or(!is_special));
    Some(added)
}

/// The token's spelling in angle brackets. ChatGLM3's settings list `sop` and `eop`, which its converted tokenizer
/// already has in this form.
fn bracketed(token: &AddedToken) -> String {
    format!("<{}>", token.content)
}

fn add_to_library(tokenizer: &mut Tokenizer, tokens: Vec<AddedToken>) -> Result<(), Problem> {
    // The library builds its matcher again even for an empty list.
    if !tokens.is_empty() {
        catch_panics(|| tokenizer.add_tokens(tokens))
            .map_err(|cause| Problem::malformed(TOKENIZER_CONFIG, cause))?;
    }
    Ok(())
}
