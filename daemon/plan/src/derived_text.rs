//! Finds out whether an engine's tokenizer, chat template or end tokens differ from a plain copy of its source's files.
//!
//! The recipe records this, so that such an engine does not share its id with one that was built from the plain copy.

use enginery_model::files::{ADDED_TOKENS, CONFIG, TOKENIZER, TOKENIZER_CONFIG};
use enginery_model::text::{TemplateSources, TextProcessor};
use enginery_model::{Files, Result};
use enginery_spec::Job;

use crate::choices::CompileOutput;
use crate::inspection::Inspection;
use crate::sources::Sources;

pub(crate) fn derives_text(job: &Job, sources: &Sources, inspection: &Inspection) -> Result<bool> {
    let mut adapters = sources.changes.adapters();
    let has_partial_tokenizer = adapters.any(|adapter| adapter.parts.files.has_only_tokenizer_settings());
    match (&inspection.choices.output, &inspection.text) {
        (CompileOutput::Unchanged, _) | (_, None) => {
            Ok(job.template.is_none() && has_template_for_tools(&sources.model.parts.files)?)
        }
        _ if has_partial_tokenizer => Ok(true),
        (CompileOutput::Gguf { .. }, Some(text)) => Ok(text.amendments.splitting),
        // The embedded runtime works out which tokens end a turn as it loads. Other runtimes read them from the files,
        // so an export must add those that the configs lack.
        (CompileOutput::Export { .. }, Some(text)) => {
            Ok(text.ends.has_missing() || rewrites_tokenizer(&sources.engine_text_files(), text)?)
        }
    }
}

fn has_template_for_tools(files: &Files) -> Result<bool> {
    Ok(TemplateSources::find(files)?.is_some_and(|templates| templates.for_tools.is_some()))
}

/// Whether an export needs settings merged into its `tokenizer.json`, because the export leaves out the files that hold
/// those settings.
pub fn rewrites_tokenizer(files: &Files, text: &TextProcessor) -> Result<bool> {
    let is_amended = text.amendments.splitting || text.amendments.tokens;
    let loses_settings = files.has(ADDED_TOKENS) || files.object(TOKENIZER_CONFIG)?.contains_key("auto_map");
    // Other runtimes correct Mistral's pattern only if a setting asks for it.
    let is_mistral3 = files.object(CONFIG)?.get("model_type").is_some_and(|name| name == "mistral3");
    Ok(files.has(TOKENIZER) && is_amended && (loses_settings || is_mistral3))
}
