//! Renders sample turns of the assistant, to see what a chat template writes around them.
//!
//! Each message of a sample chat is a rare word, so that the template's own text can be told from the rest.

use serde_json::{Value, json};

use super::probe::{ANSWER, QUESTION, RESULT as NEXT_MESSAGE, THOUGHT};
use super::{Chat, PieceKind, Template, Tokenizer};

const ARGUMENTS: [&str; 2] = ["wagtail", "dunnock"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TurnKind {
    Answer,
    ToolCall,
}

/// What a template writes within and after one sample turn of the assistant.
#[derive(Debug)]
pub struct SampleTurn {
    pub kind: TurnKind,
    /// The text from the assistant's first word to its last: the reasoning and the answer, or two calls.
    pub body: String,
    /// What follows the last word, up to the first word of the next message.
    pub gap: String,
    /// What follows the last word if the chat ends there.
    pub ending: String,
    /// What follows the user's last word, up to the assistant's first.
    pub(super) after_user: String,
}

impl Template {
    /// Renders an answer without tools, an answer with tools on offer, and a tool call. Those that the template
    /// cannot write are left out.
    pub fn sample_turns(&self) -> Vec<SampleTurn> {
        let mut turns = Vec::from_iter(self.sample_answer(&Value::Null));
        if self.tools_source.contains("tool") {
            let parameters = json!({
                "type": "object", "required": ["bird"],
                "properties": { "bird": { "type": "string", "description": "Its name" } },
            });
            let function =
                json!({ "name": "look_up", "description": "Finds a bird", "parameters": parameters });
            let tools = json!([{ "type": "function", "function": function }]);
            turns.extend(self.sample_answer(&tools));
            // Some templates take only one call in a turn.
            let call =
                self.sample_calls(&tools, &ARGUMENTS).or_else(|| self.sample_calls(&tools, &ARGUMENTS[..1]));
            turns.extend(call);
        }
        turns
    }

    fn sample_answer(&self, tools: &Value) -> Option<SampleTurn> {
        let plain = json!({ "role": "assistant", "content": ANSWER });
        let mut reasoned = plain.clone();
        for key in ["reasoning_content", "reasoning", "thinking"] {
            reasoned[key] = THOUGHT.into();
        }
        // Some templates refuse an answer without its reasoning.
        let (answer, continued) = [&plain, &reasoned].into_iter().find_map(|answer| {
            Some((
                answer,
                self.render_sample(
                    json!([user_message(QUESTION), answer, user_message(NEXT_MESSAGE)]),
                    tools,
                    true,
                )?,
            ))
        })?;
        let gap = between(&continued, ANSWER, NEXT_MESSAGE)?;
        let ended = self.render_sample(json!([user_message(QUESTION), answer]), tools, false);

        let with_reasoning =
            self.render_sample(json!([user_message(QUESTION), reasoned]), tools, false).unwrap_or_default();
        let body = match between(&with_reasoning, THOUGHT, ANSWER) {
            Some(middle) => format!("{THOUGHT}{middle}{ANSWER}"),
            None => ANSWER.into(),
        };
        Some(SampleTurn {
            kind: TurnKind::Answer,
            body,
            gap: gap.into(),
            ending: ended.as_deref().and_then(|text| after(text, ANSWER)).unwrap_or_default().into(),
            after_user: between(&continued, QUESTION, ANSWER).unwrap_or_default().into(),
        })
    }

    /// Renders a turn with one call for each of the `arguments`.
    fn sample_calls(&self, tools: &Value, arguments: &[&str]) -> Option<SampleTurn> {
        let mut calls = Vec::new();
        let mut results = Vec::new();
        for (index, bird) in arguments.iter().enumerate() {
            // Mistral's templates insist on ids of nine characters.
            let id = format!("call0000{index}");
            let function = json!({ "name": "look_up", "arguments": { "bird": bird } });
            calls.push(json!({ "id": id, "type": "function", "function": function }));
            results.push(
                json!({ "role": "tool", "name": "look_up", "tool_call_id": id, "content": NEXT_MESSAGE }),
            );
        }
        let mut messages =
            vec![user_message(QUESTION), json!({ "role": "assistant", "content": "", "tool_calls": calls })];
        let ended = self.render_sample(json!(messages), tools, false);
        messages.extend(results);
        let continued = self.render_sample(json!(messages), tools, true)?;

        let first = arguments.first()?;
        let last = arguments.last()?;
        let body = match between(&continued, first, last) {
            Some(middle) => format!("{first}{middle}{last}"),
            None => last.to_string(),
        };
        Some(SampleTurn {
            kind: TurnKind::ToolCall,
            body,
            gap: between(&continued, last, NEXT_MESSAGE)?.into(),
            ending: ended.as_deref().and_then(|text| after(text, last)).unwrap_or_default().into(),
            after_user: String::new(),
        })
    }

    fn render_sample(&self, messages: Value, tools: &Value, generation_prompt: bool) -> Option<String> {
        self.render_probe(Chat { messages, tools: tools.clone(), generation_prompt, ..Chat::default() })
    }
}

impl SampleTurn {
    /// The gap as a text to stop at, if it names the next speaker, as `\nUser:` does. A separator alone or a
    /// bare word would also occur within replies.
    pub fn role_label(&self) -> Option<&str> {
        let trimmed = self.gap.trim_end();
        let has_word = trimmed.contains(char::is_alphanumeric);
        let has_punctuation =
            trimmed.contains(|character: char| !character.is_alphanumeric() && character != ' ');
        if !has_word || !has_punctuation {
            return None;
        }
        // Without the space after it, a last word would match the start of longer ones.
        Some(if trimmed.ends_with(char::is_alphanumeric) { &self.gap } else { trimmed })
    }
}

impl Tokenizer {
    /// The tokens of a template's text that give a chat its structure, whether or not they are marked special.
    pub fn markers(&self, text: &str) -> Vec<u32> {
        let unknown = self.named_id("unk_token");
        let is_marker = |id: &u32| {
            self.piece(*id).is_some_and(|piece| match piece.kind {
                // The unknown token may stand for a character of plain text.
                PieceKind::Special if Some(*id) == unknown => text.contains(&piece.spelling),
                PieceKind::Special => !piece.spelling.trim().is_empty(),
                PieceKind::Added | PieceKind::Normal => is_tag(&piece.spelling),
                PieceKind::Byte => false,
            })
        };
        self.encode(text).unwrap_or_default().into_iter().filter(is_marker).collect()
    }

    /// The text of tokens, with special tokens spelt out.
    pub fn spelling_of(&self, ids: &[u32]) -> String {
        let pieces = ids.iter().filter_map(|id| self.piece(*id));
        let bytes = pieces.flat_map(|piece| match piece.kind {
            PieceKind::Special => piece.spelling.as_bytes(),
            _ => &piece.bytes,
        });
        String::from_utf8_lossy(&bytes.copied().collect::<Vec<u8>>()).into_owned()
    }

    /// Whether a marker can hand a turn over to a tool. A closing tag is a part of the call, which the reply must show.
    pub fn can_end_a_call(&self, id: u32) -> bool {
        self.piece(id)
            .is_some_and(|piece| piece.kind == PieceKind::Special && !piece.spelling.starts_with("</"))
    }
}

/// Whether a text is spelt like `<|im_end|>` or `[INST]`.
pub(crate) fn is_tag(text: &str) -> bool {
    let is_bracketed = text.starts_with(['<', '[']) && text.ends_with(['>', ']', '[']);
    is_bracketed
        && text.len() > 3
        && text.contains(char::is_alphabetic)
        && !text.contains(char::is_whitespace)
}

fn user_message(content: &str) -> Value {
    json!({ "role": "user", "content": content })
}

/// The text after the last occurrence of a word, in any letter case.
fn after<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    let start = text.to_ascii_lowercase().rfind(word)?;
    Some(&text[start + word.len()..])
}

/// The text between the last occurrence of `first` and the next occurrence of `second`.
fn between<'a>(text: &'a str, first: &str, second: &str) -> Option<&'a str> {
    let rest = after(text, first)?;
    Some(&rest[..rest.to_ascii_lowercase().find(second)?])
}
