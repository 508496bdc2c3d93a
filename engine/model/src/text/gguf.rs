//! Combines what a GGUF's header says about text with what the files beside it say.

use super::settings::TokenizerSettings;
use super::{RuntimeVocabulary, Template, TemplateSources, TextProcessor};
use crate::{Files, Result};

/// The keys that name a GGUF's end tokens.
pub(crate) const END_KEYS: [&str; 3] =
    ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];

impl TextProcessor {
    /// Adds the GGUF's end tokens, and its template for tools if its default template is the one in use.
    /// `get` gives a value of the header as text, and `more_ends` are end tokens that the runtime knows of.
    pub fn with_gguf(mut self, get: impl Fn(&str) -> Option<String>, more_ends: &[u32]) -> Result<Self> {
        let mut ends: Vec<u32> = END_KEYS.iter().filter_map(|key| get(key)?.parse().ok()).collect();
        ends.extend(more_ends);
        ends.retain(|id| self.tokenizer.piece(*id).is_some());
        let mut is_changed = self.ends.add_named(&ends);

        if let (Some(current), Some(in_gguf)) = (&self.template, TemplateSources::from_gguf(get))
            && in_gguf.for_tools.is_some()
            && current.source == in_gguf.default
            && current.tools_source == current.source
        {
            self.template = Some(Template::new(in_gguf, &current.named)?);
            is_changed = true;
        }
        if is_changed {
            self.update_end_tokens();
        }
        Ok(self)
    }
}

impl RuntimeVocabulary {
    /// Applies the tokenizer's settings that lie beside a GGUF without a `tokenizer.json`.
    pub fn with_settings(mut self, files: &Files) -> Result<Self> {
        let settings = TokenizerSettings::read(files)?;
        let starts_with_bos = self.bos_id().is_some_and(|id| self.prefix == [id]);
        // This may change which token is the BOS.
        self.named.extend(settings.named_tokens());
        if settings.values["add_bos_token"].as_bool().unwrap_or(starts_with_bos) {
            self.prefix = Vec::from_iter(self.bos_id());
        } else if starts_with_bos {
            self.prefix.clear();
        }
        Ok(self)
    }

    fn bos_id(&self) -> Option<u32> {
        let bos = self.named.get("bos_token")?;
        let id = self
            .pieces
            .iter()
            .position(|piece| piece.as_ref().is_some_and(|piece| piece.spelling == *bos))?;
        u32::try_from(id).ok()
    }
}
