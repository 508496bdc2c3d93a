//! The model's own tokenizer, chat template and generation defaults.

mod added;
mod chat;
mod control;
mod conversion;
mod encoder;
mod ends;
mod generation;
mod gguf;
pub mod jinja;
mod literal;
mod loading;
pub mod marks;
mod markup;
mod nonce;
mod padding;
mod parsing;
mod pieces;
pub mod prompt;
mod python;
mod rules;
mod sentence_piece;
mod settings;
mod special;
mod splitting;
mod template;
mod template_files;
mod tiktoken;
mod tojson;
mod tokenizer;
mod turns;

pub use added::AddedToken;
pub use encoder::{ChatEncoder, Encoded};
pub(crate) use ends::config_ends as config_end_tokens;
pub use ends::{Ends, token_ids};
pub use generation::GenerationConfig;
pub(crate) use gguf::END_KEYS;
pub use literal::Written;
pub use loading::Amendments;
pub use nonce::Nonce;
pub use padding::ROBERTA_PADDING;
pub use pieces::{Alphabet, Piece, PieceKind, require_bytes};
pub use rules::Rules;
pub(crate) use settings::{Settings, Settings as TokenizerSettings};
pub use template::{COMPILER, Chat, Date, Definition, Message, Render, Template};
pub use template_files::{StoredTemplates, Templates};
pub use tokenizer::{Foreign, Tokenizer};
pub(crate) use turns::is_tag;
pub use turns::{Turn, TurnKind};

use self::control::ControlKeys;
use crate::{Files, Result};

/// How Llama 3 and GLM-4 split a text into words.
pub const LLAMA3_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// How Mistral's newer models do.
pub const TEKKEN_SPLIT: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// More mean that the tokenizer is another model's.
const MAX_IDLE_TOKENS: usize = 16;

/// All that stands between text and token ids. Checkpoints and engines hold the same files for it.
pub struct Text {
    pub tokenizer: Tokenizer,
    pub template: Option<Template>,
    pub generation: GenerationConfig,
    pub ends: Ends,
    pub amendments: Amendments,
    /// The keys of `tokenizer_config.json` that name further control tokens.
    control_keys: ControlKeys,
}

impl Text {
    /// `template` replaces the model's own chat template.
    pub fn load(files: &Files, template: Option<&str>) -> Result<Self> {
        let settings = Settings::read(files)?;
        let (tokenizer, amendments) = Tokenizer::load(files, &settings)?;
        Ok(Self { amendments, ..Self::with(tokenizer, files, template)? })
    }

    pub fn with(tokenizer: Tokenizer, files: &Files, template: Option<&str>) -> Result<Self> {
        let settings = Settings::read(files)?;
        let mut named = tokenizer.named.clone();
        for (key, token) in settings.default_tokens().filter(|(_, token)| tokenizer.id(token).is_some()) {
            named.entry(key.into()).or_insert_with(|| token.into());
        }
        let mut template = Template::load(files, template, &named)?;
        // ChatGLM3's `sop` is spelt with brackets here.
        if let Some(Template { source, .. }) = &template
            && source.contains("[gMASK]sop")
            && tokenizer.id("<sop>").is_some()
        {
            template = Template::load(files, Some(&source.replace("[gMASK]sop", "[gMASK]<sop>")), &named)?;
        }
        let generation = GenerationConfig::load(files)?;
        let ends = Ends::read(files, &settings, &tokenizer)?;
        let control_keys = ControlKeys::of(&settings.values);
        let mut text =
            Self { tokenizer, template, generation, ends, amendments: Amendments::default(), control_keys };
        text.find_ends();
        Ok(text)
    }

    fn find_ends(&mut self) {
        self.ends.follow(self.template.as_ref(), &self.tokenizer);
        self.generation.end_tokens = self.ends.all();
    }

    /// For an embedding of this many rows. Some text models have the tokenizer of a sibling that sees images,
    /// with special tokens that they lack and never need.
    pub fn fitted(mut self, rows: usize) -> Self {
        let Self { tokenizer, template, generation, .. } = &self;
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
