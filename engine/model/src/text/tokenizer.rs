use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;

use serde_json::{Map, Value};
use tokenizers::{AddedToken, Model};

use crate::config::MAX_WIDTH;
use crate::files::{SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG};
use crate::{Files, Problem, Result};

/// How a vocabulary spells bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Alphabet {
    /// GPT-2's: one printable character for each byte.
    ByteLevel,
    /// SentencePiece's: `▁` for a space, and `<0xNN>` for what has no token.
    SentencePiece,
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

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    pub alphabet: Alphabet,
    /// Decoding drops the space before a text's first word.
    pub strips_first_space: bool,
    pieces: Vec<Option<Piece>>,
    /// `bos_token`, `eos_token` and their kin, as templates see them.
    pub(super) named: BTreeMap<String, String>,
    /// What a plain prompt starts with: the BOS token, or nothing.
    prefix: Vec<u32>,
}

fn malformed(cause: impl std::fmt::Display) -> Problem {
    Problem::malformed(TOKENIZER, cause)
}

impl Tokenizer {
    pub fn load(files: &Files) -> Result<Self> {
        files.path(TOKENIZER)?;
        let source = files.text(TOKENIZER)?.unwrap_or_default();
        // The library panics on some malformed files.
        let mut inner = std::panic::catch_unwind(|| tokenizers::Tokenizer::from_str(&source))
            .map_err(|_| malformed("the file cannot be read"))?
            .map_err(malformed)?;
        // Training settings that a saved tokenizer may still carry would cut prompts silently.
        inner.with_truncation(None).map_err(malformed)?.with_padding(None);
        let config = files.object(TOKENIZER_CONFIG)?;
        add_configured_tokens(&mut inner, &config)?;

        let mut named = BTreeMap::new();
        for (key, value) in files.object(SPECIAL_TOKENS)?.iter().chain(&config) {
            if let (true, Some(token)) =
                (key.ends_with("_token"), value.get("content").unwrap_or(value).as_str())
            {
                named.insert(key.clone(), token.to_owned());
            }
        }
        let decoder = serde_json::to_string(&inner.get_decoder()).unwrap_or_default();
        let (alphabet, strips_first_space) = (alphabet(&decoder)?, decoder.contains("\"Strip\""));
        let pieces = pieces(&inner, alphabet, &named)?;
        let mut tokenizer = Self { inner, alphabet, strips_first_space, pieces, named, prefix: Vec::new() };

        let probe = tokenizer.inner.encode("a", true).map_err(malformed)?;
        let added = probe.get_special_tokens_mask().iter().take_while(|added| **added == 1).count();
        tokenizer.prefix = probe.get_ids()[..added].to_vec();
        if added == 0 && config.get("add_bos_token") == Some(&Value::Bool(true)) {
            tokenizer.prefix.extend(tokenizer.named_id("bos_token"));
        }
        Ok(tokenizer)
    }

    /// The text's ids and nothing else.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Problem> {
        Ok(self.inner.encode_fast(text, false).map_err(malformed)?.get_ids().to_vec())
    }

    /// A plain prompt: it starts with one BOS if the model wants one, whether or not the text has it.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>, Problem> {
        let ids = self.encode(text)?;
        Ok(if ids.starts_with(&self.prefix) { ids } else { [&self.prefix[..], &ids].concat() })
    }

    pub fn prefix(&self) -> &[u32] {
        &self.prefix
    }

    /// The id of `bos_token`, `eos_token` and the like.
    pub fn named_id(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(self.named.get(name)?)
    }

    /// `None` for an id that only pads the embedding.
    pub fn piece(&self, id: u32) -> Option<&Piece> {
        self.pieces.get(id as usize)?.as_ref()
    }

    /// One more than the highest id.
    pub fn size(&self) -> usize {
        self.pieces.len()
    }

    /// The contents of `tokenizer.json`, in the library's current spelling.
    pub fn definition(&self) -> Value {
        serde_json::to_value(&self.inner).unwrap_or_default()
    }
}

/// `transformers` also honours tokens that only `tokenizer_config.json` lists.
fn add_configured_tokens(inner: &mut tokenizers::Tokenizer, config: &Map<String, Value>) -> Result<()> {
    let listed = config.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
    let listed: BTreeMap<u32, &Value> =
        listed.filter_map(|(id, token)| Some((id.parse().ok()?, token))).collect();
    for (id, token) in listed {
        let Some(content) = token["content"].as_str() else { continue };
        if inner.token_to_id(content).is_none() {
            let flag = |key: &str| token[key].as_bool().unwrap_or(false);
            let added =
                AddedToken::from(content, flag("special")).lstrip(flag("lstrip")).rstrip(flag("rstrip"));
            inner.add_tokens([added.normalized(flag("normalized"))]).map_err(malformed)?;
        }
        if inner.token_to_id(content) != Some(id) {
            let cause = format!("`{content}` has the id {id} here, but another in {TOKENIZER}");
            return Err(Problem::malformed(TOKENIZER_CONFIG, cause).into());
        }
    }
    Ok(())
}

fn alphabet(decoder: &str) -> Result<Alphabet, Problem> {
    if decoder.contains("\"ByteLevel\"") {
        Ok(Alphabet::ByteLevel)
    } else if decoder.contains("\"ByteFallback\"") {
        Ok(Alphabet::SentencePiece)
    } else {
        Err(Problem::new(
            format!("{TOKENIZER}: the decoder {decoder} is not supported"),
            "byte-level BPE, and SentencePiece BPE with byte fallback, are supported",
        ))
    }
}

fn pieces(
    inner: &tokenizers::Tokenizer,
    alphabet: Alphabet,
    named: &BTreeMap<String, String>,
) -> Result<Vec<Option<Piece>>, Problem> {
    let bytes_of = byte_level_alphabet();
    let normal = inner.get_model().get_vocab().into_iter().map(|(spelling, id)| {
        let byte = spelling.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        let (bytes, kind) = match (alphabet, byte.and_then(|hex| u8::from_str_radix(hex, 16).ok())) {
            (Alphabet::SentencePiece, Some(byte)) => (vec![byte], PieceKind::Byte),
            (Alphabet::SentencePiece, None) => (spelling.replace('▁', " ").into(), PieceKind::Normal),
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
            return Err(malformed(format!("the token id {id} is beyond the limit of {MAX_WIDTH}")));
        }
        pieces.resize(pieces.len().max(id + 1), None);
        pieces[id] = Some(piece);
    }
    Ok(pieces)
}

/// Printable bytes stand for themselves; the others take the characters from U+0100 on, in order.
fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..=255));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}
