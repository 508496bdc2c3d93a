use std::collections::BTreeMap;

use serde_json::Value;

use super::{AddedToken, Alphabet, Piece, PieceKind, Rules};
use crate::files::TOKENIZER;
use crate::{Problem, Result};

pub struct Tokenizer {
    pub(super) splitter: Splitter,
    pub alphabet: Alphabet,
    /// Decoding drops the space before a text's first word.
    pub strips_first_space: bool,
    pieces: Vec<Option<Piece>>,
    /// `bos_token`, `eos_token` and their kin, as templates see them.
    pub named: BTreeMap<String, String>,
    /// What a plain prompt starts with: most often the BOS token, or nothing.
    prefix: Vec<u32>,
    /// What ends a whole text, as an embedding model sees it.
    suffix: Vec<u32>,
}

/// What loading works out about a tokenizer of the library. The fields are those of [`Tokenizer`].
pub(super) struct Facts {
    pub alphabet: Alphabet,
    pub strips_first_space: bool,
    pub pieces: Vec<Option<Piece>>,
    pub named: BTreeMap<String, String>,
    pub prefix: Vec<u32>,
    pub suffix: Vec<u32>,
}

pub(super) enum Splitter {
    Library(Box<tokenizers::Tokenizer>),
    Foreign(ForeignSplitter),
}

/// The fields are those of [`Foreign`].
pub(super) struct ForeignSplitter {
    split: Split,
    pub split_plain: Split,
    added: Vec<AddedToken>,
}

/// Gives a text's ids and nothing else.
pub type Split = Box<dyn Fn(&str) -> Vec<u32> + Send + Sync>;

/// A vocabulary that only the runtime can apply: that inside a ready GGUF.
pub struct Foreign {
    pub split: Split,
    /// Takes the spelling of a special token for plain text.
    pub split_plain: Split,
    pub added: Vec<AddedToken>,
    pub alphabet: Alphabet,
    pub pieces: Vec<Option<Piece>>,
    pub named: BTreeMap<String, String>,
    pub prefix: Vec<u32>,
    pub suffix: Vec<u32>,
}

impl From<Foreign> for Tokenizer {
    fn from(Foreign { split, split_plain, added, alphabet, pieces, named, prefix, suffix }: Foreign) -> Self {
        let strips_first_space = alphabet != Alphabet::ByteLevel;
        Self {
            splitter: Splitter::Foreign(ForeignSplitter { split, split_plain, added }),
            alphabet,
            strips_first_space,
            pieces,
            named,
            prefix,
            suffix,
        }
    }
}

impl Tokenizer {
    /// Wraps a tokenizer of the library that is complete, with all its added tokens.
    pub(super) fn of_library(inner: tokenizers::Tokenizer, facts: Facts) -> Self {
        let Facts { alphabet, strips_first_space, pieces, named, prefix, suffix } = facts;
        let splitter = Splitter::Library(inner.into());
        Self { splitter, alphabet, strips_first_space, pieces, named, prefix, suffix }
    }

    /// The text's ids and nothing else.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Problem> {
        let ids = match &self.splitter {
            Splitter::Foreign(foreign) => (foreign.split)(text),
            Splitter::Library(inner) => contained(|| inner.encode_fast(text, false))
                .map_err(|cause| Problem::malformed(TOKENIZER, cause))?
                .get_ids()
                .to_vec(),
        };
        self.require_weights(&ids)?;
        Ok(ids)
    }

    /// Refuses the ids that [`Self::truncate`] has dropped.
    pub(super) fn require_weights(&self, ids: &[u32]) -> Result<(), Problem> {
        let Splitter::Library(inner) = &self.splitter else { return Ok(()) };
        match ids.iter().find(|id| **id as usize >= self.size()) {
            None => Ok(()),
            Some(id) => Err(Problem::new(
                format!(
                    "the model has no weights for the token `{}`",
                    inner.id_to_token(*id).unwrap_or_default()
                ),
                "leave it out of the text",
            )),
        }
    }

    pub(super) fn added_tokens(&self) -> Vec<AddedToken> {
        let inner = match &self.splitter {
            Splitter::Foreign(foreign) => return foreign.added.clone(),
            Splitter::Library(inner) => inner,
        };
        let all = inner.get_added_tokens_decoder().into_iter().map(|(id, token)| AddedToken {
            id,
            is_special: token.special || self.piece(id).is_some_and(|piece| piece.kind == PieceKind::Special),
            strips_left: token.lstrip,
            strips_right: token.rstrip,
            is_single_word: token.single_word,
            is_normalized: token.normalized,
            spelling: token.content,
        });
        all.collect()
    }

    /// Runs of at most `size` ids. Each starts as a text does: a model that wants a BOS is erratic without it.
    pub fn windows(&self, ids: &[u32], size: usize) -> Vec<Vec<u32>> {
        let parts = self.body(ids).chunks(size.saturating_sub(self.prefix.len()).max(1));
        parts.map(|part| [&self.prefix, part].concat()).collect()
    }

    /// The ids after a text's start.
    pub fn body<'a>(&self, ids: &'a [u32]) -> &'a [u32] {
        ids.strip_prefix(&self.prefix[..]).unwrap_or(ids)
    }

    /// A plain prompt: it starts with one BOS if the model wants one, whether or not the text has it.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>, Problem> {
        let ids = self.encode(text)?;
        Ok(if ids.starts_with(&self.prefix) { ids } else { [&self.prefix[..], &ids].concat() })
    }

    /// A text for an embedding model, cut so that it has at most `limit` tokens with those around it.
    pub fn encode_whole(&self, text: &str, limit: usize) -> Result<Vec<u32>, Problem> {
        let mut ids = self.encode(text)?;
        if let Some(padding) = self.roberta_padding()
            && ids.contains(&padding)
        {
            ids = self.encode_with_padding_as_text(text, padding)?;
        }
        ids.truncate(limit.saturating_sub(self.prefix.len() + self.suffix.len()));
        Ok([&self.prefix[..], &ids, &self.suffix].concat())
    }

    pub fn prefix(&self) -> &[u32] {
        &self.prefix
    }

    pub fn suffix(&self) -> &[u32] {
        &self.suffix
    }

    /// The id of `bos_token`, `eos_token` and the like.
    pub fn named_id(&self, name: &str) -> Option<u32> {
        self.id(self.named.get(name)?)
    }

    pub fn id(&self, spelling: &str) -> Option<u32> {
        match &self.splitter {
            Splitter::Library(inner) => inner.token_to_id(spelling),
            Splitter::Foreign(_) => (0..self.size() as u32)
                .find(|id| self.piece(*id).is_some_and(|piece| piece.spelling == spelling)),
        }
    }

    /// `None` for an id that only pads the embedding.
    pub fn piece(&self, id: u32) -> Option<&Piece> {
        self.pieces.get(id as usize)?.as_ref()
    }

    /// One more than the highest id.
    pub fn size(&self) -> usize {
        self.pieces.len()
    }

    /// Forgets the ids from `size` on. A text that has one is then refused.
    pub(super) fn truncate(&mut self, size: usize) {
        self.pieces.truncate(size);
    }

    /// The contents of `tokenizer.json`, in the library's current spelling.
    pub fn definition(&self) -> Value {
        match &self.splitter {
            Splitter::Library(inner) => serde_json::to_value(inner).unwrap_or_default(),
            Splitter::Foreign(_) => Value::Null,
        }
    }

    pub fn rules(&self) -> Rules {
        match &self.splitter {
            Splitter::Library(inner) => Rules::of(inner),
            Splitter::Foreign(_) => Rules::default(),
        }
    }
}

/// The library panics on some malformed files, as it reads them or as it applies them.
pub(super) fn contained<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    outcome.unwrap_or_else(|_| Err("the file cannot be read".into()))
}
