//! Finds out which spellings of control tokens in a prompt are a client's, and so must stay text.
//!
//! Searching the client's strings is not enough: a template may join two of them, cut something out of one, or put
//! its own brackets around it. So the chat is rendered a second time, with a nonce before each character of the
//! client's that could be part of a control token. A spelling without a nonce in it is the template's own.

use std::collections::{BTreeSet, HashSet};
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::added::{Match, Verdict};
use super::control::{ControlTokens, is_bracket};
use super::{Chat, Nonce, Template};
use crate::Problem;

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
/// The keys by which a call is read, also if the template has no word of calls.
const CALL_KEYS: [&str; 3] = ["function", "name", "arguments"];

/// A prompt's text, and what is known of its origin.
pub struct Written {
    pub text: String,
    /// The offsets of characters that no control token may include, in order.
    literal: Vec<usize>,
}

impl Written {
    pub(super) fn trusted(text: String) -> Self {
        Self { text, literal: Vec::new() }
    }

    /// Takes the nonces out of a rendering, and notes where they were.
    fn of_marked(marked: &str, nonce: &Nonce) -> Self {
        let mut written = Self::trusted(String::with_capacity(marked.len()));
        for (index, part) in marked.split(nonce.as_str()).enumerate() {
            if index > 0 {
                written.literal.push(written.text.len());
            }
            written.text.push_str(part);
        }
        written
    }

    /// The last character in this range that no control token may include.
    pub(super) fn last_literal(&self, range: &std::ops::Range<usize>) -> Option<usize> {
        let before_end = &self.literal[..self.literal.partition_point(|offset| *offset < range.end)];
        before_end.last().copied().filter(|offset| range.contains(offset))
    }

    /// For the spelling of a control token. The template's own may start right after the client's last character.
    pub(super) fn judge(&self, found: &Match) -> Verdict {
        match self.last_literal(&found.range) {
            Some(offset) => Verdict::TextUntil(offset + 1),
            None => Verdict::Token,
        }
    }

    fn control_ids(&self, controls: &ControlTokens) -> Vec<u32> {
        let matches = controls.matcher.find(&self.text, |found| self.judge(found));
        matches.iter().map(|found| found.token.id).collect()
    }
}

/// What a template looks for in its input, and would not recognize with a nonce in it.
pub(super) struct Keywords {
    /// The attributes and the quoted words in its source, in lower case.
    words: HashSet<String>,
    /// Templates cut an assistant's earlier reasoning out at these.
    reasoning_marks: Vec<String>,
}

impl Keywords {
    pub fn new(template: Option<&Template>, reasoning_marks: &[&str]) -> Self {
        static WORD: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#"\.(\w+)|['"](\w+)['"]"#).expect("the pattern is valid"));
        let sources = template.into_iter().flat_map(|template| [&template.source, &template.tools_source]);
        let words =
            sources.flat_map(|source| WORD.captures_iter(source)).map(|found| found.extract::<1>().1[0]);
        Self {
            words: words.chain(CALL_KEYS).map(str::to_lowercase).collect(),
            reasoning_marks: reasoning_marks.iter().map(|mark| mark.to_string()).collect(),
        }
    }
}

/// Renders a chat, and finds the client's part in each spelling of a control token.
pub(super) fn write(
    chat: &Chat,
    controls: &ControlTokens,
    keywords: &Keywords,
    render: impl Fn(&Chat) -> Result<String, Problem>,
) -> Result<Written, Problem> {
    let plain = Written::trusted(render(chat)?);
    let mut marker = Marker::new(&plain.text, controls, keywords);
    let marked = marker.mark_chat(chat);
    if !marker.has_marked {
        return Ok(plain);
    }
    let traced = Written::of_marked(&render(&marked)?, &marker.nonce);
    // The two differ if the template acts on markup in a message. Its rendering of the chat as it was sent is
    // right as long as that has only the template's own control tokens.
    if traced.text != plain.text && traced.control_ids(controls) == plain.control_ids(controls) {
        return Ok(plain);
    }
    Ok(traced)
}

/// Puts nonces into a chat's strings.
struct Marker<'a> {
    controls: &'a ControlTokens,
    keywords: &'a Keywords,
    nonce: Nonce,
    /// The first and last characters of the prompt's control tokens. A spelling that starts or ends in one of the
    /// client's strings has one of these from there.
    brackets: Vec<char>,
    /// The suffixes of those tokens in lower case, to find the strings that could lie wholly inside one.
    suffixes: BTreeSet<String>,
    longest: usize,
    has_marked: bool,
}

impl<'a> Marker<'a> {
    fn new(prompt: &str, controls: &'a ControlTokens, keywords: &'a Keywords) -> Self {
        let matches = controls.matcher.find(prompt, |_| Verdict::Token);
        let spellings: BTreeSet<&str> = matches.iter().map(|found| found.token.spelling.as_str()).collect();
        let mut brackets = BTreeSet::new();
        let mut suffixes = BTreeSet::new();
        for spelling in spellings {
            let ends = spelling.chars().take(1).chain(spelling.chars().next_back());
            brackets.extend(ends.filter(|end| is_bracket(*end)));
            let lower = spelling.to_lowercase();
            suffixes.extend(lower.char_indices().map(|(offset, _)| lower[offset..].to_owned()));
        }
        Self {
            controls,
            keywords,
            nonce: Nonce::random(),
            brackets: brackets.into_iter().collect(),
            longest: suffixes.iter().map(String::len).max().unwrap_or(0),
            suffixes,
            has_marked: false,
        }
    }

    fn mark_chat(&mut self, chat: &Chat) -> Chat {
        let mut marked = chat.with_messages(chat.messages.clone());
        let messages = marked.messages.as_array_mut().into_iter().flatten();
        for message in messages.filter_map(Value::as_object_mut) {
            let is_assistant = message.get("role").is_some_and(|role| role == "assistant");
            for (key, value) in message {
                match (key.as_str(), value) {
                    // Templates make turn markers of these.
                    ("role", Value::String(role)) if ROLES.contains(&role.as_str()) => {}
                    ("content", Value::String(text)) if is_assistant => *text = self.mark_reply(text),
                    (_, Value::String(text)) => *text = self.mark_text(text),
                    (_, value) => self.mark_data(value),
                }
            }
        }
        self.mark_data(&mut marked.tools);
        marked.variables.values_mut().for_each(|value| self.mark_data(value));
        marked
    }

    /// For calls, tools and variables, whose keys and values a template compares with its own words.
    fn mark_data(&mut self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.mark_unless_keyword(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.mark_data(item)),
            Value::Object(fields) => {
                for (key, mut value) in std::mem::take(fields) {
                    self.mark_data(&mut value);
                    fields.insert(self.mark_unless_keyword(&key), value);
                }
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    fn mark_unless_keyword(&mut self, text: &str) -> String {
        if text.len() <= self.longest && self.keywords.words.contains(&text.to_lowercase()) {
            return text.to_owned();
        }
        self.mark_text(text)
    }

    /// The marks of an assistant's reasoning stay as they are. They give a client nothing that
    /// `reasoning_content` does not.
    fn mark_reply(&mut self, text: &str) -> String {
        let mut offsets = self.risky_offsets(text);
        for mark in &self.keywords.reasoning_marks {
            for (start, _) in text.match_indices(mark) {
                (start..start + mark.len()).for_each(|offset| _ = offsets.remove(&offset));
            }
        }
        self.insert_nonces(text, offsets)
    }

    fn mark_text(&mut self, text: &str) -> String {
        let offsets = self.risky_offsets(text);
        self.insert_nonces(text, offsets)
    }

    /// Any spelling of a control token that takes something from this text includes one of these characters.
    fn risky_offsets(&self, text: &str) -> BTreeSet<usize> {
        let mut offsets = BTreeSet::new();
        for bracket in &self.brackets {
            offsets.extend(text.match_indices(*bracket).map(|(offset, _)| offset));
        }
        // A few control tokens have no brackets.
        offsets.extend(
            self.controls.matcher.find(text, |_| Verdict::Token).iter().map(|found| found.range.start),
        );
        if self.fits_inside_token(text.trim()) {
            offsets.insert(text.len() - text.trim_start().len());
        }
        offsets
    }

    fn fits_inside_token(&self, text: &str) -> bool {
        if text.is_empty() || text.len() > self.longest {
            return false;
        }
        let lower = text.to_lowercase();
        self.suffixes.range(lower.clone()..).next().is_some_and(|suffix| suffix.starts_with(&lower))
    }

    fn insert_nonces(&mut self, text: &str, offsets: BTreeSet<usize>) -> String {
        let mut marked = String::with_capacity(text.len());
        let mut done = 0;
        for offset in offsets {
            marked.push_str(&text[done..offset]);
            marked.push_str(self.nonce.as_str());
            done = offset;
            self.has_marked = true;
        }
        marked + &text[done..]
    }
}
