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
    /// It takes in the white space before it.
    pub strips_left: bool,
    /// It takes in the white space after it.
    pub strips_right: bool,
    /// It does not match inside a word.
    pub is_single_word: bool,
    /// It is looked for after the normalizer has run.
    pub is_normalized: bool,
}

/// A spelling of a token, without any white space that the token would take in.
pub(super) struct Match<'a> {
    pub token: &'a AddedToken,
    pub range: Range<usize>,
}

pub(super) enum Verdict {
    Token,
    /// The spelling is plain text, and the search goes on at this offset, which must lie past its start.
    TextUntil(usize),
}

/// A part of a text: an added token with its id, or the text between two of them.
pub(super) struct Part {
    pub range: Range<usize>,
    pub id: Option<u32>,
}

pub(super) struct Matcher {
    automaton: AhoCorasick,
    /// In the order of the automaton's patterns.
    tokens: Vec<AddedToken>,
}

impl Matcher {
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

    pub fn of_spellings<'a>(tokens: impl Iterator<Item = &'a AddedToken>) -> Result<Self, Problem> {
        Self::new(tokens.map(|token| (token.spelling.clone(), token.clone())))
    }

    /// The spellings that `judge` takes for tokens, in order.
    pub fn find(&self, text: &str, judge: impl Fn(&Match) -> Verdict) -> Vec<Match<'_>> {
        let mut matches = Vec::new();
        let mut offset = 0;
        while let Some(found) = self.automaton.find(Input::new(text).range(offset..)) {
            let found = Match { token: &self.tokens[found.pattern()], range: found.range() };
            match judge(&found) {
                Verdict::TextUntil(next) => offset = next,
                Verdict::Token => {
                    offset = found.range.end;
                    matches.push(found);
                }
            }
        }
        matches
    }

    /// Cuts the text at the spellings that `judge` takes for tokens.
    pub fn split(&self, text: &str, judge: impl Fn(&Match) -> Verdict) -> Vec<Part> {
        let mut parts = Vec::new();
        let mut done = 0;
        for Match { token, mut range } in self.find(text, judge) {
            let (before, after) = (&text[..range.start], &text[range.end..]);
            let is_in_word = || is_word(before.chars().next_back()) || is_word(after.chars().next());
            if token.is_single_word && is_in_word() {
                continue;
            }
            if token.strips_left {
                range.start = before.trim_end().len().max(done).min(range.start);
            }
            if token.strips_right {
                range.end = text.len() - after.trim_start().len();
            }
            if done < range.start {
                parts.push(Part { range: done..range.start, id: None });
            }
            done = range.end;
            parts.push(Part { range, id: Some(token.id) });
        }
        if done < text.len() {
            parts.push(Part { range: done..text.len(), id: None });
        }
        parts
    }
}

fn is_word(character: Option<char>) -> bool {
    static WORD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w").expect("the pattern is valid"));
    character.is_some_and(|character| WORD.is_match(character.encode_utf8(&mut [0; 4])))
}
