//! A model's tokenizer, which either the `tokenizers` library or the runtime applies.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{AddedToken, Alphabet, Piece, PieceKind, TokenizerRules};
use crate::files::TOKENIZER;
use crate::{Problem, Result};

/// Turns a text into token ids, and tells what each id stands for.
pub struct Tokenizer {
    pub(super) backend: TokenizerBackend,
    pub alphabet: Alphabet,
    /// Whether decoding drops the space before a text's first word.
    pub strips_first_space: bool,
    /// The piece for each id.
    pub(super) pieces: Vec<Option<Piece>>,
    /// The spellings of `bos_token`, `eos_token` and the other named tokens, as templates see them.
    pub named: BTreeMap<String, String>,
    /// What a plain prompt starts with: most often the BOS token, or nothing.
    pub(super) prefix: Vec<u32>,
    /// What ends a whole text, as an embedding model sees it.
    pub(super) suffix: Vec<u32>,
    /// The BOS of a model that is erratic without one, even if its tokenizer leaves it to the chat template.
    pub(super) required_bos: Option<u32>,
}

/// What applies the vocabulary: the `tokenizers` library, or llama.cpp.
pub(super) enum TokenizerBackend {
    Library(Box<tokenizers::Tokenizer>),
    Runtime(RuntimeBackend),
}

/// The parts of a [`RuntimeVocabulary`] that tokenize a text.
pub(super) struct RuntimeBackend {
    encode: EncodeFn,
    pub encode_plain: EncodeFn,
    added_tokens: Vec<AddedToken>,
}

/// Gives a text's ids, and adds no special tokens around them.
pub type EncodeFn = Box<dyn Fn(&str) -> Vec<u32> + Send + Sync>;

/// A vocabulary that only the runtime can apply: the one inside a ready GGUF. Its last five fields are those of
/// [`Tokenizer`].
pub struct RuntimeVocabulary {
    /// This encoder reads the spelling of a special token as that token.
    pub encode: EncodeFn,
    /// This encoder reads the spelling of a special token as plain text.
    pub encode_plain: EncodeFn,
    pub added: Vec<AddedToken>,
    pub alphabet: Alphabet,
    pub pieces: Vec<Option<Piece>>,
    pub named: BTreeMap<String, String>,
    pub prefix: Vec<u32>,
    pub suffix: Vec<u32>,
}

impl From<RuntimeVocabulary> for Tokenizer {
    fn from(vocabulary: RuntimeVocabulary) -> Self {
        let backend = RuntimeBackend {
            encode: vocabulary.encode,
            encode_plain: vocabulary.encode_plain,
            added_tokens: vocabulary.added,
        };
        Self {
            backend: TokenizerBackend::Runtime(backend),
            alphabet: vocabulary.alphabet,
            strips_first_space: vocabulary.alphabet != Alphabet::ByteLevel,
            pieces: vocabulary.pieces,
            named: vocabulary.named,
            prefix: vocabulary.prefix,
            suffix: vocabulary.suffix,
            required_bos: None,
        }
    }
}

impl Tokenizer {
    /// The ids of a text, with no special tokens added around them.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Problem> {
        let ids = match &self.backend {
            TokenizerBackend::Runtime(runtime) => (runtime.encode)(text),
            TokenizerBackend::Library(library) => catch_panics(|| library.encode_fast(text, false))
                .map_err(|cause| Problem::malformed(TOKENIZER, cause))?
                .get_ids()
                .to_vec(),
        };
        self.require_weights(&ids)?;
        Ok(ids)
    }

    /// Refuses the ids that [`Self::truncate`] has dropped.
    pub(super) fn require_weights(&self, ids: &[u32]) -> Result<(), Problem> {
        let TokenizerBackend::Library(library) = &self.backend else { return Ok(()) };
        let Some(id) = ids.iter().find(|id| **id as usize >= self.size()) else { return Ok(()) };
        let spelling = library.id_to_token(*id).unwrap_or_default();
        Err(Problem::new(
            format!("the model has no weights for the token `{spelling}`"),
            "leave it out of the text",
        ))
    }

    pub(super) fn added_tokens(&self) -> Vec<AddedToken> {
        let library = match &self.backend {
            TokenizerBackend::Runtime(runtime) => return runtime.added_tokens.clone(),
            TokenizerBackend::Library(library) => library,
        };
        let tokens = library.get_added_tokens_decoder().into_iter().map(|(id, token)| AddedToken {
            id,
            is_special: token.special || self.piece(id).is_some_and(|piece| piece.kind == PieceKind::Special),
            strips_left: token.lstrip,
            strips_right: token.rstrip,
            is_single_word: token.single_word,
            is_normalized: token.normalized,
            spelling: token.content,
        });
        tokens.collect()
    }

    /// What starts a text that the model is measured or calibrated on.
    fn document_prefix(&self) -> &[u32] {
        if self.prefix.is_empty() { self.required_bos.as_slice() } else { &self.prefix }
    }

    /// Cuts ids into windows of at most `size`. Each starts as a document does, since a model that wants a BOS is
    /// erratic without it.
    pub fn windows(&self, ids: &[u32], size: usize) -> Vec<Vec<u32>> {
        let prefix = self.document_prefix();
        let chunks = self.strip_prefix(ids).chunks(size.saturating_sub(prefix.len()).max(1));
        chunks.map(|chunk| [prefix, chunk].concat()).collect()
    }

    /// The ids without the prefix of a document, if they start with it.
    pub fn strip_prefix<'a>(&self, ids: &'a [u32]) -> &'a [u32] {
        ids.strip_prefix(self.document_prefix()).unwrap_or(ids)
    }

    /// Encodes a text that the model is measured on, as one window of any length.
    pub fn encode_document(&self, text: &str) -> Result<Vec<u32>, Problem> {
        let ids = self.encode(text)?;
        Ok([self.document_prefix(), self.strip_prefix(&ids)].concat())
    }

    /// Encodes a plain prompt. It starts with one BOS if the model wants one, whether or not the text has it.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>, Problem> {
        let ids = self.encode(text)?;
        Ok(if ids.starts_with(&self.prefix) { ids } else { [&self.prefix[..], &ids].concat() })
    }

    /// Encodes a text for an embedding model. It is cut to at most `limit` tokens, prefix and suffix included.
    pub fn encode_for_embedding(&self, text: &str, limit: usize) -> Result<Vec<u32>, Problem> {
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

    /// The id of the token with exactly this spelling.
    pub fn id(&self, spelling: &str) -> Option<u32> {
        match &self.backend {
            TokenizerBackend::Library(library) => library.token_to_id(spelling),
            TokenizerBackend::Runtime(_) => (0..self.size() as u32)
                .find(|id| self.piece(*id).is_some_and(|piece| piece.spelling == spelling)),
        }
    }

    /// What an id stands for, or `None` for an id that only pads the embedding.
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

    /// The contents of `tokenizer.json`, as the library writes it today. It is null for a runtime's vocabulary.
    pub fn to_json(&self) -> Value {
        match &self.backend {
            TokenizerBackend::Library(library) => serde_json::to_value(library).unwrap_or_default(),
            TokenizerBackend::Runtime(_) => Value::Null,
        }
    }

    pub fn rules(&self) -> TokenizerRules {
        match &self.backend {
            TokenizerBackend::Library(library) => TokenizerRules::from_library(library),
            TokenizerBackend::Runtime(_) => TokenizerRules::default(),
        }
    }
}

/// Turns a panic into an error. The library panics on some malformed files, as it reads them or as it applies them.
pub(super) fn catch_panics<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    outcome.unwrap_or_else(|_| Err("the file cannot be read".into()))
}
