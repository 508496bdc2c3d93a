//! Gives the contents of a checkpoint's `tokenizer.json`, or converts a tokenizer of another form into one.

use serde_json::Value;

use super::{sentence_piece, tekken, tiktoken};
use crate::files::{TEKKEN, TOKENIZER, TOKENIZER_MODELS, read_limited};
use crate::{Files, Problem, Result};

/// The largest real files have under 6 MiB. The limit is low, because a token takes far more memory once it is loaded
/// than it takes in the file.
const MAX_MODEL_FILE_BYTES: u64 = 16 << 20;
/// Published files have under 20 MiB, as they spell out more about each token.
const MAX_TEKKEN_BYTES: u64 = 32 << 20;

/// A tokenizer in the format of `tokenizer.json`.
pub struct TokenizerSource {
    /// The name of the file that it comes from.
    pub file: &'static str,
    pub json: String,
}

/// `config` is `tokenizer_config.json`.
pub fn read_or_convert(files: &Files, config: &Value) -> Result<TokenizerSource> {
    if !files.has(TOKENIZER)
        && let Some(file) = TOKENIZER_MODELS.into_iter().find(|name| files.has(name))
    {
        return convert(files, file, config);
    }
    files.require(TOKENIZER)?;
    Ok(TokenizerSource { file: TOKENIZER, json: files.text(TOKENIZER)?.unwrap_or_default() })
}

fn convert(files: &Files, file: &'static str, config: &Value) -> Result<TokenizerSource> {
    let converted = if file == TEKKEN {
        tekken::convert(&read_limited(files.path(file)?, file, MAX_TEKKEN_BYTES)?)
    } else {
        // SentencePiece and tiktoken use the same file name, so the contents decide which it is.
        let bytes = read_limited(files.path(file)?, file, MAX_MODEL_FILE_BYTES)?;
        match tiktoken::parse_ranks(&bytes) {
            Some(ranks) => tiktoken::convert(&ranks, config),
            None => sentence_piece::convert(&bytes, config),
        }
    };
    let hint = "add a tokenizer.json: `save_pretrained` of a tokenizer in transformers writes one";
    let json = converted.map_err(|cause| Problem::new(format!("{file}: {cause}"), hint))?;
    Ok(TokenizerSource { file, json: json.to_string() })
}
