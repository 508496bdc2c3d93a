//! The model's own tokenizer, chat template and generation defaults.

mod added;
mod chat;
mod control;
mod conversion;
mod encoder;
mod generation;
pub mod jinja;
mod literal;
mod loading;
mod nonce;
mod parsing;
mod pieces;
mod python;
mod rules;
mod sentence_piece;
mod template;
mod tiktoken;
mod tojson;
mod tokenizer;

pub use added::AddedToken;
pub use encoder::{ChatEncoder, Encoded};
pub use generation::GenerationConfig;
pub use literal::Written;
pub use nonce::Nonce;
pub use pieces::{Alphabet, Piece, PieceKind, require_bytes};
pub use rules::Rules;
pub use template::{COMPILER, Chat, Date, Definition, Message, Render, Template};
pub use tokenizer::{Foreign, Tokenizer};

use crate::{Files, Result};

/// How Llama 3 and GLM-4 split a text into words.
pub const LLAMA3_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// More mean that the tokenizer is another model's.
const MAX_IDLE_TOKENS: usize = 16;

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
        let mut template = Template::load(files, template, &tokenizer.named)?;
        // ChatGLM3's `sop` is spelt with brackets here.
        if let Some(Template { source, .. }) = &template
            && source.contains("[gMASK]sop")
            && tokenizer.id("<sop>").is_some()
        {
            template =
                Template::load(files, Some(&source.replace("[gMASK]sop", "[gMASK]<sop>")), &tokenizer.named)?;
        }
        let generation = GenerationConfig::load(files, &tokenizer)?;
        Ok(Self { tokenizer, template, generation })
    }

    /// For an embedding of this many rows. Some text models have the tokenizer of a sibling that sees images,
    /// with special tokens that they lack and never need.
    pub fn fitted(mut self, rows: usize) -> Self {
        let Self { tokenizer, template, generation } = &self;
        let needed = [tokenizer.prefix(), tokenizer.suffix(), &generation.end_tokens].concat();
        let is_idle = |id: u32| {
            tokenizer.piece(id).is_none_or(|piece| {
                let is_written =
                    template.as_ref().is_some_and(|template| template.source.contains(&piece.spelling));
                piece.kind == PieceKind::Special && !needed.contains(&id) && !is_written
            })
        };
        if tokenizer.size() <= rows + MAX_IDLE_TOKENS && (rows as u32..tokenizer.size() as u32).all(is_idle) {
            self.tokenizer.truncate(rows);
        }
        self
    }
}
