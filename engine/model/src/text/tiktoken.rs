//! A tiktoken file: tokens and their ranks. The rule that splits words, and the special tokens, are in
//! the makers' code, so only the families whose code is known are read.

use std::collections::HashMap;

use base64::Engine;
use serde_json::{Value, json};

use super::LLAMA3_SPLIT;
use super::conversion::{added, merges, template};
use super::pieces::byte_level_alphabet;

const LLAMA3_SPECIAL_COUNT: usize = 256;
/// Reserved tokens follow, from number 2 on.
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

/// `None` if this is no tiktoken file.
pub fn ranks(bytes: &[u8]) -> Option<HashMap<String, u32>> {
    let letters: HashMap<u8, char> =
        byte_level_alphabet().into_iter().map(|(letter, byte)| (byte, letter)).collect();
    let lines = std::str::from_utf8(bytes).ok()?.lines().filter(|line| !line.is_empty()).map(|line| {
        let (token, rank) = line.split_once(' ')?;
        let token = base64::engine::general_purpose::STANDARD.decode(token).ok()?;
        Some((token.iter().map(|byte| letters[byte]).collect(), rank.parse().ok()?))
    });
    lines.collect::<Option<HashMap<_, _>>>().filter(|ranks| !ranks.is_empty())
}

/// `config` is `tokenizer_config.json`, which Meta's folders lack.
pub fn definition(ranks: &HashMap<String, u32>, config: &Value) -> Result<Value, String> {
    let listed = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let listed =
        listed.filter_map(|(id, token)| Some((token["content"].as_str()?.to_owned(), id.parse().ok()?)));
    let mut special: Vec<(String, u32)> = listed.collect();
    if special.is_empty() {
        let reserved = (2..).map(|number| format!("<|reserved_special_token_{number}|>"));
        let names = LLAMA3_TOKENS.map(String::from).into_iter().chain(reserved).take(LLAMA3_SPECIAL_COUNT);
        special = names.zip(ranks.len() as u32..).collect();
    }
    special.sort_by_key(|(_, id)| *id);
    let find = |name: &'static str| special.iter().find(|(text, _)| text == name).map(|(_, id)| (name, *id));
    let prefix = match config["tokenizer_class"].as_str() {
        Some("ChatGLM4Tokenizer") => [find("[gMASK]"), find("<sop>")].into_iter().collect(),
        _ => find(LLAMA3_TOKENS[0]).filter(|_| config["auto_map"].is_null()).map(|bos| vec![bos]),
    };
    let prefix: Vec<_> =
        prefix.ok_or("only the tiktoken files of Llama 3 and GLM-4 are read without a tokenizer.json")?;
    let ids: HashMap<&str, u32> = ranks.iter().map(|(token, rank)| (token.as_str(), *rank)).collect();
    let mut by_rank: Vec<&str> = ids.keys().copied().collect();
    by_rank.sort_by_key(|token| ids[token]);
    let bytes =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false });
    let split = json!({ "type": "Split", "pattern": { "Regex": LLAMA3_SPLIT }, "behavior": "Isolated", "invert": false });
    Ok(json!({
        "added_tokens": special.iter().map(|(text, id)| added(*id, text, true)).collect::<Vec<_>>(),
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": [split, bytes] },
        "post_processor": template(&prefix, &[]),
        "decoder": bytes,
        "model": { "type": "BPE", "ignore_merges": true, "merges": merges(by_rank.into_iter(), &ids)?, "vocab": ids },
    }))
}
