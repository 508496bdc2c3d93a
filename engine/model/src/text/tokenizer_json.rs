//! Builds the parts of a `tokenizer.json` that the conversions share.

use std::collections::HashMap;

use serde_json::{Value, json};

/// Longer tokens get no merges, since in real vocabularies no merge makes one.
const MAX_MERGED_TOKEN_BYTES: usize = 512;
/// The limit for all merges together, each counted with its overhead. Llama 3's merges come to a sixth of this.
const MAX_MERGES_BYTES: usize = 64 << 20;
const MERGE_OVERHEAD_BYTES: usize = 32;

/// Lists every way to make each token from two others. `tokens` must come in the order in which they are merged.
pub fn derive_merges<'a>(
    tokens: impl Iterator<Item = &'a str>,
    ids: &HashMap<&str, u32>,
) -> Result<Vec<(&'a str, &'a str)>, String> {
    let mut merges = Vec::new();
    let mut total_bytes = 0;
    for token in tokens.filter(|token| token.len() <= MAX_MERGED_TOKEN_BYTES) {
        let splits = token.char_indices().skip(1).map(|(offset, _)| token.split_at(offset));
        let mut splits: Vec<_> =
            splits.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)).collect();
        splits.sort_by_key(|(left, right)| (ids[left], ids[right]));
        total_bytes += splits.len() * (MERGE_OVERHEAD_BYTES + token.len());
        if total_bytes > MAX_MERGES_BYTES {
            return Err("its tokens have more merges than the limit of 64 MiB".into());
        }
        merges.extend(splits);
    }
    Ok(merges)
}

/// A tokenizer that splits a text into words by `pattern`, and merges each word's bytes in the order of `ids`. It has
/// no added tokens yet.
pub fn byte_level_bpe(ids: &HashMap<&str, u32>, pattern: &str) -> Result<Value, String> {
    let mut by_rank: Vec<&str> = ids.keys().copied().collect();
    by_rank.sort_by_key(|token| ids[token]);
    let merges = derive_merges(by_rank.into_iter(), ids)?;

    let byte_level =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false });
    let split =
        json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    Ok(json!({
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": [split, byte_level] },
        "decoder": byte_level,
        "model": { "type": "BPE", "ignore_merges": true, "merges": merges, "vocab": ids },
    }))
}

/// An entry of `added_tokens`: a token that is matched whole, before the text is split.
pub fn added_token(id: u32, spelling: &str, is_special: bool) -> Value {
    json!({
        "id": id, "content": spelling, "special": is_special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

/// A post-processor that puts tokens around every text. Each is given by its spelling and its id.
pub fn post_processor(prefix: &[(&str, u32)], suffix: &[(&str, u32)]) -> Value {
    let token_step =
        |(spelling, _): &(&str, u32)| json!({ "SpecialToken": { "id": spelling, "type_id": 0 } });
    let mut steps: Vec<Value> = prefix.iter().map(token_step).collect();
    steps.push(json!({ "Sequence": { "id": "A", "type_id": 0 } }));
    steps.extend(suffix.iter().map(token_step));

    let mut special_tokens = json!({});
    for (spelling, id) in prefix.iter().chain(suffix) {
        special_tokens[spelling] = json!({ "id": spelling, "ids": [id], "tokens": [spelling] });
    }
    json!({ "type": "TemplateProcessing", "single": steps, "pair": steps, "special_tokens": special_tokens })
}
