//! Leaves out the files that change nothing. Each file that stays is part of the recipe, which lists all that an engine
//! is built from, and so affects the engine's id.

use serde::Deserialize;
use serde_json::Value;

use super::listing::Files;
use super::names::*;
use super::selection::FolderKind;
use crate::embedding::{Modules, normalizes};
use crate::header::gguf::GgufMetadata;
use crate::text::{END_KEYS, TemplateSources, TokenizerSettings, config_end_tokens, is_tag, token_ids};
use crate::{Header, Problem, Result, Summary};

/// llama.cpp stops at these by their spelling, whichever tokens the GGUF's keys name.
const LLAMA_CPP_END_TOKENS: [&str; 10] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<eos>",
    "</s>",
];

impl FolderKind<'_> {
    /// Removes the small files that have no effect. `headers` are those of the weights.
    pub fn drop_redundant(self, files: &mut Files, headers: &[Header]) -> Result<()> {
        if files.has(TOKENIZER) && files.has(ADDED_TOKENS) && !adds_tokens(files)? {
            files.0.remove(ADDED_TOKENS);
        }
        // A Normalize module without a config normalizes too, so a config that says the same can go.
        if files.has(NORMALIZE) && normalizes(files)? {
            files.0.remove(NORMALIZE);
        }
        let modules = Modules::read(files)?;
        for (class, config) in
            [("Dense", DENSE_CONFIGS[0]), ("Dense", DENSE_CONFIGS[1]), ("LogitScore", LOGIT_SCORE)]
        {
            if !modules.has(class) {
                files.0.remove(config);
            }
        }
        let gguf = headers.first().and_then(|header| header.gguf.as_deref());
        let gguf_templates =
            gguf.and_then(|gguf| TemplateSources::from_gguf(|key| gguf.get(key).as_str().map(String::from)));
        drop_unused_processor_files(files, gguf_templates.as_ref())?;
        if let Some(gguf) = gguf {
            drop_configs_that_match_gguf(files, &headers[0].file, gguf, gguf_templates)?;
        }
        Ok(())
    }
}

/// Beside a ready GGUF, a config matters only if it says something that the GGUF does not.
fn drop_configs_that_match_gguf(
    files: &mut Files,
    gguf_name: &str,
    gguf: &GgufMetadata,
    gguf_templates: Option<TemplateSources>,
) -> Result<()> {
    // An empty placeholder is not valid JSON, but a GGUF needs no config.
    if files.text(CONFIG)?.is_some_and(|text| text.trim().is_empty()) {
        files.0.remove(CONFIG);
    }
    let vocabulary = GgufVocabulary::new(gguf, files)?;
    let config = Value::Object(files.object(CONFIG)?);
    let names_new_end = config_end_tokens(&config).into_iter().any(|id| vocabulary.is_new_end(id));
    let summary = Summary::from_gguf(gguf_name, &[gguf]);
    let names_lost_window = summary.is_ok_and(|summary| summary.lost_window_beside(files).is_some());
    if !names_new_end && !names_lost_window {
        files.0.remove(CONFIG);
    }
    if !files.has_tokenizer()
        && !vocabulary.differs_from(&TokenizerSettings::read(files)?)?
        && !brings_template(files, gguf_templates)?
    {
        files.0.remove(TOKENIZER_CONFIG);
        files.0.remove(SPECIAL_TOKENS);
    }
    Ok(())
}

/// Whether `added_tokens.json` has a token that `tokenizer.json` does not list.
fn adds_tokens(files: &Files) -> Result<bool> {
    #[derive(Deserialize)]
    struct TokenizerFile {
        #[serde(default)]
        added_tokens: Vec<Value>,
    }
    if TokenizerSettings::read(files)?.added_tokens().is_some() {
        return Ok(false);
    }
    let source = files.text(TOKENIZER)?.unwrap_or_default();
    let definition: TokenizerFile =
        serde_json::from_str(&source).map_err(|cause| Problem::malformed(TOKENIZER, cause))?;
    let mut tokens = files.object(ADDED_TOKENS)?;
    for listed in definition.added_tokens.iter().filter_map(|token| token["content"].as_str()) {
        tokens.swap_remove(listed);
    }
    Ok(!tokens.is_empty())
}

/// A processor's template counts only for a model that has no other.
fn drop_unused_processor_files(files: &mut Files, gguf_templates: Option<&TemplateSources>) -> Result<()> {
    for name in PROCESSOR_TEMPLATES {
        if !files.has(name) {
            continue;
        }
        if gguf_templates.is_some()
            || TemplateSources::in_tokenizer_files(files)?.is_some()
            || TemplateSources::in_json(files, name)?.is_none()
        {
            files.0.remove(name);
        }
    }
    Ok(())
}

/// Whether `tokenizer_config.json` has a template that takes effect, and that differs from the GGUF's.
fn brings_template(files: &Files, gguf_templates: Option<TemplateSources>) -> Result<bool> {
    if files.has(CHAT_TEMPLATE) || files.has(DEFAULT_TEMPLATE) {
        return Ok(false);
    }
    let Some(configured) = TemplateSources::in_json(files, TOKENIZER_CONFIG)? else { return Ok(false) };
    let matches_gguf = gguf_templates.is_some_and(|in_gguf| {
        in_gguf.default == configured.default
            && (configured.for_tools.is_none() || configured.for_tools == in_gguf.for_tools)
    });
    Ok(!matches_gguf || files.has(TOOLS_TEMPLATE))
}

/// A ready GGUF's tokens.
struct GgufVocabulary<'a> {
    header: &'a GgufMetadata,
    tokens: Vec<&'a [u8]>,
    /// The tokens that end a reply even without `config.json` and the tokenizer's settings.
    end_tokens: Vec<u32>,
}

impl<'a> GgufVocabulary<'a> {
    fn new(header: &'a GgufMetadata, files: &Files) -> Result<Self> {
        let tokens = header.token_spellings();
        let mut end_tokens: Vec<u32> = END_KEYS.iter().flat_map(|key| token_ids(header.get(key))).collect();
        end_tokens
            .extend(files.object(GENERATION_CONFIG)?.get("eos_token_id").into_iter().flat_map(token_ids));
        let mut vocabulary = Self { header, tokens, end_tokens };
        if !files.has_tokenizer() {
            let known: Vec<u32> =
                LLAMA_CPP_END_TOKENS.iter().filter_map(|token| vocabulary.id(token)).collect();
            vocabulary.end_tokens.extend(known);
        }
        Ok(vocabulary)
    }

    fn id(&self, spelling: &str) -> Option<u32> {
        u32::try_from(self.tokens.iter().position(|token| *token == spelling.as_bytes())?).ok()
    }

    /// Whether a token looks like a marker, and does not end a reply already.
    fn is_new_end(&self, id: u32) -> bool {
        let spelling = self.tokens.get(id as usize).map(|token| String::from_utf8_lossy(token));
        !self.end_tokens.contains(&id) && spelling.is_some_and(|spelling| is_tag(&spelling))
    }

    /// Whether the settings start or end a text with other tokens than the GGUF does. A token that the GGUF lacks
    /// is an error.
    fn differs_from(&self, settings: &TokenizerSettings) -> Result<bool, Problem> {
        let named = settings.named_tokens();
        let mut differs = false;
        for (name, key) in [("bos_token", "tokenizer.ggml.bos_token_id"), ("eos_token", END_KEYS[0])] {
            let Some(spelling) = named.get(name) else { continue };
            let id = self.id(spelling).ok_or_else(|| {
                Problem::new(
                    format!(
                        "{TOKENIZER_CONFIG}: the GGUF has no token `{spelling:.100}`, which is the `{name}`"
                    ),
                    "give the GGUF a folder of its own, if that file is another model's",
                )
            })?;
            differs |= *self.header.get(key) != id;
        }
        let adds_bos = &settings.values["add_bos_token"];
        Ok(differs || (adds_bos.is_boolean() && adds_bos != self.header.get("tokenizer.ggml.add_bos_token")))
    }
}
