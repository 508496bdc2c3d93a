//! Tokenizes a chat's prompt so that a client's text stays text.
//!
//! The steps are those of the `tokenizers` library, so a prompt in which only the template has written control
//! tokens gets the library's ids.

use std::collections::HashMap;
use std::ops::{Deref, Range};
use std::sync::Arc;

use tokenizers::normalizer::Range as Offsets;
use tokenizers::{
    Model, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    Token,
};

use super::added::{AddedToken, MatchDecision, TextSegment, TokenMatch, TokenMatcher};
use super::control::ControlTokens;
use super::literal::{self, RenderedPrompt, TemplateKeywords};
use super::tokenizer::{EncodeFn, TokenizerBackend, catch_panics};
use super::{Chat, TextProcessor};
use crate::files::TOKENIZER;
use crate::{Problem, Result};

/// Tokenizes prompts so that only the template can write control tokens. `T` is an `Arc` or a reference.
pub struct ChatEncoder<T = Arc<TextProcessor>> {
    text: T,
    controls: ControlTokens,
    keywords: TemplateKeywords,
    /// The added tokens that are looked for before the normalizer runs.
    raw: TokenMatcher,
    /// The added tokens that are looked for after the normalizer has run.
    normalized: TokenMatcher,
    /// The spellings of the control tokens at which tokenizing can start again, whatever stands before them.
    resume_points: HashMap<u32, String>,
    /// The most bytes that an added token's spelling has.
    longest_spelling: usize,
    /// Whether any spelling of a control token is that token, whoever wrote it.
    trusts_clients: bool,
    /// The system message for a chat that has none.
    pub default_system: Option<String>,
}

/// The tokens of a prompt, with their positions in its text.
#[derive(Debug, Default, PartialEq)]
pub struct EncodedPrompt {
    pub ids: Vec<u32>,
    /// For each token, the offset in the text at which it ends.
    ends: Vec<usize>,
}

impl EncodedPrompt {
    /// How many tokens lie wholly before this offset in the text.
    pub fn tokens_before(&self, offset: usize) -> usize {
        self.ends.partition_point(|end| *end <= offset)
    }

    fn push(&mut self, id: u32, end: usize) {
        self.ids.push(id);
        self.ends.push(end);
    }
}

impl<T: Deref<Target = TextProcessor>> ChatEncoder<T> {
    pub fn new(text: T) -> Result<Self, Problem> {
        let reasoning_tags = text.format().map(|format| format.syntax.reasoning_tags()).unwrap_or_default();
        let reasoning_tags: Vec<&str> = reasoning_tags.iter().map(String::as_str).collect();
        let added = text.tokenizer.added_tokens();
        let mut normalized = Vec::new();
        let mut raw = Vec::new();
        if let TokenizerBackend::Library(library) = &text.tokenizer.backend {
            for token in &added {
                // With this setting, the library reads the spelling of a special token as plain text.
                if token.is_special && library.get_encode_special_tokens() {
                    continue;
                }
                if token.is_normalized {
                    normalized.push((normalized_spelling(library, token)?, token.clone()));
                } else {
                    raw.push(token);
                }
            }
        }
        let controls = ControlTokens::new(&text, &added, &reasoning_tags)?;
        let is_runtime = matches!(text.tokenizer.backend, TokenizerBackend::Runtime(_));
        let matched_first = if is_runtime { added.iter().collect() } else { raw.clone() };
        let resume_points = matched_first
            .into_iter()
            .filter(|token| {
                controls.contains(token.id) && controls.is_turn_marker(token.id) && !token.is_single_word
            })
            .map(|token| (token.id, token.spelling.clone()));
        Ok(Self {
            resume_points: resume_points.collect(),
            longest_spelling: added.iter().map(|token| token.spelling.len()).max().unwrap_or(0),
            controls,
            keywords: TemplateKeywords::new(text.template.as_ref(), &reasoning_tags),
            raw: TokenMatcher::from_spellings(raw.into_iter())?,
            normalized: TokenMatcher::new(normalized.into_iter())?,
            trusts_clients: false,
            default_system: None,
            text,
        })
    }

    /// If clients are trusted, each spelling of a control token is that token, as in `transformers` by default.
    pub fn trusting_clients(self, trusts_clients: bool) -> Self {
        Self { trusts_clients, ..self }
    }

    pub fn text(&self) -> &TextProcessor {
        &self.text
    }

    /// Whether the template writes this token between messages.
    pub fn is_turn_marker(&self, id: u32) -> bool {
        self.controls.is_turn_marker(id)
    }

    /// Renders a chat, and finds out which parts of the prompt a client wrote. All strings in `chat` are a
    /// client's, and all that `render` adds to them is trusted.
    pub fn render(
        &self,
        chat: &Chat,
        render: impl Fn(&Chat) -> Result<String, Problem>,
    ) -> Result<RenderedPrompt, Problem> {
        if self.trusts_clients {
            return Ok(RenderedPrompt::trusted(render(chat)?));
        }
        literal::render_with_origins(chat, &self.controls, &self.keywords, render)
    }

    /// The first control token of which a client has written a part.
    pub fn spelled_by_client(&self, prompt: &RenderedPrompt) -> Option<&str> {
        let matches = self.controls.matcher.find(&prompt.text, |_| MatchDecision::Token);
        let spelled =
            matches.into_iter().find(|candidate| prompt.last_client_offset(&candidate.range).is_some())?;
        Some(&spelled.token.spelling)
    }

    pub fn encode(&self, prompt: &RenderedPrompt) -> Result<EncodedPrompt, Problem> {
        let encoded = match &self.text.tokenizer.backend {
            TokenizerBackend::Library(library) => catch_panics(|| self.encode_with_library(library, prompt))
                .map_err(|cause| Problem::malformed(TOKENIZER, cause))?,
            TokenizerBackend::Runtime(runtime) => self.encode_with_runtime(&runtime.encode_plain, prompt),
        };
        self.text.tokenizer.require_weights(&encoded.ids)?;
        Ok(encoded)
    }

    /// Gives the same as [`Self::encode`], but takes over the tokens of an earlier prompt up to the last marker between
    /// messages that the two share.
    pub fn encode_after(
        &self,
        prompt: &RenderedPrompt,
        earlier: &RenderedPrompt,
        earlier_tokens: &EncodedPrompt,
    ) -> Result<EncodedPrompt, Problem> {
        // What follows a marker could make it the start of a longer token, so that must be shared too.
        let shared = prompt.common_length(earlier).saturating_sub(self.longest_spelling);
        let resume = (0..earlier_tokens.tokens_before(shared)).rev().find_map(|index| {
            let spelling = self.resume_points.get(&earlier_tokens.ids[index])?;
            let through_marker = prompt.text.get(..earlier_tokens.ends[index])?.trim_end();
            Some((index, through_marker.strip_suffix(spelling)?.len()))
        });
        let Some((count, start)) = resume else { return self.encode(prompt) };
        let tail = self.encode(&prompt.tail(start))?;
        let mut encoded = EncodedPrompt {
            ids: [&earlier_tokens.ids[..count], &tail.ids].concat(),
            ends: earlier_tokens.ends[..count].into(),
        };
        encoded.ends.extend(tail.ends.iter().map(|end| start + end));
        Ok(encoded)
    }

    /// Follows the library's steps: raw added tokens, the normalizer, normalized added tokens, the pre-tokenizer and
    /// the model. The offsets of all tokens count from the start of the whole text.
    fn encode_with_library(
        &self,
        library: &tokenizers::Tokenizer,
        prompt: &RenderedPrompt,
    ) -> tokenizers::Result<EncodedPrompt> {
        let mut splits = PreTokenizedString::from(prompt.text.as_str());
        splits.split(|_, whole| {
            let segments = self.raw.split(whole.get(), |candidate| self.decide_raw(candidate, prompt));
            into_splits(&whole, segments)
        })?;
        splits.split(|_, mut text| {
            if let Some(normalizer) = library.get_normalizer() {
                normalizer.normalize(&mut text)?;
            }
            let segments = self
                .normalized
                .split(text.get(), |candidate| self.decide_normalized(candidate, &text, prompt));
            // Most texts have no such token, and need not be copied.
            if let [TextSegment { id: None, .. }] = segments[..] {
                return Ok(vec![(text, None)]);
            }
            into_splits(&text, segments)
        })?;
        if let Some(pre_tokenizer) = library.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut splits)?;
        }
        splits.tokenize(|word| self.tokenize_word(library, word))?;

        let mut encoded = EncodedPrompt::default();
        for (_, _, tokens) in splits.get_splits(OffsetReferential::Original, OffsetType::None) {
            for token in tokens.iter().flatten() {
                let (_, end) = token.offsets;
                encoded.push(token.id, end);
            }
        }
        Ok(encoded)
    }

    fn tokenize_word(
        &self,
        library: &tokenizers::Tokenizer,
        word: &NormalizedString,
    ) -> tokenizers::Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for token in library.get_model().tokenize(word.get())? {
            let range = original_range(word, token.offsets.0..token.offsets.1);
            tokens.extend(self.as_text(&token.id, word.get()).iter().map(|id| token_at(*id, &range)));
        }
        Ok(tokens)
    }

    fn decide_raw(&self, candidate: &TokenMatch, prompt: &RenderedPrompt) -> MatchDecision {
        if self.is_protected(candidate.token.id) { prompt.decide(candidate) } else { MatchDecision::Token }
    }

    /// A template spells a token as the vocabulary does, so a spelling that only the normalizer made is a client's.
    fn decide_normalized(
        &self,
        candidate: &TokenMatch,
        segment: &NormalizedString,
        prompt: &RenderedPrompt,
    ) -> MatchDecision {
        if !self.is_protected(candidate.token.id) {
            return MatchDecision::Token;
        }
        let range = original_range(segment, candidate.range.clone());
        let is_as_spelled =
            prompt.text.get(range.clone()).is_some_and(|text| text.contains(&candidate.token.spelling));
        if is_as_spelled && prompt.last_client_offset(&range).is_none() {
            MatchDecision::Token
        } else {
            MatchDecision::TextUntil(candidate.range.start + 1)
        }
    }

    /// llama.cpp treats the text between two control tokens as a text of its own, so it can be given each by itself.
    fn encode_with_runtime(&self, encode_plain: &EncodeFn, prompt: &RenderedPrompt) -> EncodedPrompt {
        let mut encoded = EncodedPrompt::default();
        for TextSegment { range, id } in
            self.controls.matcher.split(&prompt.text, |candidate| prompt.decide(candidate))
        {
            if let Some(id) = id {
                encoded.push(id, range.end);
                continue;
            }
            let segment = &prompt.text[range.clone()];
            let ids = encode_plain(segment);
            let ids: Vec<u32> = ids.iter().flat_map(|id| self.as_text(id, segment)).copied().collect();
            // llama.cpp gives no offsets. They are counted from the end, as it may put a space before the text.
            let length = |id: &u32| self.text.tokenizer.piece(*id).map_or(0, |piece| piece.bytes.len());
            let mut bytes_after: usize = ids.iter().map(length).sum();
            let lengths_match = bytes_after == segment.len() || bytes_after == segment.len() + 1;
            for id in &ids {
                bytes_after -= length(id);
                encoded
                    .push(*id, if lengths_match { range.end.saturating_sub(bytes_after) } else { range.end });
            }
        }
        encoded
    }

    /// Whether this is a control token that a client must not be able to write.
    fn is_protected(&self, id: u32) -> bool {
        !self.trusts_clients && self.controls.contains(id)
    }

    /// The ids to use for a token that the vocabulary gave for a part of `plain_text`. A control token is replaced
    /// by ordinary ones.
    fn as_text<'a>(&'a self, id: &'a u32, plain_text: &str) -> &'a [u32] {
        if self.is_protected(*id)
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
        catch_panics(|| normalizer.normalize(&mut spelling))
            .map_err(|cause| Problem::malformed(TOKENIZER, cause))?;
    }
    Ok(spelling.get().to_owned())
}

/// Converts segments into the library's splits: an added token has its id, and the text between has no tokens yet.
pub(super) fn into_splits(
    segment: &NormalizedString,
    segments: Vec<TextSegment>,
) -> tokenizers::Result<Vec<(NormalizedString, Option<Vec<Token>>)>> {
    let mut splits = Vec::new();
    for TextSegment { range, id } in segments {
        let slice =
            segment.slice(Offsets::Normalized(range.clone())).ok_or("a token ends inside a character")?;
        splits.push((slice, id.map(|id| vec![token_at(id, &original_range(segment, range))])));
    }
    Ok(splits)
}

/// Where a range of a normalized part of the text was in the original whole text.
fn original_range(part: &NormalizedString, range: Range<usize>) -> Range<usize> {
    let (start, end) = part.offsets_original();
    match part.convert_offsets(Offsets::Normalized(range)) {
        Some(inner) => start + inner.start..start + inner.end,
        None => start..end,
    }
}

fn token_at(id: u32, range: &Range<usize>) -> Token {
    Token::new(id, String::new(), (range.start, range.end))
}
