//! Shows whether and where a template writes each message, by tags that go through it with the messages.

use std::collections::HashSet;

use serde_json::Value;

use super::messages::{content, has_role};
use crate::text::nonce::Nonce;

/// A tag is the nonce and then its number, in this many digits. A request's body is too small for more tags.
const NUMBER_DIGITS: usize = 7;

/// Where in a message a tag is put.
#[derive(Clone, Copy, PartialEq)]
pub enum TagPosition {
    /// Before a message's first character that is no white space.
    Start,
    /// After a message's last character that is no white space.
    End,
    /// After the name in one of its calls.
    Call,
}

/// A mark in a message, by which its place in the prompt is found.
#[derive(Clone, Copy)]
pub struct MessageTag {
    /// The message's index.
    pub message: usize,
    pub place: TagPosition,
}

/// Messages with tags in their texts.
pub struct TaggedMessages {
    pub messages: Vec<Value>,
    nonce: Nonce,
    tags: Vec<MessageTag>,
}

/// A rendering of tagged messages, which shows where each of them went.
pub struct PromptTrace {
    /// The rendering without the tags. It is the true prompt, except where a tag has changed what the template
    /// does.
    pub text: String,
    /// The tags that the rendering had, in order, each with its offset in `text`.
    pub tags: Vec<(MessageTag, usize)>,
    /// The index of the first message of which the text or a call is missing.
    pub missing: Option<usize>,
}

impl TaggedMessages {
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
        let trimmed = text.trim();
        if !trimmed.is_empty() {
            let before = &text[..text.len() - text.trim_start().len()];
            let after = &text[text.trim_end().len()..];
            let start = self.new_tag(index, TagPosition::Start);
            let end = self.new_tag(index, TagPosition::End);
            message["content"] = [before, &start, trimmed, &end, after].concat().into();
        } else if has_role(original, "tool") {
            // A command without output has still run, and the model must learn that.
            let start = self.new_tag(index, TagPosition::Start);
            let end = self.new_tag(index, TagPosition::End);
            message["content"] = [text, &start, &end].concat().into();
        }
        for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some(Value::String(name)) = call.pointer_mut("/function/name") {
                name.push_str(&self.new_tag(index, TagPosition::Call));
            }
        }
        message
    }

    fn new_tag(&mut self, message: usize, place: TagPosition) -> String {
        self.tags.push(MessageTag { message, place });
        format!("{}{:0NUMBER_DIGITS$}", self.nonce.as_str(), self.tags.len() - 1)
    }

    /// Finds the tags in a rendering of the messages, and takes them out.
    pub fn read(&self, rendering: &str) -> PromptTrace {
        let mut parts = rendering.split(self.nonce.as_str());
        let mut text = parts.next().unwrap_or_default().to_owned();
        let mut tags = Vec::new();
        let mut rendered_numbers = HashSet::new();
        for part in parts {
            let (digits, rest) = part.split_at_checked(NUMBER_DIGITS).unwrap_or(("", part));
            if let Ok(number) = digits.parse::<usize>()
                && let Some(tag) = self.tags.get(number)
            {
                rendered_numbers.insert(number);
                tags.push((*tag, text.len()));
            }
            text.push_str(rest);
        }
        PromptTrace { text, tags, missing: self.first_missing_message(&rendered_numbers) }
    }

    fn first_missing_message(&self, rendered_numbers: &HashSet<usize>) -> Option<usize> {
        for (number, tag) in self.tags.iter().enumerate() {
            let is_reply = has_role(&self.messages[tag.message], "assistant");
            let is_shown = match tag.place {
                // Templates cut an assistant's earlier reasoning out on purpose, so one end of its text is enough.
                TagPosition::Start if is_reply => {
                    rendered_numbers.contains(&number) || rendered_numbers.contains(&(number + 1))
                }
                TagPosition::End if is_reply => true,
                _ => rendered_numbers.contains(&number),
            };
            if !is_shown {
                return Some(tag.message);
            }
        }
        None
    }
}
