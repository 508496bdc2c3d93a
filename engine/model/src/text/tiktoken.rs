//! Converts a tiktoken file, which lists tokens and their ranks, into a `tokenizer.json`.
//!
//! The rule that splits words and the special tokens are in the makers' code, so only families whose code is known
//! are read.

use std::collections::HashMap;

use base64::Engine;
use serde_json::Value;

use super::patterns::{KIMI_SPLIT, LLAMA3_SPLIT};
use super::pieces::byte_level_alphabet;
use super::tokenizer_json::{added_token, byte_level_bpe, post_processor};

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

/// What Kimi's `tokenizer_config.json` names as its code.
const KIMI_CLASS: &str = "tokenization_kimi.TikTokenTokenizer";
const KIMI_ADDED_COUNT: u32 = 256;

/// What the makers' code adds to the ranks.
struct Conventions {
    /// The regular expression that splits a text into words.
    split: &'static str,
    /// The entries of `added_tokens`, in the order of their ids.
    added_tokens: Vec<Value>,
    /// The tokens with which every text starts.
    prefix: Vec<(&'static str, u32)>,
}

/// Spells tokens in the byte-level alphabet.
pub struct TokenSpeller {
    characters: HashMap<u8, char>,
}

impl TokenSpeller {
    pub fn new() -> Self {
        Self {
            characters: byte_level_alphabet()
                .into_iter()
                .map(|(character, byte)| (byte, character))
                .collect(),
        }
    }

    /// `encoded` has the token's bytes in Base64. Returns `None` if it is something else.
    pub fn spell(&self, encoded: &str) -> Option<String> {
        let bytes = base64::engine::general_purpose::STANDARD.decode(encoded).ok()?;
        Some(bytes.iter().map(|byte| self.characters[byte]).collect())
    }
}

/// Reads each token's rank, with the token spelt in the byte-level alphabet. Returns `None` if this is no tiktoken file.
pub fn parse_ranks(bytes: &[u8]) -> Option<HashMap<String, u32>> {
    let speller = TokenSpeller::new();
    let mut ranks = HashMap::new();
    for line in std::str::from_utf8(bytes).ok()?.lines().filter(|line| !line.is_empty()) {
        let (encoded_token, rank) = line.split_once(' ')?;
        ranks.insert(speller.spell(encoded_token)?, rank.parse().ok()?);
    }
    if ranks.is_empty() { None } else { Some(ranks) }
}

/// `config` is `tokenizer_config.json`, which Meta's folders lack.
pub fn convert(ranks: &HashMap<String, u32>, config: &Value) -> Result<Value, String> {
    let first_free_id = ranks.len() as u32;
    let conventions = if is_kimi(config) {
        kimi_conventions(config, first_free_id)
    } else {
        llama3_conventions(config, first_free_id).ok_or(
            "only the tiktoken files of Llama 3, GLM-4 and Kimi K2 are read without a tokenizer.json",
        )?
    };

    let ids: HashMap<&str, u32> = ranks.iter().map(|(token, rank)| (token.as_str(), *rank)).collect();
    let mut tokenizer = byte_level_bpe(&ids, conventions.split)?;
    tokenizer["added_tokens"] = conventions.added_tokens.into();
    tokenizer["post_processor"] = post_processor(&conventions.prefix, &[]);
    Ok(tokenizer)
}

fn is_kimi(config: &Value) -> bool {
    // A fine-tune puts the original's repository before the class.
    config["auto_map"]["AutoTokenizer"][0].as_str().is_some_and(|class| class.ends_with(KIMI_CLASS))
}

/// Kimi's config names only some of its added tokens, and the code calls the others by their ids.
fn kimi_conventions(config: &Value, first_free_id: u32) -> Conventions {
    let mut added_tokens = Vec::new();
    for id in first_free_id..first_free_id + KIMI_ADDED_COUNT {
        let entry = &config["added_tokens_decoder"][id.to_string()];
        added_tokens.push(match entry["content"].as_str() {
            Some(spelling) => added_token(id, spelling, entry["special"] == true),
            None => added_token(id, &format!("<|reserved_token_{id}|>"), true),
        });
    }
    Conventions { split: KIMI_SPLIT, added_tokens, prefix: Vec::new() }
}

/// GLM-4 follows Llama 3 but for its prefix. Returns `None` for a family whose code is not known.
fn llama3_conventions(config: &Value, first_free_id: u32) -> Option<Conventions> {
    let special = special_tokens(config, first_free_id);
    Some(Conventions {
        split: LLAMA3_SPLIT,
        added_tokens: special.iter().map(|(spelling, id)| added_token(*id, spelling, true)).collect(),
        prefix: prefix_tokens(config, &special)?,
    })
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
