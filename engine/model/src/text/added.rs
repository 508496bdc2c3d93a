//! Finds the added tokens in a text, by the rules of the `tokenizers` library.
//!
//! The library takes every spelling of an added token for that token. Here the caller decides for each one.

use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, Input, MatchKind};
use regex::Regex;

use crate::Problem;
use crate::files::TOKENIZER;

/// A token that is matched whole, before a text is split into words.
#[derive(Debug, Clone, Default)]
pub struct AddedToken {
    pub id: u32,
    pub spelling: String,
    pub is_special: bool,
    /// Whether it takes in the white space before it.
    pub strips_left: bool,
    /// Whether it takes in the white space after it.
    pub strips_right: bool,
    /// Whether it matches only outside a word.
    pub is_single_word: bool,
    /// Whether it is looked for after the normalizer has run.
    pub is_normalized: bool,
}

/// A place where a text spells a token, without any white space that the token would take in.
pub(super) struct TokenMatch<'a> {
    pub token: &'a AddedToken,
    pub range: Range<usize>,
}

/// The caller's decision on whether a spelling stands for its token.
pub(super) enum MatchDecision {
    Token,
    /// The spelling is plain text, and the search goes on at this offset, which must lie past its start.
    TextUntil(usize),
}

/// A part of a text: an added token with its id, or the text between two of them.
pub(super) struct TextSegment {
    pub range: Range<usize>,
    pub id: Option<u32>,
}

/// Searches a text for the spellings of a set of tokens. Of those that start at one place, the longest wins.
pub(super) struct TokenMatcher {
    automaton: AhoCorasick,
    /// The token for each of the automaton's patterns.
    tokens: Vec<AddedToken>,
}

impl TokenMatcher {
    /// Each token comes with the pattern that stands for it in a text.
    pub fn new(patterns: impl Iterator<Item = (String, AddedToken)>) -> Result<Self, Problem> {
        let (patterns, tokens): (Vec<_>, Vec<_>) =
            patterns.filter(|(pattern, _)| !pattern.is_empty()).unzip();
        let automaton = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(patterns)
            .map_err(|cause| Problem::malformed(TOKENIZER, cause))?;
        Ok(Self { automaton, tokens })
    }

    pub fn from_spellings<'a>(tokens: impl Iterator<Item = &'a AddedToken>) -> Result<Self, Problem> {
        Self::new(tokens.map(|token| (token.spelling.clone(), token.clone())))
    }

    /// The spellings that `decide` takes for tokens, in order.
    pub fn find(&self, text: &str, decide: impl Fn(&TokenMatch) -> MatchDecision) -> Vec<TokenMatch<'_>> {
        let mut matches = Vec::new();
        let mut offset = 0;
        while let Some(hit) = self.automaton.find(Input::new(text).range(offset..)) {
            let candidate = TokenMatch { token: &self.tokens[hit.pattern()], range: hit.range() };
            match decide(&candidate) {
                MatchDecision::TextUntil(next) => offset = next,
                MatchDecision::Token => {
                    offset = candidate.range.end;
                    matches.push(candidate);
                }
            }
        }
        matches
    }

    /// Cuts the text at the spellings that `decide` takes for tokens.
    pub fn split(&self, text: &str, decide: impl Fn(&TokenMatch) -> MatchDecision) -> Vec<TextSegment> {
        let mut segments = Vec::new();
        let mut consumed = 0;
        for TokenMatch { token, mut range } in self.find(text, decide) {
            let (before, after) = (&text[..range.start], &text[range.end..]);
            let is_in_word =
                || is_word_character(before.chars().next_back()) || is_word_character(after.chars().next());
            if token.is_single_word && is_in_word() {
                continue;
            }
            if token.strips_left {
                range.start = before.trim_end().len().max(consumed).min(range.start);
            }
            if token.strips_right {
                range.end = text.len() - after.trim_start().len();
            }
            if consumed < range.start {
                segments.push(TextSegment { range: consumed..range.start, id: None });
            }
            consumed = range.end;
            segments.push(TextSegment { range, id: Some(token.id) });
        }
        if consumed < text.len() {
            segments.push(TextSegment { range: consumed..text.len(), id: None });
        }
        segments
    }
}

fn is_word_character(character: Option<char>) -> bool {
    static WORD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w").expect("the pattern is valid"));
    character.is_some_and(|character| WORD.is_match(character.encode_utf8(&mut [0; 4])))
}
