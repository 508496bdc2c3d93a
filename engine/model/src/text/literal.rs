//! Finds out which spellings of control tokens in a prompt are a client's, and so must stay text.
//!
//! Searching the client's strings is not enough: a template may join two of them, cut something out of one, or put
//! its own brackets around it. So the chat is rendered a second time, with a nonce before each character of the
//! client's that could be part of a control token. A spelling without a nonce in it is the template's own.

use std::collections::{BTreeSet, HashSet};
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::added::{MatchDecision, TokenMatch};
use super::control::{ControlTokens, is_bracket};
use super::nonce::Nonce;
use super::{Chat, Template};
use crate::Problem;

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
/// The keys by which a tool call is read, even if the template never mentions calls.
const CALL_KEYS: [&str; 3] = ["function", "name", "arguments"];

/// A rendered prompt, which knows where a client's text could be taken for a control token.
pub struct RenderedPrompt {
    pub text: String,
    /// The offsets of the client's characters that no control token may include, in order.
    client_offsets: Vec<usize>,
}

impl RenderedPrompt {
    /// A prompt in which every spelling of a control token is that token.
    pub(super) fn trusted(text: String) -> Self {
        Self { text, client_offsets: Vec::new() }
    }

    /// A text that a client wrote alone, so that no spelling of a control token in it is that token.
    pub(super) fn untrusted(text: String) -> Self {
        Self { client_offsets: text.char_indices().map(|(offset, _)| offset).collect(), text }
    }

    /// How many bytes two prompts start with that are the same, and are a client's in the same places.
    pub fn common_length(&self, other: &Self) -> usize {
        let equal =
            self.client_offsets.iter().zip(&other.client_offsets).take_while(|(ours, theirs)| ours == theirs);
        let index = equal.count();
        let first_difference =
            self.client_offsets.get(index).into_iter().chain(other.client_offsets.get(index));
        first_difference.copied().fold(common_prefix_bytes(&self.text, &other.text), usize::min)
    }

    /// The part from this offset on.
    pub(super) fn tail(&self, start: usize) -> Self {
        let client_offsets =
            self.client_offsets.iter().filter_map(|offset| offset.checked_sub(start)).collect();
        Self { text: self.text[start..].into(), client_offsets }
    }

    /// Takes the nonces out of a rendering, and notes where they were.
    fn from_marked(marked: &str, nonce: &Nonce) -> Self {
        let mut prompt = Self::trusted(String::with_capacity(marked.len()));
        for (index, part) in marked.split(nonce.as_str()).enumerate() {
            if index > 0 {
                prompt.client_offsets.push(prompt.text.len());
            }
            prompt.text.push_str(part);
        }
        prompt
    }

    /// The last character in this range that no control token may include.
    pub(super) fn last_client_offset(&self, range: &std::ops::Range<usize>) -> Option<usize> {
        let before_end =
            &self.client_offsets[..self.client_offsets.partition_point(|offset| *offset < range.end)];
        before_end.last().copied().filter(|offset| range.contains(offset))
    }

    /// Decides whether the spelling of a control token is the template's. If not, the search goes on right after
    /// the client's last character, where one of the template's may start.
    pub(super) fn decide(&self, candidate: &TokenMatch) -> MatchDecision {
        match self.last_client_offset(&candidate.range) {
            Some(offset) => MatchDecision::TextUntil(offset + 1),
            None => MatchDecision::Token,
        }
    }

    /// The control tokens that the prompt would have.
    fn control_ids(&self, controls: &ControlTokens) -> Vec<u32> {
        let matches = controls.matcher.find(&self.text, |candidate| self.decide(candidate));
        matches.iter().map(|candidate| candidate.token.id).collect()
    }
}

pub fn common_prefix_bytes(a: &str, b: &str) -> usize {
    const RUN: usize = 256;
    // Most of a long prompt is equal, and slices compare far quicker than bytes do.
    let a = a.as_bytes();
    let b = b.as_bytes();
    let equal_runs = a.chunks_exact(RUN).zip(b.chunks_exact(RUN)).take_while(|(a, b)| a == b);
    let start = equal_runs.count() * RUN;
    start + a[start..].iter().zip(&b[start..]).take_while(|(a, b)| a == b).count()
}

/// What a template looks for in its input, and would not recognize with a nonce in it.
pub(super) struct TemplateKeywords {
    /// The attributes and the quoted words in its source, in lower case.
    words: HashSet<String>,
    /// Templates cut an assistant's earlier reasoning out at these tags.
    reasoning_tags: Vec<String>,
}

impl TemplateKeywords {
    pub fn new(template: Option<&Template>, reasoning_tags: &[&str]) -> Self {
        static WORD: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#"\.(\w+)|['"](\w+)['"]"#).expect("the pattern is valid"));
        let sources = template.into_iter().flat_map(|template| [&template.source, &template.tools_source]);
        let words = sources.flat_map(|source| WORD.captures_iter(source)).map(|captures| {
            let (_, [word]) = captures.extract();
            word
        });
        Self {
            words: words.chain(CALL_KEYS).map(str::to_lowercase).collect(),
            reasoning_tags: reasoning_tags.iter().map(|tag| tag.to_string()).collect(),
        }
    }
}

/// Renders a chat, and finds the client's part in each spelling of a control token.
pub(super) fn render_with_origins(
    chat: &Chat,
    controls: &ControlTokens,
    keywords: &TemplateKeywords,
    render: impl Fn(&Chat) -> Result<String, Problem>,
) -> Result<RenderedPrompt, Problem> {
    let plain = RenderedPrompt::trusted(render(chat)?);
    let mut inserter = NonceInserter::new(&plain.text, controls, keywords);
    let marked = inserter.mark_chat(chat);
    if !inserter.has_marked {
        return Ok(plain);
    }
    let traced = RenderedPrompt::from_marked(&render(&marked)?, &inserter.nonce);
    // The two differ if the template acts on markup in a message. The rendering without nonces is then the right one,
    // as long as it has only the template's own control tokens.
    if traced.text != plain.text && traced.control_ids(controls) == plain.control_ids(controls) {
        return Ok(plain);
    }
    Ok(traced)
}

/// Puts nonces into a chat's strings.
struct NonceInserter<'a> {
    controls: &'a ControlTokens,
    keywords: &'a TemplateKeywords,
    nonce: Nonce,
    /// The first and last characters of the prompt's control tokens. If a spelling starts or ends in one of the
    /// client's strings, that string holds one of these characters.
    brackets: Vec<char>,
    /// The suffixes of those tokens in lower case, to find the strings that could lie wholly inside one.
    suffixes: BTreeSet<String>,
    longest_token_bytes: usize,
    /// Whether any nonce was inserted. If not, the second rendering is not needed.
    has_marked: bool,
}

impl<'a> NonceInserter<'a> {
    fn new(prompt: &str, controls: &'a ControlTokens, keywords: &'a TemplateKeywords) -> Self {
        let matches = controls.matcher.find(prompt, |_| MatchDecision::Token);
        let spellings: BTreeSet<&str> =
            matches.iter().map(|candidate| candidate.token.spelling.as_str()).collect();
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
            longest_token_bytes: suffixes.iter().map(String::len).max().unwrap_or(0),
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
                    // Templates build turn markers from the standard roles, so these get no nonce.
                    ("role", Value::String(role)) if ROLES.contains(&role.as_str()) => {}
                    ("content", Value::String(text)) if is_assistant => *text = self.mark_reply(text),
                    (_, Value::String(text)) => *text = self.mark_text(text),
                    (_, value) => self.mark_data(value),
                }
            }
        }
        self.mark_data(&mut marked.tools);
        for value in marked.variables.values_mut() {
            self.mark_data(value);
        }
        marked
    }

    /// Marks calls, tools and variables. A template compares their keys and values with its own words, so those
    /// words stay as they are.
    fn mark_data(&mut self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.mark_unless_keyword(text),
            Value::Array(items) => {
                for item in items {
                    self.mark_data(item);
                }
            }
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
        if text.len() <= self.longest_token_bytes && self.keywords.words.contains(&text.to_lowercase()) {
            return text.to_owned();
        }
        self.mark_text(text)
    }

    /// Marks an assistant's text. Its reasoning tags stay as they are, since they give a client nothing that
    /// `reasoning_content` does not.
    fn mark_reply(&mut self, text: &str) -> String {
        let mut offsets = self.risky_offsets(text);
        for tag in &self.keywords.reasoning_tags {
            for (start, _) in text.match_indices(tag) {
                for offset in start..start + tag.len() {
                    offsets.remove(&offset);
                }
            }
        }
        self.insert_nonces(text, offsets)
    }

    fn mark_text(&mut self, text: &str) -> String {
        let offsets = self.risky_offsets(text);
        self.insert_nonces(text, offsets)
    }

    /// The offsets that need a nonce. Any spelling of a control token that takes something from this text includes
    /// one of these characters.
    fn risky_offsets(&self, text: &str) -> BTreeSet<usize> {
        let mut offsets = BTreeSet::new();
        for bracket in &self.brackets {
            offsets.extend(text.match_indices(*bracket).map(|(offset, _)| offset));
        }
        // A few control tokens have no brackets.
        offsets.extend(
            self.controls
                .matcher
                .find(text, |_| MatchDecision::Token)
                .iter()
                .map(|candidate| candidate.range.start),
        );
        if self.fits_inside_token(text.trim()) {
            offsets.insert(text.len() - text.trim_start().len());
        }
        offsets
    }

    /// Whether the whole text is a part of the spelling of one of the prompt's control tokens.
    fn fits_inside_token(&self, text: &str) -> bool {
        if text.is_empty() || text.len() > self.longest_token_bytes {
            return false;
        }
        let lower = text.to_lowercase();
        self.suffixes.range(lower.clone()..).next().is_some_and(|suffix| suffix.starts_with(&lower))
    }

    fn insert_nonces(&mut self, text: &str, offsets: BTreeSet<usize>) -> String {
        let mut marked = String::with_capacity(text.len());
        let mut copied = 0;
        for offset in offsets {
            marked.push_str(&text[copied..offset]);
            marked.push_str(self.nonce.as_str());
            copied = offset;
            self.has_marked = true;
        }
        marked + &text[copied..]
    }
}
