//! Writes the files of an export: its weights, its tokenizer and its scripts.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use enginery_artifact::EngineContents;
use enginery_artifact::engine::Manifest;
use enginery_artifact::export::ExportRecipe;
use enginery_base::error::{Error, Result};
use enginery_base::host;
use enginery_compiler::calibrate::{CalibrationFindings, WorkFolder};
use enginery_compiler::export::{self, ExportWeights};
use enginery_gate::ProgressObserver;
use enginery_model::decoding::generation_keys;
use enginery_model::files::{CHAT_TEMPLATE, GENERATION_CONFIG, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG};
use enginery_model::text::{StoredTemplates, TextProcessor};
use enginery_model::{Checkpoint, Weights, digest};
use enginery_plan::derived_text::rewrites_tokenizer;
use serde_json::{Value, json};

use super::staged::{EngineWriter, StagedEngine};
use crate::worker::opened::OpenSource;

/// The keys of `tokenizer_config.json` that still apply when the tokenizer becomes a generic one.
const GENERIC_TOKENIZER_KEYS: [&str; 3] = ["chat_template", "model_max_length", "add_bos_token"];

pub fn write_export(
    writer: &EngineWriter,
    export: &ExportRecipe,
    checkpoint: &Checkpoint,
    calibrated: Option<(&WorkFolder, &CalibrationFindings)>,
    contents: &EngineContents,
    observer: &mut dyn ProgressObserver,
) -> Result<StagedEngine> {
    let staging = writer.state.create_staging()?;
    let folder = staging.folder.path();
    let model = checkpoint.description();
    let weights = ExportWeights { checkpoint, scheme: export.artifact.scheme, calibrated };
    let threads = export.launch.options.workers.unwrap_or(host::threads());
    let mut progress = |done| observer.progress(done, contents.bytes);
    let planned_files = export.artifact.files(model, checkpoint.config());
    let mut digests = export::write(&planned_files, &weights, folder, threads, &mut progress)?;
    write_text_files(folder, tokenizer_files(writer.opened, writer.text())?, &mut digests)?;
    write_text_files(folder, export.command_files(model, writer.text()), &mut digests)?;
    let manifest = Manifest::write(folder, &writer.opened.source.recipe, digests, contents.clone())?;
    Ok(StagedEngine { staging, manifest })
}

/// Writes each named text into the folder, and records its digest.
pub fn write_text_files(
    folder: &Path,
    files: impl IntoIterator<Item = (&'static str, String)>,
    digests: &mut BTreeMap<String, String>,
) -> Result<()> {
    for (name, text) in files {
        let path = folder.join(name);
        // An existing file may be a hard link to another engine's, which must not be written through.
        let _ = fs::remove_file(&path);
        fs::write(&path, &text).map_err(Error::io(&path))?;
        digests.insert(name.into(), digest::of_bytes(text.as_bytes()));
    }
    Ok(())
}

/// Returns the tokenizer, the chat template and the generation config, in forms that `transformers` reads without
/// code from the checkpoint.
fn tokenizer_files(opened: &OpenSource, text: &TextProcessor) -> Result<Vec<(&'static str, String)>> {
    let companions = &opened.companions;
    let mut config = companions.object(TOKENIZER_CONFIG)?;
    let mut generation = generation_keys(companions)?;
    let original_tokenizer =
        if rewrites_tokenizer(companions, text)? { None } else { companions.text(TOKENIZER)? };
    let had_custom_code = config.shift_remove("auto_map").is_some();
    if had_custom_code || original_tokenizer.is_none() {
        config.retain(|key, _| GENERIC_TOKENIZER_KEYS.contains(&key.as_str()));
        config.extend(text.tokenizer.named.iter().map(|(key, token)| (key.clone(), json!(token))));
        config.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
    }
    let templates = StoredTemplates::new(companions, opened.template.as_deref())?;
    let chat_template = match &templates {
        StoredTemplates::Unchanged => None,
        StoredTemplates::File(source) => Some(json!(source)),
        StoredTemplates::Listed(list) => Some(list.clone()),
    };
    if let Some(chat_template) = chat_template {
        config.insert("chat_template".into(), chat_template);
    }
    generation.insert("eos_token_id".into(), json!(text.ends.tokens_to_store()));

    let mut files = vec![
        (TOKENIZER, original_tokenizer.unwrap_or_else(|| text.tokenizer.to_json().to_string())),
        (TOKENIZER_CONFIG, format!("{:#}\n", Value::from(config))),
        (GENERATION_CONFIG, format!("{:#}\n", Value::from(generation))),
    ];
    if let Some(special_tokens) = companions.text(SPECIAL_TOKENS)? {
        files.push((SPECIAL_TOKENS, special_tokens));
    }
    if let Some(template) = templates.file() {
        files.push((CHAT_TEMPLATE, template));
    }
    Ok(files)
}
