//! The vocabulary inside a GGUF, as llama.cpp applies it.

use std::path::Path;
use std::sync::Arc;

use enginery_model::files::GGUF;
use enginery_model::text::{AddedToken, Alphabet, Foreign, Piece, PieceKind, Text, require_bytes};
use enginery_model::{Files, Problem, Result};
use llama_cpp_sys_2 as sys;

use super::{Devices, Model, owned};

/// What llama.cpp does about special tokens as it splits a text.
#[derive(Clone, Copy, PartialEq)]
enum Specials {
    /// It parses their spellings, and adds those that start and end a text.
    AddAndParse,
    Parse,
    AsText,
}

impl Model {
    /// An engine's weights, and what it makes of text.
    pub fn open(engine: &Path, devices: &Devices, batch_size: usize) -> Result<(Arc<Self>, Arc<Text>)> {
        Self::on(devices, &engine.join(GGUF), &[], batch_size)?.with_text(engine)
    }

    /// What [`Self::open`] gives, for weights that are already loaded.
    pub fn with_text(self: Arc<Self>, engine: &Path) -> Result<(Arc<Self>, Arc<Text>)> {
        let files = Files::in_folder(engine)?;
        let loaded = files.has_tokenizer().then(|| Text::load(&files, None)).transpose()?;
        let text = self.text(loaded, &files)?;
        Ok((self, Arc::new(text)))
    }

    /// All that the engine's `files` and the GGUF say about text. `loaded` is what the files say, if they have a tokenizer.
    pub fn text(self: &Arc<Self>, loaded: Option<Text>, files: &Files) -> Result<Text> {
        let get = |key: &str| self.setting(key);
        let text = match loaded {
            Some(text) => text.with_gguf(get, &[])?,
            None => self.own_text(files)?.with_gguf(get, &self.end_tokens())?,
        };
        Ok(text.fitted(self.vocabulary()))
    }

    /// All at which llama.cpp stops, some of which it knows by their spelling.
    fn end_tokens(&self) -> Vec<u32> {
        // SAFETY: the vocabulary is alive, and the ids are its tokens'.
        let is_end = |id: &u32| unsafe { sys::llama_vocab_is_eog(self.raw_vocabulary(), *id as i32) };
        (0..self.vocabulary() as u32).filter(is_end).collect()
    }

    /// The ids that stock llama.cpp gives a plain prompt, from the vocabulary inside the GGUF.
    pub fn tokenize(&self, text: &str) -> Vec<u32> {
        self.split(text, Specials::AddAndParse)
    }

    fn raw_vocabulary(&self) -> *const sys::llama_vocab {
        // SAFETY: the model is alive, and owns its vocabulary.
        unsafe { sys::llama_model_get_vocab(self.as_ptr()) }
    }

    fn split(&self, text: &str, specials: Specials) -> Vec<u32> {
        let Ok(length) = i32::try_from(text.len()) else { return Vec::new() };
        // SAFETY: both buffers have the lengths that are passed.
        let run = |ids: &mut [i32]| unsafe {
            sys::llama_tokenize(
                self.raw_vocabulary(),
                text.as_ptr().cast(),
                length,
                ids.as_mut_ptr(),
                ids.len() as i32,
                specials == Specials::AddAndParse,
                specials != Specials::AsText,
            )
        };
        let mut ids = vec![0; text.len() + 8];
        let mut count = run(&mut ids);
        // It tells how much room it needs.
        if count < 0 {
            ids.resize(count.unsigned_abs() as usize, 0);
            count = run(&mut ids);
        }
        ids[..count.max(0) as usize].iter().map(|id| *id as u32).collect()
    }

    /// For an engine that has no tokenizer among its `files`.
    fn own_text(self: &Arc<Self>, files: &Files) -> Result<Text> {
        let (vocabulary, ids) = (self.raw_vocabulary(), 0..self.vocabulary() as i32);
        // SAFETY: here and below, the vocabulary is alive, and has tokens, of which the ids are.
        let alphabet = match unsafe { sys::llama_vocab_type(vocabulary) } {
            sys::LLAMA_VOCAB_TYPE_NONE => {
                return Err(Problem::new(
                    "the GGUF has no vocabulary",
                    "put the model's tokenizer.json beside it",
                )
                .into());
            }
            sys::LLAMA_VOCAB_TYPE_SPM | sys::LLAMA_VOCAB_TYPE_UGM => Alphabet::SentencePiece,
            _ => Alphabet::ByteLevel,
        };
        if unsafe { sys::llama_vocab_type(vocabulary) } == sys::LLAMA_VOCAB_TYPE_SPM {
            let all: Vec<_> =
                ids.clone().map(|id| unsafe { owned(sys::llama_vocab_get_text(vocabulary, id)) }).collect();
            require_bytes(all.iter().map(String::as_str))?;
        }
        let pieces: Vec<_> = ids.clone().map(|id| self.piece(id)).collect();
        let (bos, eos) = unsafe { (sys::llama_vocab_bos(vocabulary), sys::llama_vocab_eos(vocabulary)) };
        let named = [("bos_token", bos), ("eos_token", eos)].into_iter().filter_map(|(name, id)| {
            Some((name.to_owned(), pieces.get(usize::try_from(id).ok()?)?.as_ref()?.spelling.clone()))
        });
        let (named, bare, whole) = (named.collect(), self.split("a", Specials::Parse), self.tokenize("a"));
        let before = (0..whole.len()).find(|at| whole[*at..].starts_with(&bare)).unwrap_or(0);
        let (prefix, suffix) =
            (whole[..before].to_vec(), whole.iter().skip(before + bare.len()).copied().collect());
        let splitter = |specials| {
            let model = self.clone();
            Box::new(move |text: &str| model.split(text, specials))
        };
        let (split, split_plain) = (splitter(Specials::Parse), splitter(Specials::AsText));
        let added = ids.clone().filter_map(|id| self.added_token(id)).collect();
        let foreign = Foreign { split, split_plain, added, alphabet, pieces, named, prefix, suffix };
        Text::with(foreign.with_settings(files)?.into(), files, None)
    }

    /// For an id below the vocabulary's size. `None` unless llama.cpp matches the token whole.
    fn added_token(&self, id: i32) -> Option<AddedToken> {
        let vocabulary = self.raw_vocabulary();
        // SAFETY: here and below, the id is a token's.
        let attributes = unsafe { sys::llama_vocab_get_attr(vocabulary, id) };
        let has = |attribute| attributes & attribute != 0;
        let is_special = has(sys::LLAMA_TOKEN_ATTR_CONTROL) || has(sys::LLAMA_TOKEN_ATTR_UNKNOWN);
        if !is_special && !has(sys::LLAMA_TOKEN_ATTR_USER_DEFINED) {
            return None;
        }
        Some(AddedToken {
            id: id as u32,
            spelling: unsafe { owned(sys::llama_vocab_get_text(vocabulary, id)) },
            is_special,
            strips_left: has(sys::LLAMA_TOKEN_ATTR_LSTRIP),
            strips_right: has(sys::LLAMA_TOKEN_ATTR_RSTRIP),
            ..AddedToken::default()
        })
    }

    /// For an id below the vocabulary's size.
    fn piece(&self, id: i32) -> Option<Piece> {
        let vocabulary = self.raw_vocabulary();
        // SAFETY: the id is a token's.
        let (spelling, attributes) = unsafe {
            (owned(sys::llama_vocab_get_text(vocabulary, id)), sys::llama_vocab_get_attr(vocabulary, id))
        };
        // A character that stands for no byte is written out at length.
        let mut bytes = vec![0u8; 32 * spelling.len() + 32];
        // SAFETY: the buffer has the length that is passed.
        let length = unsafe {
            sys::llama_token_to_piece(vocabulary, id, bytes.as_mut_ptr().cast(), bytes.len() as i32, 0, false)
        };
        let kind = if attributes & sys::LLAMA_TOKEN_ATTR_CONTROL == 0 {
            PieceKind::Normal
        } else {
            PieceKind::Special
        };
        let bytes = bytes[..length.max(0) as usize].to_vec();
        (attributes & sys::LLAMA_TOKEN_ATTR_UNUSED == 0).then_some(Piece { spelling, bytes, kind })
    }
}
