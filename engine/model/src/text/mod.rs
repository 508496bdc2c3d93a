//! The model's own tokenizer, chat template and generation defaults.

mod conversion;
mod generation;
mod pieces;
mod python;
mod sentence_piece;
mod template;
mod tiktoken;
mod tojson;
mod tokenizer;

pub use generation::GenerationConfig;
pub use pieces::{Alphabet, Piece, PieceKind};
use serde_json::Value;
pub use template::{Chat, Date, Message, Template};
pub use tokenizer::{Foreign, Tokenizer};

use crate::{Files, Problem, Result};

/// How Llama 3 and GLM-4 split a text into words.
pub const LLAMA3_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// All that stands between text and token ids. Checkpoints and engines hold the same files for it.
pub struct Text {
    pub tokenizer: Tokenizer,
    pub template: Option<Template>,
    pub generation: GenerationConfig,
}

impl Text {
    /// `template` replaces the model's own chat template.
    pub fn load(files: &Files, template: Option<&str>) -> Result<Self> {
        Self::with(Tokenizer::load(files)?, files, template)
    }

    pub fn with(tokenizer: Tokenizer, files: &Files, template: Option<&str>) -> Result<Self> {
        let template = Template::load(files, template, &tokenizer.named)?;
        let generation = GenerationConfig::load(files, &tokenizer)?;
        Ok(Self { tokenizer, template, generation })
    }

    /// The ids that ask the model for the next message.
    pub fn chat_prompt(&self, messages: &[Message], date: Date) -> Result<Vec<u32>, Problem> {
        self.chat_ids(
            &Chat { messages: serde_json::json!(messages), tools: Value::Null, generation_prompt: true },
            date,
        )
    }

    pub fn chat_ids(&self, chat: &Chat, date: Date) -> Result<Vec<u32>, Problem> {
        let template = self.template.as_ref().ok_or_else(|| {
            Problem::new(
                "this model has no chat template",
                "use plain completions, or name a template in the spec's `model.chat_template`",
            )
        })?;
        // The template writes whatever special tokens a chat needs.
        self.tokenizer.encode(&template.render_chat(chat, date)?)
    }
}
