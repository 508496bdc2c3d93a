//! What a GGUF's header says about text, beside the files of its engine.

use super::settings::Settings;
use super::{Foreign, Template, Templates, Text};
use crate::{Files, Result};

/// The keys that name a GGUF's end tokens.
pub(crate) const END_KEYS: [&str; 3] =
    ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];

impl Text {
    /// Adds the GGUF's end tokens, and its template for tools if its default template is the one in use.
    /// `get` gives a value of the header as text, and `more_ends` are end tokens that the runtime knows of.
    pub fn with_gguf(mut self, get: impl Fn(&str) -> Option<String>, more_ends: &[u32]) -> Result<Self> {
        let mut ends: Vec<u32> = END_KEYS.iter().filter_map(|key| get(key)?.parse().ok()).collect();
        ends.extend(more_ends);
        ends.retain(|id| self.tokenizer.piece(*id).is_some());
        let mut is_changed = self.ends.name(&ends);

        if let (Some(own), Some(inside)) = (&self.template, Templates::of_gguf(get))
            && inside.for_tools.is_some()
            && own.source == inside.default
            && own.tools_source == own.source
        {
            self.template = Some(Template::new(inside, &own.named)?);
            is_changed = true;
        }
        if is_changed {
            self.find_ends();
        }
        Ok(self)
    }
}

impl Foreign {
    /// Applies the settings that lie beside a GGUF without a tokenizer.
    pub fn with_settings(mut self, files: &Files) -> Result<Self> {
        let settings = Settings::read(files)?;
        let bos_id = |own: &Self| {
            let bos = own.named.get("bos_token")?;
            let id = own
                .pieces
                .iter()
                .position(|piece| piece.as_ref().is_some_and(|piece| piece.spelling == *bos));
            u32::try_from(id?).ok()
        };
        let starts_with_bos = bos_id(&self).is_some_and(|id| self.prefix == [id]);
        self.named.extend(settings.named_tokens());
        if settings.values["add_bos_token"].as_bool().unwrap_or(starts_with_bos) {
            self.prefix = Vec::from_iter(bos_id(&self));
        } else if starts_with_bos {
            self.prefix.clear();
        }
        Ok(self)
    }
}
