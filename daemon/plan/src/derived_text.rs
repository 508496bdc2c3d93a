//! When an engine's files say more about text than a plain copy of its source's would.
//!
//! The recipe notes this, so that such an engine does not share its id with one that was built without it.

use enginery_model::files::{ADDED_TOKENS, TOKENIZER, TOKENIZER_CONFIG};
use enginery_model::text::{Templates, Text};
use enginery_model::{Files, Result};

use crate::sources::Sources;

/// For an engine that is compiled from a checkpoint.
pub fn of_checkpoint(sources: &Sources, text: &Text, is_export: bool) -> Result<bool> {
    let adapters = || sources.changes.adapters().map(|adapter| &adapter.parts.files);
    let files = sources.model.parts.files.with_text_of(adapters());
    if adapters().any(Files::has_only_tokenizer_settings) {
        return Ok(true);
    }
    // The embedded runtime works out a turn's end as it loads. Other runtimes read it from the files.
    if is_export {
        Ok(text.ends.has_missing() || rewrites_tokenizer(&files, text)?)
    } else {
        Ok(text.amendments.splitting)
    }
}

/// For a ready GGUF with these files beside it.
pub fn of_gguf(files: &Files) -> Result<bool> {
    Ok(Templates::find(files)?.is_some_and(|templates| templates.for_tools.is_some()))
}

/// Whether an export's `tokenizer.json` must have the settings worked in, as it does not get the files that have them.
pub fn rewrites_tokenizer(files: &Files, text: &Text) -> Result<bool> {
    let is_amended = text.amendments.splitting || text.amendments.tokens;
    let loses_settings = files.has(ADDED_TOKENS) || files.object(TOKENIZER_CONFIG)?.contains_key("auto_map");
    Ok(files.has(TOKENIZER) && is_amended && loses_settings)
}
