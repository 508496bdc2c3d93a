//! Ties a model's tokenizer, chat template and generation defaults together.

use std::sync::OnceLock;

use serde_json::Value;

use super::settings::{ControlTokenSettings, TokenizerSettings};
use super::{
    Chat, ChatFormat, GenerationConfig, Message, PieceKind, StopConditions, Template, TemplateDate,
    Tokenizer, TokenizerAmendments,
};
use crate::{Files, Problem, Result};

/// If a tokenizer has more tokens than this beyond the embedding's rows, it is another model's.
const MAX_SURPLUS_TOKENS: usize = 16;

/// All that is needed to turn text into a model's token ids. Checkpoints and engines hold the same files for it.
pub struct TextProcessor {
    pub tokenizer: Tokenizer,
    pub template: Option<Template>,
    pub generation: GenerationConfig,
    pub ends: StopConditions,
    pub amendments: TokenizerAmendments,
    pub(super) control_settings: ControlTokenSettings,
    /// The `response_template` of the tokenizer's config, or null.
    response_template: Value,
    format: OnceLock<ChatFormat>,
}

impl TextProcessor {
    /// Loads everything from a model's files. `template` replaces the model's own chat template.
    pub fn load(files: &Files, template: Option<&str>) -> Result<Self> {
        let settings = TokenizerSettings::read(files)?;
        let (tokenizer, amendments) = Tokenizer::load(files, &settings)?;
        Ok(Self { amendments, ..Self::with_tokenizer(tokenizer, files, template)? })
    }

    /// Like [`Self::load`], with a tokenizer that comes from elsewhere.
    pub fn with_tokenizer(tokenizer: Tokenizer, files: &Files, template: Option<&str>) -> Result<Self> {
        let settings = TokenizerSettings::read(files)?;
        let template = load_template(files, template, &tokenizer, &settings)?;
        let generation = GenerationConfig::load(files)?;
        let ends = StopConditions::read(files, &settings, &tokenizer)?;
        let control_settings = settings.control_tokens();
        let mut text = Self {
            tokenizer,
            template,
            generation,
            ends,
            amendments: TokenizerAmendments::default(),
            control_settings,
            response_template: settings.values["response_template"].clone(),
            format: OnceLock::new(),
        };
        text.update_end_tokens();
        Ok(text)
    }

    /// Works out the end tokens again. It must be called after the template or the named end tokens have changed.
    pub(super) fn update_end_tokens(&mut self) {
        self.ends.infer_from_template(self.template.as_ref(), &self.tokenizer);
        self.generation.end_tokens = self.ends.all_tokens();
        self.format = OnceLock::new();
    }

    /// What the chat template takes, and how the model replies. It is `None` for a model without a template.
    pub fn format(&self) -> Option<&ChatFormat> {
        let template = self.template.as_ref()?;
        Some(self.format.get_or_init(|| {
            let pieces = self.generation.end_tokens.iter().filter_map(|id| self.tokenizer.piece(*id));
            let mut ends: Vec<String> = pieces.map(|piece| piece.spelling.clone()).collect();
            ends.extend_from_slice(&self.ends.texts);
            ends.retain(|end| !end.trim().is_empty());
            ChatFormat::probe(template, &self.response_template, &ends)
        }))
    }

    /// Drops the tokens beyond an embedding of this many rows, if none of them is needed. Some text models have the
    /// tokenizer of a sibling that sees images, with special tokens for which they have no weights.
    pub fn truncated_to_embedding(mut self, rows: usize) -> Self {
        let size = self.tokenizer.size();
        if size <= rows + MAX_SURPLUS_TOKENS && (rows as u32..size as u32).all(|id| self.is_unused_token(id))
        {
            self.tokenizer.truncate(rows);
        }
        self
    }

    /// Whether an id has no token, or a special one that neither a prompt nor the end of a reply needs.
    fn is_unused_token(&self, id: u32) -> bool {
        let Some(piece) = self.tokenizer.piece(id) else { return true };
        let is_needed = self.tokenizer.prefix().contains(&id)
            || self.tokenizer.suffix().contains(&id)
            || self.generation.end_tokens.contains(&id)
            || self.template.as_ref().is_some_and(|template| template.source.contains(&piece.spelling));
        piece.kind == PieceKind::Special && !is_needed
    }

    /// The ids that ask the model for the next message, as `transformers` and the vendors' servers give them.
    /// Our own server gives [`ChatEncoder::served_ids`](super::ChatEncoder::served_ids).
    pub fn chat_prompt(&self, messages: &[Message], date: TemplateDate) -> Result<Vec<u32>, Problem> {
        let chat = Chat { messages: serde_json::json!(messages), generation_prompt: true, ..Chat::default() };
        self.chat_ids(&chat, date)
    }

    /// Renders a chat and tokenizes it. No BOS is added, since the template writes the special tokens that a chat needs.
    pub fn chat_ids(&self, chat: &Chat, date: TemplateDate) -> Result<Vec<u32>, Problem> {
        self.tokenizer.encode(&self.chat_text(chat, date)?)
    }

    /// Renders a chat with the model's template.
    pub fn chat_text(&self, chat: &Chat, date: TemplateDate) -> Result<String, Problem> {
        self.template.as_ref().ok_or_else(no_template)?.render_chat(chat, date)
    }
}

pub(super) fn no_template() -> Problem {
    let hint = "use plain completions, or name a template in the spec's `model.chat_template`";
    Problem::new("this model has no chat template", hint)
}

fn load_template(
    files: &Files,
    replacement: Option<&str>,
    tokenizer: &Tokenizer,
    settings: &TokenizerSettings,
) -> Result<Option<Template>> {
    let mut named_tokens = tokenizer.named.clone();
    for (name, spelling) in settings.default_tokens() {
        if tokenizer.id(spelling).is_some() {
            named_tokens.entry(name.into()).or_insert_with(|| spelling.into());
        }
    }
    let template = Template::load(files, replacement, &named_tokens)?;
    // ChatGLM3's template writes `sop`, which its converted tokenizer has as `<sop>`.
    if let Some(Template { source, .. }) = &template
        && source.contains("[gMASK]sop")
        && tokenizer.id("<sop>").is_some()
    {
        return Template::load(files, Some(&source.replace("[gMASK]sop", "[gMASK]<sop>")), &named_tokens);
    }
    Ok(template)
}
