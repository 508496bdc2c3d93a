//! Converts a tiktoken file, which lists tokens and their ranks, into a `tokenizer.json`.
//!
//! The rule that splits words and the special tokens are in the makers' code, so only families whose code is known
//! are read.

use std::collections::HashMap;

use base64::Engine;
use serde_json::{Value, json};

use super::patterns::LLAMA3_SPLIT;
use super::pieces::byte_level_alphabet;
use super::tokenizer_json::{added_token, derive_merges, post_processor};

const LLAMA3_SPECIAL_COUNT: usize = 256;
/// The first of Llama 3's special tokens. Reserved tokens follow, from number 2 on.
const LLAMA3_TOKENS: [&str; 12] = [
    "<|begin_of_text|>",
    "<|end_of_text|>",
    "<|reserved_special_token_0|>",
    "<|reserved_special_token_1|>",
    "<|finetune_right_pad_id|>",
    "<|step_id|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|python_tag|>",
    "<|image|>",
];

/// Reads each token's rank, with the token spelt in the byte-level alphabet. Returns `None` if this is no tiktoken file.
pub fn parse_ranks(bytes: &[u8]) -> Option<HashMap<String, u32>> {
    let characters: HashMap<u8, char> =
        byte_level_alphabet().into_iter().map(|(character, byte)| (byte, character)).collect();
    let mut ranks = HashMap::new();
    for line in std::str::from_utf8(bytes).ok()?.lines().filter(|line| !line.is_empty()) {
        let (encoded_token, rank) = line.split_once(' ')?;
        let token = base64::engine::general_purpose::STANDARD.decode(encoded_token).ok()?;
        ranks.insert(token.iter().map(|byte| characters[byte]).collect(), rank.parse().ok()?);
    }
    if ranks.is_empty() { None } else { Some(ranks) }
}

/// `config` is `tokenizer_config.json`, which Meta's folders lack.
pub fn convert(ranks: &HashMap<String, u32>, config: &Value) -> Result<Value, String> {
    let special = special_tokens(config, ranks.len() as u32);
    let prefix = prefix_tokens(config, &special)
        .ok_or("only the tiktoken files of Llama 3 and GLM-4 are read without a tokenizer.json")?;
    let added_tokens: Vec<Value> =
        special.iter().map(|(spelling, id)| added_token(*id, spelling, true)).collect();

    let ids: HashMap<&str, u32> = ranks.iter().map(|(token, rank)| (token.as_str(), *rank)).collect();
    let mut by_rank: Vec<&str> = ids.keys().copied().collect();
    by_rank.sort_by_key(|token| ids[token]);
    let merges = derive_merges(by_rank.into_iter(), &ids)?;

    let byte_level =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false });
    let split = json!({ "type": "Split", "pattern": { "Regex": LLAMA3_SPLIT }, "behavior": "Isolated", "invert": false });
    Ok(json!({
        "added_tokens": added_tokens,
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": [split, byte_level] },
        "post_processor": post_processor(&prefix, &[]),
        "decoder": byte_level,
        "model": { "type": "BPE", "ignore_merges": true, "merges": merges, "vocab": ids },
    }))
}

/// The special tokens with their ids, in order: those that the config lists, or else Llama 3's.
fn special_tokens(config: &Value, first_free_id: u32) -> Vec<(String, u32)> {
    let mut tokens = Vec::new();
    for (id, token) in config["added_tokens_decoder"].as_object().into_iter().flatten() {
        if let (Some(spelling), Ok(id)) = (token["content"].as_str(), id.parse()) {
            tokens.push((spelling.to_owned(), id));
        }
    }
    if tokens.is_empty() {
        let reserved = (2..).map(|number| format!("<|reserved_special_token_{number}|>"));
        let spellings =
            LLAMA3_TOKENS.map(String::from).into_iter().chain(reserved).take(LLAMA3_SPECIAL_COUNT);
        tokens = spellings.zip(first_free_id..).collect();
    }
    tokens.sort_by_key(|(_, id)| *id);
    tokens
}

/// The tokens with which every text starts. Returns `None` for a family whose code is not known.
fn prefix_tokens(config: &Value, special: &[(String, u32)]) -> Option<Vec<(&'static str, u32)>> {
    let with_id = |wanted: &'static str| {
        let (_, id) = special.iter().find(|(spelling, _)| spelling == wanted)?;
        Some((wanted, *id))
    };
    if config["tokenizer_class"] == "ChatGLM4Tokenizer" {
        Some(vec![with_id("[gMASK]")?, with_id("<sop>")?])
    } else if config["auto_map"].is_null() {
        Some(vec![with_id(LLAMA3_TOKENS[0])?])
    } else {
        None
    }
}
