use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::parsing::parse;
use super::pieces::{alphabet, pieces};
use super::{Alphabet, Piece, Rules, conversion};
use crate::files::{ADDED_TOKENS, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG};
use crate::{Files, Problem, Result};

/// The usual spellings, for a tokenizer that comes without any config.
const USUAL_NAMES: [(&str, [&str; 2]); 3] = [
    ("bos_token", ["<s>", "<|begin_of_text|>"]),
    ("eos_token", ["</s>", "<|end_of_text|>"]),
    ("unk_token", ["<unk>", "[UNK]"]),
];

/// Llama 2's has 12.
const MAX_GROWTH: usize = 1024;

pub struct Tokenizer {
    splitter: Splitter,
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

enum Splitter {
    Library(Box<tokenizers::Tokenizer>),
    Foreign(Split),
}

/// Gives a text's ids and nothing else.
pub type Split = Box<dyn Fn(&str) -> Vec<u32> + Send + Sync>;

/// A vocabulary that only the runtime can apply: that inside a ready GGUF.
pub struct Foreign {
    pub split: Split,
    pub alphabet: Alphabet,
    pub pieces: Vec<Option<Piece>>,
    pub named: BTreeMap<String, String>,
    pub prefix: Vec<u32>,
    pub suffix: Vec<u32>,
}

impl From<Foreign> for Tokenizer {
    fn from(Foreign { split, alphabet, pieces, named, prefix, suffix }: Foreign) -> Self {
        let strips_first_space = alphabet != Alphabet::ByteLevel;
        Self {
            splitter: Splitter::Foreign(split),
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
    pub fn load(files: &Files) -> Result<Self> {
        let config = Value::from(files.object(TOKENIZER_CONFIG)?);
        let (file, source) = conversion::definition(files, &config)?;
        let malformed = |cause| Problem::malformed(file, cause);
        let mut inner = contained(|| parse(&source)).map_err(malformed)?;
        if growth(&json!([inner.get_normalizer(), inner.get_pre_tokenizer()])) > MAX_GROWTH {
            let cause =
                format!("its replacements could lengthen a text beyond the limit of {MAX_GROWTH} times");
            return Err(malformed(cause.into()).into());
        }
        // Training settings that a saved tokenizer may still carry would cut prompts silently.
        inner.with_truncation(None).map_err(malformed)?.with_padding(None);
        add_configured_tokens(&mut inner, &config, files)?;

        let mut named = BTreeMap::new();
        for (key, spellings) in USUAL_NAMES.into_iter().filter(|_| file != TOKENIZER) {
            let spelling = spellings.into_iter().find(|spelling| inner.token_to_id(spelling).is_some());
            named.extend(spelling.map(|spelling| (key.into(), spelling.into())));
        }
        for (key, value) in
            files.object(SPECIAL_TOKENS)?.iter().chain(config.as_object().into_iter().flatten())
        {
            if let (true, Some(token)) =
                (key.ends_with("_token"), value.get("content").unwrap_or(value).as_str())
            {
                named.insert(key.clone(), token.to_owned());
            }
        }
        let decoder = serde_json::to_string(&inner.get_decoder()).unwrap_or_default();
        let (alphabet, strips_first_space) =
            (alphabet(inner.get_model(), &decoder)?, decoder.contains("\"Strip\""));
        let pieces = pieces(&inner, alphabet, &named)?;

        let probe = contained(|| inner.encode("a", true)).map_err(malformed)?;
        let (ids, mask) = (probe.get_ids(), probe.get_special_tokens_mask());
        let before = mask.iter().take_while(|added| **added == 1).count();
        let after = mask[before..].iter().rev().take_while(|added| **added == 1).count();
        let (prefix, suffix) = (ids[..before].to_vec(), ids[ids.len() - after..].to_vec());
        let splitter = Splitter::Library(inner.into());
        let mut tokenizer = Self { splitter, alphabet, strips_first_space, pieces, named, prefix, suffix };
        if before == 0 && config["add_bos_token"] == true {
            tokenizer.prefix.extend(tokenizer.named_id("bos_token"));
        }
        Ok(tokenizer)
    }

    /// The text's ids and nothing else.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Problem> {
        match &self.splitter {
            Splitter::Foreign(split) => Ok(split(text)),
            Splitter::Library(inner) => match contained(|| inner.encode_fast(text, false)) {
                Ok(encoding) => match encoding.get_ids().iter().find(|id| **id as usize >= self.size()) {
                    None => Ok(encoding.get_ids().to_vec()),
                    Some(id) => Err(Problem::new(
                        format!(
                            "the model has no weights for the token `{}`",
                            inner.id_to_token(*id).unwrap_or_default()
                        ),
                        "leave it out of the text",
                    )),
                },
                Err(cause) => Err(Problem::malformed(TOKENIZER, cause)),
            },
        }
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
fn contained<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    outcome.unwrap_or_else(|_| Err("the file cannot be read".into()))
}

/// How many times as long these steps can make a text: each works on what the one before wrote.
fn growth(steps: &Value) -> usize {
    if let Some(all) =
        steps.as_array().or(steps["normalizers"].as_array()).or(steps["pretokenizers"].as_array())
    {
        return all.iter().map(growth).fold(1, usize::saturating_mul);
    }
    let length = |text: &Value| text.as_str().map_or(0, str::len);
    match steps["type"].as_str() {
        Some("Replace") => {
            length(&steps["content"]).div_ceil(length(&steps["pattern"]["String"]).max(1)).max(1)
        }
        Some("Prepend") => 1 + length(&steps["prepend"]),
        Some("ByteLevel" | "Metaspace" | "Precompiled") => 2,
        _ => 1,
    }
}

/// `transformers` also honours tokens that only `tokenizer_config.json` or `added_tokens.json` lists.
fn add_configured_tokens(inner: &mut tokenizers::Tokenizer, config: &Value, files: &Files) -> Result<()> {
    let plain = files.object(ADDED_TOKENS)?;
    let plain = plain
        .iter()
        .filter_map(|(text, id)| Some((id.as_u64()?.try_into().ok()?, json!({ "content": text }))));
    let listed = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let listed: BTreeMap<u32, Value> =
        plain.chain(listed.filter_map(|(id, token)| Some((id.parse().ok()?, token.clone())))).collect();
    for (id, token) in listed {
        let Some(content) = token["content"].as_str() else { continue };
        // ChatGLM3's `sop` and `eop`.
        if inner.token_to_id(&format!("<{content}>")) == Some(id) {
            continue;
        }
        if inner.token_to_id(content).is_none() {
            let flag = |key: &str| token[key].as_bool().unwrap_or(false);
            let added =
                AddedToken::from(content, flag("special")).lstrip(flag("lstrip")).rstrip(flag("rstrip"));
            let added = contained(|| inner.add_tokens([added.normalized(flag("normalized"))]));
            added.map_err(|cause| Problem::malformed(TOKENIZER_CONFIG, cause))?;
        }
        if inner.token_to_id(content) != Some(id) {
            let cause = format!("`{content}` has the id {id} here, but another in {TOKENIZER}");
            return Err(Problem::malformed(TOKENIZER_CONFIG, cause).into());
        }
    }
    Ok(())
}
