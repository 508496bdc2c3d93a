//! Finds a prompt's boundaries: the token positions that have only whole messages before them. The prefix cache may end
//! its reuse only at a boundary.
//!
//! The cached request and the new one must both have that boundary. So a chat also gets the boundaries that its
//! previous and its next request have, or a growing chat would compute some tokens twice.

use std::collections::BTreeSet;

use enginery_model::text::prompt::{PromptTrace, TagPosition, content, has_role};
use enginery_model::text::{ChatEncoder, EncodedPrompt, common_prefix_bytes};
use serde_json::Value;

/// The text that a template writes before the first message ends in a boundary only if it has at least this many
/// tokens.
const MIN_PREAMBLE_TOKENS: usize = 16;

/// The boundaries before and after each token that stands between messages. This works for a raw prompt too.
pub fn at_turn_markers(ids: &[u32], encoder: &ChatEncoder) -> BTreeSet<usize> {
    let markers = (0..ids.len()).filter(|index| encoder.is_turn_marker(ids[*index]));
    markers.flat_map(|index| [index, index + 1]).filter(|length| *length >= MIN_PREAMBLE_TOKENS).collect()
}

/// A chat's prompt, with all that shows where its messages are.
pub struct ChatLayout<'a> {
    pub messages: &'a [Value],
    pub text: &'a str,
    pub encoded: &'a EncodedPrompt,
    pub trace: &'a PromptTrace,
}

impl ChatLayout<'_> {
    /// The boundaries at the start and the end of each message's text.
    pub fn at_messages(&self) -> Vec<usize> {
        let mut boundaries = Vec::new();
        let traced_length = common_prefix_bytes(self.text, &self.trace.text);
        for (tag, offset) in self.trace.tags.iter().filter(|(_, offset)| *offset <= traced_length) {
            let message = &self.messages[tag.message];
            let length = self.encoded.tokens_before(*offset);
            match tag.place {
                TagPosition::Call => {}
                TagPosition::Start if tag.message == 0 => {
                    if !has_role(message, "system") && length >= MIN_PREAMBLE_TOKENS {
                        boundaries.push(length);
                    }
                }
                TagPosition::End if has_role(message, "assistant") => {
                    let reply = content(message);
                    let spaces = &reply[reply.trim_end().len()..];
                    let kept_spaces =
                        common_prefix_bytes(self.text.get(*offset..).unwrap_or_default(), spaces);
                    let length_with_spaces = self.encoded.tokens_before(offset + kept_spaces);
                    // The last token of a reply that `max_tokens` ended was never fed back to the model, so the cache
                    // ends one token earlier.
                    boundaries.extend([length, length_with_spaces, length_with_spaces.saturating_sub(1)]);
                }
                TagPosition::Start | TagPosition::End => boundaries.push(length),
            }
        }
        boundaries
    }

    /// How many tokens come before the text of the user's first message, or 0 if there is none.
    pub fn first_user_message_start(&self) -> usize {
        let traced_length = common_prefix_bytes(self.text, &self.trace.text);
        let first = self.trace.tags.iter().find(|(tag, _)| {
            tag.place == TagPosition::Start && has_role(&self.messages[tag.message], "user")
        });
        match first {
            Some((_, offset)) if *offset <= traced_length => self.encoded.tokens_before(*offset),
            _ => 0,
        }
    }

    /// The boundary where the prompt of another turn of this chat departs from this one, unless that is within a message.
    pub fn at_departure(&self, other_prompt: &str) -> Option<usize> {
        let departure = common_prefix_bytes(self.text, other_prompt);
        let previous_tag = self.trace.tags.iter().rfind(|(tag, offset)| match tag.place {
            TagPosition::Start => *offset < departure,
            TagPosition::End | TagPosition::Call => *offset <= departure,
        });
        let (tag, _) = previous_tag?;
        if tag.place == TagPosition::Start { None } else { Some(self.encoded.tokens_before(departure)) }
    }
}
