//! A `tokenizer.json` for a checkpoint that has its tokenizer in another form.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{sentence_piece, tiktoken};
use crate::files::{TOKENIZER, TOKENIZER_MODELS, read_limited};
use crate::{Files, Problem, Result};

/// The largest have under 6 MiB. A token takes far more memory than it takes in the file.
const MAX_BYTES: u64 = 16 << 20;
/// Longer tokens come from no merge in any real vocabulary.
const MAX_MERGED_BYTES: usize = 512;
/// Of all merges, each counted with its overhead. Llama 3's come to a sixth of this.
const MAX_MERGES_BYTES: usize = 64 << 20;

/// The definition, with the name of the file that it comes from.
pub fn definition(files: &Files, config: &Value) -> Result<(&'static str, String)> {
    let other = TOKENIZER_MODELS
        .into_iter()
        .find(|name| files.0.contains_key(*name) && !files.0.contains_key(TOKENIZER));
    let Some(name) = other else {
        files.path(TOKENIZER)?;
        return Ok((TOKENIZER, files.text(TOKENIZER)?.unwrap_or_default()));
    };
    let bytes = read_limited(files.path(name)?, name, MAX_BYTES)?;
    let definition = match tiktoken::ranks(&bytes) {
        Some(ranks) => tiktoken::definition(&ranks, config),
        None => sentence_piece::definition(&bytes, config),
    };
    let hint = "add a tokenizer.json: `save_pretrained` of a tokenizer in transformers writes one";
    Ok((name, definition.map_err(|cause| Problem::new(format!("{name}: {cause}"), hint))?.to_string()))
}

/// Every way to make each token of two others. `tokens` come in the order in which they are merged.
pub fn merges<'a>(
    tokens: impl Iterator<Item = &'a str>,
    ids: &HashMap<&str, u32>,
) -> Result<Vec<(&'a str, &'a str)>, String> {
    let all = tokens.filter(|token| token.len() <= MAX_MERGED_BYTES).flat_map(|token| {
        let splits = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        let mut splits: Vec<_> = splits.filter(|(a, b)| ids.contains_key(a) && ids.contains_key(b)).collect();
        splits.sort_by_key(|(a, b)| (ids[a], ids[b]));
        splits
    });
    let mut bytes = 0;
    let limited = all.map(|(a, b)| {
        bytes += 32 + a.len() + b.len();
        (bytes <= MAX_MERGES_BYTES).then_some((a, b))
    });
    limited.collect::<Option<_>>().ok_or("its tokens have more merges than the limit of 64 MiB".into())
}

/// A token that is matched whole, before the text is split.
pub fn added(id: u32, text: &str, special: bool) -> Value {
    json!({
        "id": id, "content": text, "special": special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

/// Puts these tokens around every text.
pub fn template(before: &[(&str, u32)], after: &[(&str, u32)]) -> Value {
    let step = |(text, _): &(&str, u32)| json!({ "SpecialToken": { "id": text, "type_id": 0 } });
    let text = json!({ "Sequence": { "id": "A", "type_id": 0 } });
    let steps: Vec<Value> = before.iter().map(step).chain([text]).chain(after.iter().map(step)).collect();
    let tokens = before
        .iter()
        .chain(after)
        .map(|(text, id)| (*text, json!({ "id": text, "ids": [id], "tokens": [text] })));
    json!({ "type": "TemplateProcessing", "single": steps, "pair": steps, "special_tokens": tokens.collect::<Value>() })
}
