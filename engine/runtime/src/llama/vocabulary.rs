//! The vocabulary inside a GGUF, as llama.cpp applies it.

use std::path::Path;
use std::sync::Arc;

use enginery_model::files::GGUF;
use enginery_model::text::{
    AddedToken, Alphabet, Piece, PieceKind, RuntimeVocabulary, TextProcessor, require_bytes,
};
use enginery_model::{Files, Problem, Result};
use llama_cpp_sys_2 as sys;

use super::devices::Devices;
use super::ffi::string_from_c;
use super::model::LlamaModel;

/// What llama.cpp does about special tokens as it splits a text.
#[derive(Clone, Copy, PartialEq)]
enum SpecialTokens {
    /// llama.cpp reads their spellings as tokens, and adds the special tokens that start and end a text.
    AddAndParse,
    /// llama.cpp reads their spellings as tokens.
    Parse,
    /// llama.cpp treats their spellings as plain text.
    AsText,
}

/// An engine's loaded weights, with its tokenizer and template.
pub struct OpenEngine {
    pub model: Arc<LlamaModel>,
    pub text: Arc<TextProcessor>,
}

impl LlamaModel {
    /// Loads an engine's weights, and its tokenizer, chat template and generation defaults.
    pub fn open(engine: &Path, devices: &Devices, batch_size: usize) -> Result<OpenEngine> {
        // No LoRA adapters are loaded.
        Self::load_on(devices, &engine.join(GGUF), &[], batch_size)?.with_text(engine)
    }

    /// Like [`Self::open`], for weights that are already loaded.
    pub fn with_text(self: Arc<Self>, engine: &Path) -> Result<OpenEngine> {
        let files = Files::in_folder(engine)?;
        let loaded = if files.has_tokenizer() { Some(TextProcessor::load(&files, None)?) } else { None };
        let text = self.text(loaded, &files)?;
        Ok(OpenEngine { model: self, text: Arc::new(text) })
    }

    /// Combines what the engine's `files` and the GGUF say about text. `loaded` is the result of loading the files, if
    /// they have a tokenizer.
    pub fn text(self: &Arc<Self>, loaded: Option<TextProcessor>, files: &Files) -> Result<TextProcessor> {
        let metadata = |key: &str| self.metadata(key);
        let text = match loaded {
            // llama.cpp's own end tokens are added only if its vocabulary is the one in use.
            Some(text) => text.with_gguf(metadata, &[])?,
            None => self.text_from_gguf(files)?.with_gguf(metadata, &self.end_tokens())?,
        };
        Ok(text.truncated_to_embedding(self.vocabulary_size()))
    }

    /// The tokens at which llama.cpp stops. It recognizes some of them by their spelling.
    fn end_tokens(&self) -> Vec<u32> {
        // SAFETY: The vocabulary is alive, and the ids are its tokens'.
        let is_end = |id: &u32| unsafe { sys::llama_vocab_is_eog(self.raw_vocabulary(), *id as i32) };
        (0..self.vocabulary_size() as u32).filter(is_end).collect()
    }

    /// The ids that stock llama.cpp gives a plain prompt, from the vocabulary inside the GGUF.
    pub fn tokenize(&self, text: &str) -> Vec<u32> {
        self.split(text, SpecialTokens::AddAndParse)
    }

    fn raw_vocabulary(&self) -> *const sys::llama_vocab {
        // SAFETY: The model is alive, and owns its vocabulary.
        unsafe { sys::llama_model_get_vocab(self.as_ptr()) }
    }

    fn split(&self, text: &str, specials: SpecialTokens) -> Vec<u32> {
        let Ok(length) = i32::try_from(text.len()) else { return Vec::new() };
        // SAFETY: Both buffers have the lengths that are passed.
        let run = |ids: &mut [i32]| unsafe {
            sys::llama_tokenize(
                self.raw_vocabulary(),
                text.as_ptr().cast(),
                length,
                ids.as_mut_ptr(),
                ids.len() as i32,
                specials == SpecialTokens::AddAndParse,
                specials != SpecialTokens::AsText,
            )
        };
        let mut ids = vec![0; text.len() + 8];
        let mut count = run(&mut ids);
        // A negative count is the size of the buffer that llama.cpp needs.
        if count < 0 {
            ids.resize(count.unsigned_abs() as usize, 0);
            count = run(&mut ids);
        }
        ids[..count.max(0) as usize].iter().map(|id| *id as u32).collect()
    }

    /// Builds a tokenizer on the GGUF's vocabulary, for an engine that has none among its `files`.
    fn text_from_gguf(self: &Arc<Self>, files: &Files) -> Result<TextProcessor> {
        let vocabulary = self.raw_vocabulary();
        let ids = 0..self.vocabulary_size() as i32;
        // SAFETY: The vocabulary is alive.
        let vocabulary_type = unsafe { sys::llama_vocab_type(vocabulary) };
        let alphabet = match vocabulary_type {
            sys::LLAMA_VOCAB_TYPE_NONE => {
                let hint = "put the model's tokenizer.json beside it";
                return Err(Problem::new("the GGUF has no vocabulary", hint).into());
            }
            sys::LLAMA_VOCAB_TYPE_SPM | sys::LLAMA_VOCAB_TYPE_UGM => Alphabet::SentencePiece,
            _ => Alphabet::ByteLevel,
        };
        if vocabulary_type == sys::LLAMA_VOCAB_TYPE_SPM {
            let spellings: Vec<String> = ids.clone().map(|id| self.spelling(id)).collect();
            require_bytes(spellings.iter().map(String::as_str))?;
        }
        let pieces: Vec<_> = ids.clone().map(|id| self.piece(id)).collect();

        // SAFETY: The vocabulary is alive, and has tokens.
        let bos = unsafe { sys::llama_vocab_bos(vocabulary) };
        // SAFETY: The vocabulary is alive, and has tokens.
        let eos = unsafe { sys::llama_vocab_eos(vocabulary) };
        let mut named = std::collections::BTreeMap::new();
        for (name, id) in [("bos_token", bos), ("eos_token", eos)] {
            if let Ok(index) = usize::try_from(id)
                && let Some(Some(piece)) = pieces.get(index)
            {
                named.insert(name.to_owned(), piece.spelling.clone());
            }
        }

        // A sample shows which tokens llama.cpp adds before and after a text.
        let bare = self.split("a", SpecialTokens::Parse);
        let framed = self.tokenize("a");
        let prefix_length = (0..framed.len()).find(|start| framed[*start..].starts_with(&bare)).unwrap_or(0);
        let prefix = framed[..prefix_length].to_vec();
        let suffix = framed.iter().skip(prefix_length + bare.len()).copied().collect();

        let splitter = |specials| {
            let model = self.clone();
            Box::new(move |text: &str| model.split(text, specials))
        };
        let split = splitter(SpecialTokens::Parse);
        let split_plain = splitter(SpecialTokens::AsText);
        let added = ids.clone().filter_map(|id| self.added_token(id)).collect();
        let foreign = RuntimeVocabulary {
            encode: split,
            encode_plain: split_plain,
            added,
            alphabet,
            pieces,
            named,
            prefix,
            suffix,
        };
        TextProcessor::with_tokenizer(foreign.with_settings(files)?.into(), files, None)
    }

    /// A token's spelling. The id must be below the vocabulary's size, here and in the functions that follow.
    fn spelling(&self, id: i32) -> String {
        // SAFETY: The vocabulary is alive, and has a token with this id.
        unsafe { string_from_c(sys::llama_vocab_get_text(self.raw_vocabulary(), id)) }
    }

    fn attributes(&self, id: i32) -> sys::llama_token_attr {
        // SAFETY: The vocabulary is alive, and has a token with this id.
        unsafe { sys::llama_vocab_get_attr(self.raw_vocabulary(), id) }
    }

    /// Describes a token that llama.cpp matches whole, before it splits the rest of a text.
    fn added_token(&self, id: i32) -> Option<AddedToken> {
        let attributes = self.attributes(id);
        let has = |attribute| attributes & attribute != 0;
        let is_special = has(sys::LLAMA_TOKEN_ATTR_CONTROL) || has(sys::LLAMA_TOKEN_ATTR_UNKNOWN);
        if !is_special && !has(sys::LLAMA_TOKEN_ATTR_USER_DEFINED) {
            return None;
        }
        Some(AddedToken {
            id: id as u32,
            spelling: self.spelling(id),
            is_special,
            strips_left: has(sys::LLAMA_TOKEN_ATTR_LSTRIP),
            strips_right: has(sys::LLAMA_TOKEN_ATTR_RSTRIP),
            ..AddedToken::default()
        })
    }

    /// Describes a token, or returns `None` if the id is unused.
    fn piece(&self, id: i32) -> Option<Piece> {
        let vocabulary = self.raw_vocabulary();
        let attributes = self.attributes(id);
        if attributes & sys::LLAMA_TOKEN_ATTR_UNUSED != 0 {
            return None;
        }
        let spelling = self.spelling(id);
        // The buffer is generous, because llama.cpp writes a long placeholder for a character that stands for no byte.
        let mut bytes = vec![0u8; 32 * spelling.len() + 32];
        // SAFETY: The buffer has the length that is passed.
        let length = unsafe {
            sys::llama_token_to_piece(vocabulary, id, bytes.as_mut_ptr().cast(), bytes.len() as i32, 0, false)
        };
        let kind = if attributes & sys::LLAMA_TOKEN_ATTR_CONTROL == 0 {
            PieceKind::Normal
        } else {
            PieceKind::Special
        };
        let bytes = bytes[..length.max(0) as usize].to_vec();
        Some(Piece { spelling, bytes, kind })
    }
}
