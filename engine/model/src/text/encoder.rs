//! Tokenizes a chat's prompt so that a client's text stays text.
//!
//! The steps are those of the `tokenizers` library, so a prompt in which only the template has written control
//! tokens gets the library's ids.

use std::ops::{Deref, Range};
use std::sync::Arc;

use tokenizers::normalizer::Range as Offsets;
use tokenizers::{
    Model, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    Token,
};

use super::added::{AddedToken, Match, Matcher, Part, Verdict};
use super::control::ControlTokens;
use super::literal::{self, Keywords, Written};
use super::marks::Thoughts;
use super::tokenizer::{Split, Splitter, contained};
use super::{Chat, Text};
use crate::files::TOKENIZER;
use crate::{Problem, Result};

/// `T` is how it holds its [`Text`].
pub struct ChatEncoder<T = Arc<Text>> {
    text: T,
    controls: ControlTokens,
    keywords: Keywords,
    /// The added tokens that are looked for before the normalizer runs.
    raw: Matcher,
    /// Those that are looked for after it.
    normalized: Matcher,
    /// Any spelling of a control token is that token, whoever wrote it.
    trusts_clients: bool,
}

#[derive(Default)]
pub struct Encoded {
    pub ids: Vec<u32>,
    /// For each token, the offset in the text at which it ends.
    ends: Vec<usize>,
}

impl Encoded {
    /// How many tokens lie wholly before this offset in the text.
    pub fn tokens_before(&self, offset: usize) -> usize {
        self.ends.partition_point(|end| *end <= offset)
    }

    fn push(&mut self, id: u32, end: usize) {
        self.ids.push(id);
        self.ends.push(end);
    }
}

impl<T: Deref<Target = Text>> ChatEncoder<T> {
    pub fn new(text: T) -> Result<Self, Problem> {
        let thoughts = text.template.as_ref().and_then(|template| Thoughts::of(&template.source));
        let reasoning_marks: Vec<&str> = thoughts.iter().flat_map(|own| [own.open, own.close]).collect();
        let added = text.tokenizer.added_tokens();
        let mut normalized = Vec::new();
        let mut raw = Vec::new();
        if let Splitter::Library(library) = &text.tokenizer.splitter {
            for token in &added {
                if token.is_special && library.get_encode_special_tokens() {
                    continue;
                } else if token.is_normalized {
                    normalized.push((normalized_spelling(library, token)?, token.clone()));
                } else {
                    raw.push(token);
                }
            }
        }
        Ok(Self {
            controls: ControlTokens::new(&text, &added, &reasoning_marks)?,
            keywords: Keywords::new(text.template.as_ref(), &reasoning_marks),
            raw: Matcher::of_spellings(raw.into_iter())?,
            normalized: Matcher::new(normalized.into_iter())?,
            trusts_clients: false,
            text,
        })
    }

    /// With trust, each spelling of a control token is that token, as in `transformers` by default.
    pub fn trusting_clients(self, trusts_clients: bool) -> Self {
        Self { trusts_clients, ..self }
    }

    pub fn text(&self) -> &Text {
        &self.text
    }

    /// Whether the template writes this token between messages.
    pub fn is_turn_marker(&self, id: u32) -> bool {
        self.controls.is_turn_marker(id)
    }

    /// All strings in `chat` are a client's, and all that `render` adds to them is trusted.
    pub fn write(
        &self,
        chat: &Chat,
        render: impl Fn(&Chat) -> Result<String, Problem>,
    ) -> Result<Written, Problem> {
        if self.trusts_clients {
            return Ok(Written::trusted(render(chat)?));
        }
        literal::write(chat, &self.controls, &self.keywords, render)
    }

    /// The first control token of which a client has written a part.
    pub fn spelled_by_client(&self, written: &Written) -> Option<&str> {
        let matches = self.controls.matcher.find(&written.text, |_| Verdict::Token);
        let spelled = matches.into_iter().find(|found| written.last_literal(&found.range).is_some())?;
        Some(&spelled.token.spelling)
    }

    pub fn encode(&self, written: &Written) -> Result<Encoded, Problem> {
        let encoded = match &self.text.tokenizer.splitter {
            Splitter::Library(library) => contained(|| self.encode_with_library(library, written))
                .map_err(|cause| Problem::malformed(TOKENIZER, cause))?,
            Splitter::Foreign(foreign) => self.encode_with_runtime(&foreign.split_plain, written),
        };
        self.text.tokenizer.require_weights(&encoded.ids)?;
        Ok(encoded)
    }

    /// The offsets of all its tokens count from the start of the whole text.
    fn encode_with_library(
        &self,
        library: &tokenizers::Tokenizer,
        written: &Written,
    ) -> tokenizers::Result<Encoded> {
        let mut splits = PreTokenizedString::from(written.text.as_str());
        splits.split(|_, whole| {
            let judge = |found: &Match| match self.protects(found.token.id) {
                true => written.judge(found),
                false => Verdict::Token,
            };
            cut(&whole, self.raw.split(whole.get(), judge))
        })?;
        splits.split(|_, mut segment| {
            if let Some(normalizer) = library.get_normalizer() {
                normalizer.normalize(&mut segment)?;
            }
            let parts =
                self.normalized.split(segment.get(), |found| self.judge_normalized(found, &segment, written));
            if let [Part { id: None, .. }] = parts[..] {
                return Ok(vec![(segment, None)]);
            }
            cut(&segment, parts)
        })?;
        if let Some(pre_tokenizer) = library.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut splits)?;
        }
        splits.tokenize(|word| {
            let mut tokens = Vec::new();
            for token in library.get_model().tokenize(word.get())? {
                let range = original_range(word, token.offsets.0..token.offsets.1);
                tokens.extend(self.as_text(&token.id, word.get()).iter().map(|id| located(*id, &range)));
            }
            Ok(tokens)
        })?;
        let mut encoded = Encoded::default();
        for (_, _, tokens) in splits.get_splits(OffsetReferential::Original, OffsetType::None) {
            tokens.iter().flatten().for_each(|token| encoded.push(token.id, token.offsets.1));
        }
        Ok(encoded)
    }

    /// A template spells a token as the vocabulary does, so a spelling that only the normalizer made is a client's.
    fn judge_normalized(&self, found: &Match, segment: &NormalizedString, written: &Written) -> Verdict {
        if !self.protects(found.token.id) {
            return Verdict::Token;
        }
        let range = original_range(segment, found.range.clone());
        let is_as_spelled =
            written.text.get(range.clone()).is_some_and(|text| text.contains(&found.token.spelling));
        if is_as_spelled && written.last_literal(&range).is_none() {
            Verdict::Token
        } else {
            Verdict::TextUntil(found.range.start + 1)
        }
    }

    /// llama.cpp treats the text between two control tokens as a text of its own, so it can be given each by itself.
    fn encode_with_runtime(&self, split_plain: &Split, written: &Written) -> Encoded {
        let mut encoded = Encoded::default();
        for Part { range, id } in self.controls.matcher.split(&written.text, |found| written.judge(found)) {
            if let Some(id) = id {
                encoded.push(id, range.end);
                continue;
            }
            let segment = &written.text[range.clone()];
            let ids = split_plain(segment);
            let ids: Vec<u32> = ids.iter().flat_map(|id| self.as_text(id, segment)).copied().collect();
            // llama.cpp tells no offsets. They are counted from the end, as it may put a space before the text.
            let length = |id: &u32| self.text.tokenizer.piece(*id).map_or(0, |piece| piece.bytes.len());
            let mut rest: usize = ids.iter().map(length).sum();
            let adds_up = rest == segment.len() || rest == segment.len() + 1;
            for id in &ids {
                rest -= length(id);
                encoded.push(*id, if adds_up { range.end.saturating_sub(rest) } else { range.end });
            }
        }
        encoded
    }

    fn protects(&self, id: u32) -> bool {
        !self.trusts_clients && self.controls.contains(id)
    }

    /// The ids for a token that the vocabulary has given for a part of `plain_text`.
    fn as_text<'a>(&'a self, id: &'a u32, plain_text: &str) -> &'a [u32] {
        if self.protects(*id)
            && let Some(ids) = self.controls.replacement(*id, plain_text, &self.text.tokenizer)
        {
            return ids;
        }
        std::slice::from_ref(id)
    }
}

fn normalized_spelling(library: &tokenizers::Tokenizer, token: &AddedToken) -> Result<String, Problem> {
    let mut spelling = NormalizedString::from(token.spelling.as_str());
    if let Some(normalizer) = library.get_normalizer() {
        contained(|| normalizer.normalize(&mut spelling))
            .map_err(|cause| Problem::malformed(TOKENIZER, cause))?;
    }
    Ok(spelling.get().to_owned())
}

/// The parts of a segment as the library takes them: an added token is done, and the rest has no tokens yet.
pub(super) fn cut(
    segment: &NormalizedString,
    parts: Vec<Part>,
) -> tokenizers::Result<Vec<(NormalizedString, Option<Vec<Token>>)>> {
    let mut splits = Vec::new();
    for Part { range, id } in parts {
        let slice =
            segment.slice(Offsets::Normalized(range.clone())).ok_or("a token ends inside a character")?;
        splits.push((slice, id.map(|id| vec![located(id, &original_range(segment, range))])));
    }
    Ok(splits)
}

/// Where a range of a normalized part was in the whole text.
fn original_range(part: &NormalizedString, range: Range<usize>) -> Range<usize> {
    let (start, end) = part.offsets_original();
    match part.convert_offsets(Offsets::Normalized(range)) {
        Some(within) => start + within.start..start + within.end,
        None => start..end,
    }
}

fn located(id: u32, range: &Range<usize>) -> Token {
    Token::new(id, String::new(), (range.start, range.end))
}
