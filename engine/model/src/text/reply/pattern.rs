//! The markup that a model writes around its texts, with holes for what varies, such as `<function=⟨name⟩>`.

use std::fmt;
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use crate::text::is_tag;

/// What fills a hole is at most this long, so that no text is withheld for long in case it is markup.
const MAX_HOLE_BYTES: usize = 256;
/// These end a key, unless the tool's schema has a key with such a character.
const KEY_ENDS: &str = "<>\"'(){}[],=:/";

/// This splits markup into holes, white space, tags, words and single signs.
static PART: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)⟨[a-z]+⟩|\s+|<[^<>\s⟨]+>|\[/?[A-Z][A-Z_ ]+\]|\w+|.").expect("the pattern is valid")
});

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pattern(Vec<Part>);

#[derive(Debug, Clone, PartialEq)]
pub enum Part {
    Word(String),
    /// Models are careless with white space, so it is written as it stands here but is free in a reply.
    Space(String),
    Hole(Hole),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Hole {
    /// The name of a tool.
    Name,
    /// The name of an argument.
    Key,
    /// The id of a call.
    Id,
    /// The position of a call among the calls.
    Index,
    /// The JSON type of an argument.
    Type,
    /// Reasoning, an answer or an argument's value. Only a sample has this hole, and is split there.
    Text,
}

const HOLES: [(Hole, &str); 6] = [
    (Hole::Name, "⟨name⟩"),
    (Hole::Key, "⟨key⟩"),
    (Hole::Id, "⟨id⟩"),
    (Hole::Index, "⟨index⟩"),
    (Hole::Type, "⟨type⟩"),
    (Hole::Text, "⟨text⟩"),
];

/// Whether a text, of which more may come, starts with something.
#[derive(Debug, Clone, PartialEq)]
pub enum Match<T> {
    Whole(T),
    /// The text ends too early to tell.
    Partial,
    No,
}

/// The start of a text that matches a pattern.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Span {
    pub length: usize,
    /// Where the name or the key is.
    pub filled: Range<usize>,
}

impl Hole {
    pub fn placeholder(self) -> &'static str {
        HOLES.iter().find(|(hole, _)| *hole == self).map_or("", |(_, placeholder)| placeholder)
    }

    /// How many bytes at the start of `text` fill this hole.
    fn length_in(self, text: &str, known: &[String]) -> Match<usize> {
        let is_key_character = |character: char| !character.is_whitespace() && !KEY_ENDS.contains(character);
        if self == Self::Key {
            let odd_keys = || known.iter().filter(|key| !key.chars().all(is_key_character));
            if odd_keys().any(|key| key.len() > text.len() && key.starts_with(text)) {
                return Match::Partial;
            }
            if let Some(length) = odd_keys().filter(|key| text.starts_with(*key)).map(String::len).max() {
                return Match::Whole(length);
            }
        }
        let fits = |character: char| match self {
            Self::Key => is_key_character(character),
            _ => character.is_ascii_alphanumeric() || "_-.".contains(character),
        };
        let text = &text[..text.ceil_char_boundary(MAX_HOLE_BYTES + 1)];
        let word = text.split(|character| !fits(character)).next().unwrap_or_default();
        let may_grow = word.len() == text.len();
        let is_allowed = match self {
            Self::Name if may_grow => known.iter().any(|name| name.starts_with(word)),
            Self::Name => known.iter().any(|name| name == word),
            _ => true,
        };
        if !is_allowed || word.is_empty() || word.len() > MAX_HOLE_BYTES {
            Match::No
        } else if may_grow {
            Match::Partial
        } else {
            Match::Whole(word.len())
        }
    }
}

impl Part {
    fn is_space(&self) -> bool {
        matches!(self, Self::Space(_))
    }

    /// Whether this is a word such as `<think>` or `[ARGS]`.
    pub fn is_tag(&self) -> bool {
        matches!(self, Self::Word(word) if is_tag(&word.replace(' ', "_")))
    }
}

impl Pattern {
    pub fn new(markup: &str) -> Self {
        let to_part = |text: &str| match HOLES.iter().find(|(_, placeholder)| *placeholder == text) {
            Some((hole, _)) => Part::Hole(*hole),
            None if text.trim().is_empty() => Part::Space(text.into()),
            None => Part::Word(text.into()),
        };
        Self(PART.find_iter(markup).map(|found| to_part(found.as_str())).collect())
    }

    pub fn from_parts(parts: &[Part]) -> Self {
        Self(parts.to_vec())
    }

    pub fn parts(&self) -> &[Part] {
        &self.0
    }

    /// The parts other than white space.
    pub fn words(&self) -> impl DoubleEndedIterator<Item = &Part> {
        self.0.iter().filter(|part| !part.is_space())
    }

    pub fn is_blank(&self) -> bool {
        self.words().next().is_none()
    }

    pub fn has_tag(&self) -> bool {
        self.0.iter().any(Part::is_tag)
    }

    /// Whether it starts with something of its own, and not with a hole or a JSON object.
    pub fn starts_with_markup(&self) -> bool {
        matches!(self.words().next(), Some(Part::Word(word)) if word != "{")
    }

    pub fn has_hole(&self, hole: Hole) -> bool {
        self.0.contains(&Part::Hole(hole))
    }

    pub fn leading_space(&self) -> &str {
        if let Some(Part::Space(space)) = self.0.first() { space } else { "" }
    }

    pub fn trailing_space(&self) -> &str {
        if let Some(Part::Space(space)) = self.0.last() { space } else { "" }
    }

    pub fn trimmed(&self) -> Self {
        let start = self.0.iter().position(|part| !part.is_space()).unwrap_or(self.0.len());
        let end = self.0.iter().rposition(|part| !part.is_space()).map_or(start, |last| last + 1);
        Self::from_parts(&self.0[start..end])
    }

    pub fn followed_by(&self, other: &Self) -> Self {
        Self([self.parts(), other.parts()].concat())
    }

    /// Puts a word in place of each such hole.
    pub fn with(&self, hole: Hole, word: &str) -> Self {
        self.with_replaced(&Part::Hole(hole), &Part::Word(word.into()))
    }

    pub fn with_replaced(&self, old: &Part, new: &Part) -> Self {
        Self(self.0.iter().map(|part| if part == old { new } else { part }).cloned().collect())
    }

    /// The markup before, between and after the texts of a sample.
    pub fn split_at_texts(&self) -> Vec<Self> {
        self.0.split(|part| *part == Part::Hole(Hole::Text)).map(Self::from_parts).collect()
    }

    pub fn common_prefix(&self, other: &Self) -> Self {
        let count = self.0.iter().zip(&other.0).take_while(|(ours, theirs)| ours == theirs).count();
        Self::from_parts(&self.0[..count])
    }

    pub fn common_suffix(&self, other: &Self) -> Self {
        self.reversed().common_prefix(&other.reversed()).reversed()
    }

    /// What follows `prefix`, if this starts with its words.
    pub fn strip_prefix(&self, prefix: &Self) -> Option<Self> {
        let mut rest = self.parts();
        for word in prefix.words() {
            let position = rest.iter().position(|part| !part.is_space())?;
            if rest[position] != *word {
                return None;
            }
            rest = &rest[position + 1..];
        }
        if !prefix.trailing_space().is_empty() && rest.first() == prefix.0.last() {
            rest = &rest[1..];
        }
        Some(Self::from_parts(rest))
    }

    pub fn strip_suffix(&self, suffix: &Self) -> Option<Self> {
        Some(self.reversed().strip_prefix(&suffix.reversed())?.reversed())
    }

    /// What follows the first occurrence of `inner`.
    pub fn after(&self, inner: &Self) -> Option<Self> {
        (0..self.0.len()).find_map(|start| Self::from_parts(&self.0[start..]).strip_prefix(inner))
    }

    fn reversed(&self) -> Self {
        Self(self.0.iter().rev().cloned().collect())
    }

    /// Matches the start of a text. `known` are the names that a name must be one of, or the keys to expect.
    pub fn match_start(&self, text: &str, known: &[String]) -> Match<Span> {
        let mut span = Span::default();
        for part in self.words() {
            let rest = text[span.length..].trim_start();
            if rest.is_empty() {
                return Match::Partial;
            }
            let found = match part {
                Part::Hole(hole) => hole.length_in(rest, known),
                Part::Word(word) if rest.starts_with(word) => Match::Whole(word.len()),
                Part::Word(word) if word.starts_with(rest) => Match::Partial,
                Part::Word(_) | Part::Space(_) => Match::No,
            };
            let length = match found {
                Match::Whole(length) => length,
                Match::Partial => return Match::Partial,
                Match::No => return Match::No,
            };
            let start = text.len() - rest.len();
            span.length = start + length;
            if matches!(part, Part::Hole(Hole::Name | Hole::Key)) {
                span.filled = start..span.length;
            }
        }
        Match::Whole(span)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for part in &self.0 {
            match part {
                Part::Word(text) | Part::Space(text) => f.write_str(text)?,
                Part::Hole(hole) => f.write_str(hole.placeholder())?,
            }
        }
        Ok(())
    }
}

/// Picks the longest of several matches, and the first among equals. While one may still grow it picks none, so the
/// choice does not depend on how a reply is cut into pieces. With `is_last`, no more text comes.
pub fn longest<T>(matches: impl IntoIterator<Item = (T, Match<Span>)>, is_last: bool) -> Match<(T, Span)> {
    let mut best: Option<(T, Span)> = None;
    for (label, found) in matches {
        match found {
            Match::Partial if !is_last => return Match::Partial,
            Match::Whole(span) if best.as_ref().is_none_or(|(_, other)| span.length > other.length) => {
                best = Some((label, span));
            }
            _ => {}
        }
    }
    best.map_or(Match::No, Match::Whole)
}
