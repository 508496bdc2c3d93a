//! Shows whether and where a template writes each message, by tags that go through it with the messages.

use std::collections::HashSet;

use serde_json::Value;

use super::fit::{content, has_role};
use crate::text::Nonce;

/// A tag is the nonce and then its number, in this many digits. A request's body has no room for more tags.
const DIGITS: usize = 7;

/// What a tag is put on.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// Before a message's first character that is no white space.
    Start,
    /// After its last.
    End,
    /// After the name in one of its calls.
    Call,
}

#[derive(Clone, Copy)]
pub struct Tag {
    /// The message's index.
    pub message: usize,
    pub place: Place,
}

/// Messages with tags in their texts.
pub struct Tagged {
    pub messages: Vec<Value>,
    nonce: Nonce,
    tags: Vec<Tag>,
}

/// A rendering of tagged messages.
pub struct Trace {
    /// Without the tags. It is the true prompt, except where a tag has changed what the template does.
    pub text: String,
    /// The tags that it had, in order, each with its offset in `text`.
    pub tags: Vec<(Tag, usize)>,
    /// The index of the first message of which the text or a call is missing.
    pub missing: Option<usize>,
}

impl Tagged {
    pub fn new(messages: &[Value]) -> Self {
        let mut tagged = Self { messages: Vec::new(), nonce: Nonce::random(), tags: Vec::new() };
        for (index, message) in messages.iter().enumerate() {
            let message = tagged.tag_message(index, message);
            tagged.messages.push(message);
        }
        tagged
    }

    fn tag_message(&mut self, index: usize, original: &Value) -> Value {
        let mut message = original.clone();
        let text = content(original);
        let core = text.trim();
        if !core.is_empty() {
            let before = &text[..text.len() - text.trim_start().len()];
            let after = &text[text.trim_end().len()..];
            let (start, end) = (self.new_tag(index, Place::Start), self.new_tag(index, Place::End));
            message["content"] = [before, &start, core, &end, after].concat().into();
        } else if has_role(original, "tool") {
            // A command without output has still run, and the model must learn that.
            let (start, end) = (self.new_tag(index, Place::Start), self.new_tag(index, Place::End));
            message["content"] = [text, &start, &end].concat().into();
        }
        for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some(Value::String(name)) = call.pointer_mut("/function/name") {
                name.push_str(&self.new_tag(index, Place::Call));
            }
        }
        message
    }

    fn new_tag(&mut self, message: usize, place: Place) -> String {
        self.tags.push(Tag { message, place });
        format!("{}{:0DIGITS$}", self.nonce.as_str(), self.tags.len() - 1)
    }

    pub fn read(&self, rendering: &str) -> Trace {
        let mut parts = rendering.split(self.nonce.as_str());
        let mut text = parts.next().unwrap_or_default().to_owned();
        let mut tags = Vec::new();
        let mut seen = HashSet::new();
        for part in parts {
            let (digits, rest) = part.split_at_checked(DIGITS).unwrap_or(("", part));
            if let Ok(number) = digits.parse::<usize>()
                && let Some(tag) = self.tags.get(number)
            {
                seen.insert(number);
                tags.push((*tag, text.len()));
            }
            text.push_str(rest);
        }
        let is_reply = |tag: &Tag| has_role(&self.messages[tag.message], "assistant");
        let is_missing = |(number, tag): &(usize, &Tag)| match tag.place {
            // Templates cut an assistant's earlier reasoning out on purpose, so one end of its text is enough.
            Place::Start if is_reply(tag) => !seen.contains(number) && !seen.contains(&(number + 1)),
            Place::End if is_reply(tag) => false,
            _ => !seen.contains(number),
        };
        let missing = self.tags.iter().enumerate().find(is_missing).map(|(_, tag)| tag.message);
        Trace { text, tags, missing }
    }
}
