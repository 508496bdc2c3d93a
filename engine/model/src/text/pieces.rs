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
    Byte,
    /// Added to the vocabulary, and shown in replies.
    Added,
    /// Added to the vocabulary, and never shown.
    Special,
}

#[derive(Debug, Clone)]
pub struct Piece {
    /// As `tokenizer.json` spells it.
    pub spelling: String,
    /// What it adds to a reply; perhaps a part of a character.
    pub bytes: Vec<u8>,
    pub kind: PieceKind,
}

pub fn alphabet(model: &ModelWrapper, decoder: &str) -> Result<Alphabet, Problem> {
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

pub fn pieces(
    inner: &tokenizers::Tokenizer,
    alphabet: Alphabet,
    named: &BTreeMap<String, String>,
) -> Result<Vec<Option<Piece>>, Problem> {
    let bytes_of = byte_level_alphabet();
    // In the order of the ids, so that what is read together later lies together in memory.
    let mut vocabulary = Vec::from_iter(inner.get_model().get_vocab());
    vocabulary.sort_unstable_by_key(|(_, id)| *id);
    let normal = vocabulary.iter().map(|(spelling, id)| {
        let (spelling, id) = (spelling.clone(), *id);
        let byte = spelling.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        let (bytes, kind) = match (alphabet, byte.and_then(|hex| u8::from_str_radix(hex, 16).ok())) {
            (Alphabet::SentencePiece, Some(byte)) => (vec![byte], PieceKind::Byte),
            (Alphabet::SentencePiece | Alphabet::Unigram, _) => {
                (spelling.replace('▁', " ").into(), PieceKind::Normal)
            }
            (Alphabet::WordPiece, _) => (
                spelling.strip_prefix("##").map_or(format!(" {spelling}"), String::from).into(),
                PieceKind::Normal,
            ),
            (Alphabet::ByteLevel, _) => {
                let bytes: Option<Vec<u8>> = spelling.chars().map(|c| bytes_of.get(&c).copied()).collect();
                (bytes.unwrap_or_else(|| spelling.clone().into()), PieceKind::Normal)
            }
        };
        (id, Piece { spelling, bytes, kind })
    });
    let added = inner.get_added_tokens_decoder().into_iter().map(|(id, token)| {
        let spelling = token.content;
        let (bytes, kind) = if token.special || named.values().any(|name| *name == spelling) {
            (Vec::new(), PieceKind::Special)
        } else if alphabet == Alphabet::SentencePiece {
            (spelling.replace('▁', " ").into(), PieceKind::Added)
        } else {
            (spelling.clone().into(), PieceKind::Added)
        };
        (id, Piece { spelling, bytes, kind })
    });
    let mut pieces = Vec::new();
    for (id, piece) in normal.chain(added) {
        let id = id as usize;
        if id >= MAX_WIDTH {
            return Err(Problem::malformed(
                TOKENIZER,
                format!("the token id {id} is beyond the limit of {MAX_WIDTH}"),
            ));
        }
        pieces.resize(pieces.len().max(id + 1), None);
        pieces[id] = Some(piece);
    }
    Ok(pieces)
}

/// Printable bytes stand for themselves; the others take the characters from U+0100 on, in order.
pub fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..=255));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}

/// llama.cpp aborts on a text with a byte that its SentencePiece vocabulary cannot spell.
pub fn require_bytes<'a>(spellings: impl Iterator<Item = &'a str>) -> Result<(), Problem> {
    let short: HashSet<_> = spellings.filter(|spelling| spelling.len() <= "<0x00>".len()).collect();
    let is_spelt = |byte: &u8| {
        short.contains(&*format!("<0x{byte:02X}>"))
            || (matches!(byte, 1..0x80) && short.contains(&*char::from(*byte).to_string()))
    };
    // UTF-8 has no others.
    match (0..0xc0).chain(0xc2..=0xf4).find(|byte| !is_spelt(byte)) {
        None => Ok(()),
        Some(byte) => Err(Problem::new(
            format!("the vocabulary lacks the token `<0x{byte:02X}>`, which llama.cpp needs"),
            "keep the byte tokens when a vocabulary is pruned",
        )),
    }
}
