//! Leaves out the files that change nothing. Each file that stays is part of the recipe, and so of the engine's id.

use serde::Deserialize;
use serde_json::Value;

use super::*;
use crate::embedding::normalizes;
use crate::header::gguf::Table;
use crate::text::{END_KEYS, Settings, Templates, config_ends, is_tag, token_ids};
use crate::{Header, Summary};

/// llama.cpp stops at these by their spelling, whichever tokens the GGUF's keys name.
const KNOWN_ENDS: [&str; 10] = [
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

impl Wanted<'_> {
    /// `files` are the small ones, and `headers` those of the weights.
    pub fn drop_idle(self, files: &mut Files, headers: &[Header]) -> Result<()> {
        if files.has(TOKENIZER) && files.has(ADDED_TOKENS) && !adds_tokens(files)? {
            files.0.remove(ADDED_TOKENS);
        }
        if files.has(NORMALIZE) && normalizes(files)? {
            files.0.remove(NORMALIZE);
        }
        let gguf = headers.first().and_then(|header| header.gguf.as_deref());
        let inside =
            gguf.and_then(|table| Templates::of_gguf(|key| table.get(key).as_str().map(String::from)));
        drop_idle_processor(files, inside.is_some())?;
        let Some(table) = gguf else { return Ok(()) };

        // An empty placeholder names nothing, and a GGUF needs no config.
        if files.text(CONFIG)?.is_some_and(|text| text.trim().is_empty()) {
            files.0.remove(CONFIG);
        }
        let vocabulary = GgufVocabulary::new(table, files)?;
        let config = Value::Object(files.object(CONFIG)?);
        let names_new_end = config_ends(&config).into_iter().any(|id| vocabulary.is_new_end(id));
        let summary = Summary::of_gguf(&headers[0].file, &[table]);
        let names_lost_window = summary.is_ok_and(|summary| summary.lost_window_beside(files).is_some());
        if !names_new_end && !names_lost_window {
            files.0.remove(CONFIG);
        }
        if !files.has_tokenizer()
            && !vocabulary.differs_from(&Settings::read(files)?)?
            && !brings_template(files, inside)?
        {
            files.0.remove(TOKENIZER_CONFIG);
            files.0.remove(SPECIAL_TOKENS);
        }
        Ok(())
    }
}

/// Whether `added_tokens.json` has a token that `tokenizer.json` does not list.
fn adds_tokens(files: &Files) -> Result<bool> {
    #[derive(Deserialize)]
    struct Definition {
        #[serde(default)]
        added_tokens: Vec<Value>,
    }
    if Settings::read(files)?.added_tokens().is_some() {
        return Ok(false);
    }
    let source = files.text(TOKENIZER)?.unwrap_or_default();
    let definition: Definition =
        serde_json::from_str(&source).map_err(|cause| Problem::malformed(TOKENIZER, cause))?;
    let mut tokens = files.object(ADDED_TOKENS)?;
    for listed in definition.added_tokens.iter().filter_map(|token| token["content"].as_str()) {
        tokens.swap_remove(listed);
    }
    Ok(!tokens.is_empty())
}

/// A processor's template counts only for a model that has no other.
fn drop_idle_processor(files: &mut Files, has_template_inside: bool) -> Result<()> {
    for name in PROCESSOR_TEMPLATES {
        if !files.has(name) {
            continue;
        }
        if has_template_inside
            || Templates::of_tokenizer(files)?.is_some()
            || Templates::in_json(files, name)?.is_none()
        {
            files.0.remove(name);
        }
    }
    Ok(())
}

/// Whether `tokenizer_config.json` has a template that counts, and that is not the one inside the GGUF.
fn brings_template(files: &Files, inside: Option<Templates>) -> Result<bool> {
    if files.has(CHAT_TEMPLATE) || files.has(DEFAULT_TEMPLATE) {
        return Ok(false);
    }
    let Some(beside) = Templates::in_json(files, TOKENIZER_CONFIG)? else { return Ok(false) };
    let is_inside = inside.is_some_and(|inside| {
        inside.default == beside.default
            && (beside.for_tools.is_none() || beside.for_tools == inside.for_tools)
    });
    Ok(!is_inside || files.has(TOOLS_TEMPLATE))
}

/// A ready GGUF's tokens, with those that end a reply without the files in question.
struct GgufVocabulary<'a> {
    table: &'a Table,
    tokens: Vec<&'a [u8]>,
    ends: Vec<u32>,
}

impl<'a> GgufVocabulary<'a> {
    fn new(table: &'a Table, files: &Files) -> Result<Self> {
        let tokens = spellings(table);
        let mut ends: Vec<u32> = END_KEYS.iter().flat_map(|key| token_ids(table.get(key))).collect();
        ends.extend(files.object(GENERATION_CONFIG)?.get("eos_token_id").into_iter().flat_map(token_ids));
        let mut vocabulary = Self { table, tokens, ends };
        if !files.has_tokenizer() {
            let known: Vec<u32> = KNOWN_ENDS.iter().filter_map(|token| vocabulary.id(token)).collect();
            vocabulary.ends.extend(known);
        }
        Ok(vocabulary)
    }

    fn id(&self, spelling: &str) -> Option<u32> {
        u32::try_from(self.tokens.iter().position(|token| *token == spelling.as_bytes())?).ok()
    }

    fn is_new_end(&self, id: u32) -> bool {
        let spelling = self.tokens.get(id as usize).map(|token| String::from_utf8_lossy(token));
        !self.ends.contains(&id) && spelling.is_some_and(|spelling| is_tag(&spelling))
    }

    /// Whether the settings start or end a text with other tokens. One that the GGUF lacks is refused.
    fn differs_from(&self, settings: &Settings) -> Result<bool, Problem> {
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
            differs |= *self.table.get(key) != id;
        }
        let adds_bos = &settings.values["add_bos_token"];
        Ok(differs || (adds_bos.is_boolean() && adds_bos != self.table.get("tokenizer.ggml.add_bos_token")))
    }
}

/// The header keeps a long list only as the file has it: its name, two types and a count, and then each text after its length.
fn spellings(table: &Table) -> Vec<&[u8]> {
    const NAME: &str = "tokenizer.ggml.tokens";
    let key = table.keys.iter().find(|key| key.name == NAME);
    let mut rest = key.and_then(|key| key.bytes.get(8 + NAME.len() + 4 + 4 + 8..)).unwrap_or_default();
    let mut tokens = Vec::new();
    while let Some((length, after)) = rest.split_first_chunk()
        && let Some((token, after)) = after.split_at_checked(u64::from_le_bytes(*length) as usize)
    {
        tokens.push(token);
        rest = after;
    }
    tokens
}
