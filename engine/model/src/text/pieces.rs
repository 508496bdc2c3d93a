//! What each token of a vocabulary stands for.

use std::collections::{BTreeMap, HashMap, HashSet};

use tokenizers::{Model, ModelWrapper};

use crate::Problem;
use crate::config::MAX_WIDTH;
use crate::files::TOKENIZER;

/// How a vocabulary spells bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Alphabet {
    /// GPT-2's: one printable character for each byte.
    ByteLevel,
    /// SentencePiece's: `▁` for a space, and `<0xNN>` for what has no token.
    SentencePiece,
    /// `▁` for a space, and an unknown token for the rest.
    Unigram,
    /// BERT's: `##` marks a piece within a word.
    WordPiece,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PieceKind {
    Normal,
    /// SentencePiece's fallback token for one byte.
    Byte,
    /// Added to the vocabulary, and shown in replies.
    Added,
    /// Added to the vocabulary, and never shown.
    Special,
}

/// One token of a vocabulary.
#[derive(Debug, Clone)]
pub struct Piece {
    /// The token as `tokenizer.json` spells it.
    pub spelling: String,
    /// What it adds to a reply. That may be only a part of a character.
    pub bytes: Vec<u8>,
    pub kind: PieceKind,
}

/// `decoder` is the tokenizer's decoder as JSON.
pub fn detect_alphabet(model: &ModelWrapper, decoder: &str) -> Result<Alphabet, Problem> {
    if matches!(model, ModelWrapper::WordPiece(_)) {
        Ok(Alphabet::WordPiece)
    } else if matches!(model, ModelWrapper::Unigram(_)) {
        Ok(Alphabet::Unigram)
    } else if decoder.contains("\"ByteLevel\"") {
        Ok(Alphabet::ByteLevel)
    } else if decoder.contains("\"ByteFallback\"") {
        Ok(Alphabet::SentencePiece)
    } else {
        Err(Problem::new(
            format!("{TOKENIZER}: the decoder {decoder} is not supported"),
            "byte-level BPE, SentencePiece BPE with byte fallback, Unigram and WordPiece are supported",
        ))
    }
}

/// The piece for each id. An added token that is among the `named` ones counts as special.
pub fn read_pieces(
    library: &tokenizers::Tokenizer,
    alphabet: Alphabet,
    named: &BTreeMap<String, String>,
) -> Result<Vec<Option<Piece>>, Problem> {
    let byte_of_character = byte_level_alphabet();
    // The pieces are allocated in the order of their ids, so that those which are read together lie together in memory.
    let mut vocabulary = Vec::from_iter(library.get_model().get_vocab());
    vocabulary.sort_unstable_by_key(|(_, id)| *id);
    let mut pieces = Vec::new();
    for (spelling, id) in &vocabulary {
        set_piece(&mut pieces, *id, ordinary_piece(spelling, alphabet, &byte_of_character))?;
    }
    for (id, token) in library.get_added_tokens_decoder() {
        let spelling = token.content;
        let piece = if token.special || named.values().any(|named_spelling| *named_spelling == spelling) {
            Piece { bytes: Vec::new(), kind: PieceKind::Special, spelling }
        } else if alphabet == Alphabet::SentencePiece {
            Piece { bytes: spelling.replace('▁', " ").into(), kind: PieceKind::Added, spelling }
        } else {
            Piece { bytes: spelling.clone().into(), kind: PieceKind::Added, spelling }
        };
        set_piece(&mut pieces, id, piece)?;
    }
    Ok(pieces)
}

fn set_piece(pieces: &mut Vec<Option<Piece>>, id: u32, piece: Piece) -> Result<(), Problem> {
    let id = id as usize;
    if id >= MAX_WIDTH {
        return Err(Problem::malformed(
            TOKENIZER,
            format!("the token id {id} is beyond the limit of {MAX_WIDTH}"),
        ));
    }
    pieces.resize(pieces.len().max(id + 1), None);
    pieces[id] = Some(piece);
    Ok(())
}

/// Decodes a token that is not an added one.
fn ordinary_piece(spelling: &str, alphabet: Alphabet, byte_of_character: &HashMap<char, u8>) -> Piece {
    if alphabet == Alphabet::SentencePiece
        && let Some(byte) = parse_byte_token(spelling)
    {
        return Piece { spelling: spelling.into(), bytes: vec![byte], kind: PieceKind::Byte };
    }
    let bytes = match alphabet {
        Alphabet::SentencePiece | Alphabet::Unigram => spelling.replace('▁', " ").into(),
        Alphabet::WordPiece => match spelling.strip_prefix("##") {
            Some(within_word) => within_word.into(),
            None => format!(" {spelling}").into(),
        },
        Alphabet::ByteLevel => {
            let decoded: Option<Vec<u8>> =
                spelling.chars().map(|character| byte_of_character.get(&character).copied()).collect();
            decoded.unwrap_or_else(|| spelling.into())
        }
    };
    Piece { spelling: spelling.into(), bytes, kind: PieceKind::Normal }
}

/// Reads a token of the form `<0x0A>`.
fn parse_byte_token(spelling: &str) -> Option<u8> {
    let hex = spelling.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(hex, 16).ok()
}

/// GPT-2's map from characters to bytes. Printable bytes stand for themselves, and the others take the characters
/// from U+0100 on, in order.
pub fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..=255));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}

/// Refuses a SentencePiece vocabulary that cannot spell every byte. llama.cpp aborts on a text with such a byte.
pub fn require_bytes<'a>(spellings: impl Iterator<Item = &'a str>) -> Result<(), Problem> {
    let short_spellings: HashSet<_> = spellings.filter(|spelling| spelling.len() <= "<0x00>".len()).collect();
    let has_token = |byte: &u8| {
        short_spellings.contains(&*format!("<0x{byte:02X}>"))
            || (matches!(byte, 1..0x80) && short_spellings.contains(&*char::from(*byte).to_string()))
    };
    // No other bytes occur in UTF-8.
    match (0..0xc0).chain(0xc2..=0xf4).find(|byte| !has_token(byte)) {
        None => Ok(()),
        Some(byte) => Err(Problem::new(
            format!("the vocabulary lacks the token `<0x{byte:02X}>`, which llama.cpp needs"),
            "keep the byte tokens when a vocabulary is pruned",
        )),
    }
}
