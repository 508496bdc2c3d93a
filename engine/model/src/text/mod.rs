//! The model's own tokenizer, chat template and generation defaults.

mod generation;
mod template;
mod tojson;
mod tokenizer;

pub use generation::GenerationConfig;
pub use template::{Date, Message, Template};
pub use tokenizer::{Alphabet, Piece, PieceKind, Tokenizer};

use crate::{Files, Problem, Result};

/// All that stands between text and token ids. Checkpoints and engines hold the same files for it.
pub struct Text {
    pub tokenizer: Tokenizer,
    pub template: Option<Template>,
    pub generation: GenerationConfig,
}

impl Text {
    /// `template` replaces the model's own chat template.
    pub fn load(files: &Files, template: Option<&str>) -> Result<Self> {
        let tokenizer = Tokenizer::load(files)?;
        let template = Template::load(files, template, &tokenizer)?;
        let generation = GenerationConfig::load(files, &tokenizer)?;
        Ok(Self { tokenizer, template, generation })
    }

    /// The ids that ask the model for the next message.
    pub fn chat_prompt(&self, messages: &[Message], date: Date) -> Result<Vec<u32>, Problem> {
        let template = self.template.as_ref().ok_or_else(|| {
            Problem::new(
                "this model has no chat template",
                "use plain completions, or name a template in the spec's `model.chat_template`",
            )
        })?;
        // The template writes whatever special tokens a chat needs.
        self.tokenizer.encode(&template.render(messages, true, date)?)
    }
}
