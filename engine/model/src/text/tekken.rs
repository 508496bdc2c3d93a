//! Converts Mistral's `tekken.json`, which lists tokens by rank, into a `tokenizer.json`.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;

use super::tiktoken::TokenSpeller;
use super::tokenizer_json::{added_token, byte_level_bpe, post_processor};

/// Published files have 1,000.
const MAX_SPECIAL_TOKENS: usize = 1 << 14;
/// Mistral's code starts every text with this token.
const START_TOKEN: &str = "<s>";

#[derive(Deserialize)]
struct TekkenFile {
    config: TekkenConfig,
    vocab: Vec<OrdinaryToken>,
    special_tokens: Option<Vec<SpecialToken>>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    /// The file lists more tokens than the model has. This counts those that it has, the special ones included.
    default_vocab_size: usize,
    default_num_special_tokens: usize,
}

#[derive(Deserialize)]
struct OrdinaryToken {
    /// The bytes, in Base64.
    token_bytes: String,
}

#[derive(Deserialize)]
struct SpecialToken {
    rank: usize,
    token_str: String,
}

/// The special tokens get the first ids, and the ordinary ones follow in the file's order.
pub fn convert(bytes: &[u8]) -> Result<Value, String> {
    let file: TekkenFile =
        serde_json::from_slice(bytes).map_err(|cause| format!("{:.200}", cause.to_string()))?;
    let listed = file.special_tokens.ok_or("this old form leaves its special tokens to Mistral's code")?;
    let special = special_spellings(listed, file.config.default_num_special_tokens)?;
    let start_id =
        special.iter().position(|spelling| spelling == START_TOKEN).ok_or("it has no token `<s>`")?;

    let speller = TokenSpeller::new();
    let mut ordinary = Vec::new();
    for token in file.vocab.iter().take(file.config.default_vocab_size.saturating_sub(special.len())) {
        ordinary.push(speller.spell(&token.token_bytes).ok_or("a token's bytes are not in Base64")?);
    }
    let ids: HashMap<&str, u32> = special.iter().chain(&ordinary).map(String::as_str).zip(0..).collect();
    if ids.len() != special.len() + ordinary.len() {
        return Err("it lists a token twice".into());
    }
    let ordinary_ids = ordinary.iter().map(|token| (token.as_str(), ids[token.as_str()])).collect();

    let mut tokenizer = byte_level_bpe(&ordinary_ids, &file.config.pattern)?;
    // The library keeps the low ids of added tokens only if the vocabulary has them too.
    for (id, spelling) in special.iter().enumerate() {
        tokenizer["model"]["vocab"][spelling] = id.into();
    }
    tokenizer["added_tokens"] =
        (0..).zip(&special).map(|(id, spelling)| added_token(id, spelling, true)).collect();
    tokenizer["post_processor"] = post_processor(&[(START_TOKEN, start_id as u32)], &[]);
    Ok(tokenizer)
}

/// The spellings of all `count` special tokens, by id. Those that the file does not list are named by their ids.
fn special_spellings(listed: Vec<SpecialToken>, count: usize) -> Result<Vec<String>, String> {
    if count > MAX_SPECIAL_TOKENS {
        return Err(format!("it has more special tokens than the limit of {MAX_SPECIAL_TOKENS}"));
    }
    let mut spellings: Vec<String> = (0..count).map(|id| format!("<SPECIAL_{id}>")).collect();
    for SpecialToken { rank, token_str } in listed {
        let spelling =
            spellings.get_mut(rank).ok_or(format!("the special token {rank} is not among its {count}"))?;
        *spelling = token_str;
    }
    Ok(spellings)
}
