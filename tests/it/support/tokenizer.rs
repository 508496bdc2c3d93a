//! The tiny checkpoints' tokenizer: a byte's id is its value, and a few more tokens follow.

use std::collections::BTreeMap;

use super::{Value, json};

/// `?` and a newline, as one token.
pub const QUESTION_NEWLINE: u32 = 256;
pub const BOS: u32 = 259;
pub const EOS: u32 = 260;
/// A second end token, which only generation_config.json names as such.
pub const END_OF_TURN: u32 = 261;
/// Added, but not special.
pub const THINK: u32 = 262;
/// The embedding has a row for it, but the tokenizer no token.
pub const FILLER: u32 = 280;

pub const TEMPLATE: &str = "{{ bos_token }}{% for message in messages %}{{ message.role }}={{ message.content }};\
    {% endfor %}{% if add_generation_prompt %}:{% endif %}";

pub fn files() -> BTreeMap<String, String> {
    let mut unprintable = '\u{100}'..;
    let bytes = (0..=255u8).map(|byte| match byte {
        33..=126 | 161..=172 | 174..=255 => char::from(byte).to_string(),
        _ => unprintable.next().unwrap().to_string(),
    });
    let merges = [["?", "Ċ"], ["t", "h"], ["th", "e"]];
    let level =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true });
    let mut tokenizer = definition(bytes.chain(merges.map(|pair| pair.concat())).collect(), &merges);
    (tokenizer["pre_tokenizer"], tokenizer["decoder"]) = (level.clone(), level);
    let config =
        json!({ "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": true, "chat_template": TEMPLATE });
    let files = [
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", config),
        ("generation_config.json", json!({ "eos_token_id": [EOS, END_OF_TURN] })),
    ];
    files.into_iter().map(|(name, value)| (name.into(), value.to_string())).collect()
}

/// The same ids for the added tokens, in the manner of Llama 2.
pub fn sentence_piece() -> Value {
    let bytes = (0..=255u8).map(|byte| format!("<0x{byte:02X}>"));
    let mut tokenizer = definition(bytes.chain(["▁", "a", "▁a"].map(String::from)).collect(), &[["▁", "a"]]);
    let replace = |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    tokenizer["model"]["byte_fallback"] = true.into();
    tokenizer["normalizer"] = json!({ "type": "Sequence", "normalizers": [{ "type": "Prepend", "prepend": "▁" }, replace(" ", "▁")] });
    tokenizer["decoder"] = json!({ "type": "Sequence", "decoders": [
        replace("▁", " "), { "type": "ByteFallback" }, { "type": "Fuse" },
        { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
    ] });
    tokenizer
}

fn definition(tokens: Vec<String>, merges: &[[&str; 2]]) -> Value {
    let added =
        [(BOS, "<s>"), (EOS, "</s>"), (END_OF_TURN, "<|turn|>"), (THINK, "<think>")].map(|(id, content)| {
            json!({
                "id": id, "content": content, "special": id != THINK,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        });
    let vocabulary: BTreeMap<String, u32> = tokens.into_iter().zip(0..).collect();
    json!({
        "version": "1.0", "added_tokens": added,
        "model": { "type": "BPE", "vocab": vocabulary, "merges": merges },
    })
}
