//! The tokens that give a chat its structure, which only its template may write.

use std::collections::{HashMap, HashSet};
use std::sync::OnceLock;

use serde_json::{Value, json};

use super::added::{AddedToken, Matcher, Verdict};
use super::{Chat, Date, PieceKind, Text, Tokenizer};
use crate::Problem;

pub(super) struct ControlTokens {
    /// Finds their spellings.
    pub matcher: Matcher,
    tokens: HashMap<u32, ControlToken>,
    /// The added tokens that stand between messages, whether or not they are control tokens.
    turn_markers: HashSet<u32>,
}

struct ControlToken {
    spelling: String,
    /// The ordinary tokens that spell it. Few are ever needed, and each takes a pass over the vocabulary.
    as_text: OnceLock<Vec<u32>>,
}

/// What `transformers` would keep from a chat's input, by the tokenizer's config.
pub(super) struct ControlKeys {
    listed: Option<Vec<Value>>,
    /// Every added token that the template spells.
    sanitizes: bool,
}

impl ControlKeys {
    pub fn of(config: &Value) -> Self {
        Self {
            listed: config["chat_control_tokens"].as_array().cloned(),
            sanitizes: config["sanitize_control_tokens"] == true,
        }
    }

    fn name(&self, token: &AddedToken, text: &Text) -> bool {
        if let Some(listed) = &self.listed {
            return listed.iter().any(|spelling| *spelling == token.spelling);
        }
        self.sanitizes
            && !token.spelling.trim().is_empty()
            && text.template.as_ref().is_some_and(|template| template.source.contains(&token.spelling))
    }
}

impl ControlTokens {
    /// They are the special tokens, those that the tokenizer's config names, and the turn markers, which some
    /// tokenizers do not flag as special. `reasoning_marks` lie within a turn, so they mark none.
    pub fn new(text: &Text, added: &[AddedToken], reasoning_marks: &[&str]) -> Result<Self, Problem> {
        let turn_markers = turn_markers(text, added)?;
        let is_control = |token: &&AddedToken| {
            let marks_turn = turn_markers.contains(&token.id) && !reasoning_marks.contains(&&*token.spelling);
            token.is_special || marks_turn || text.control_keys.name(token, text)
        };
        let all: Vec<&AddedToken> = added.iter().filter(is_control).collect();
        let tokens = all.iter().map(|token| {
            (token.id, ControlToken { spelling: token.spelling.clone(), as_text: OnceLock::new() })
        });
        Ok(Self { tokens: tokens.collect(), matcher: Matcher::of_spellings(all.into_iter())?, turn_markers })
    }

    pub fn contains(&self, id: u32) -> bool {
        self.tokens.contains_key(&id)
    }

    pub fn is_turn_marker(&self, id: u32) -> bool {
        self.turn_markers.contains(&id)
    }

    /// A vocabulary may hold a control token among its ordinary pieces, and then gives it for plain text too.
    /// If `id` came from its spelling in `plain_text`, this gives the ordinary tokens to use in its place.
    pub fn replacement(&self, id: u32, plain_text: &str, tokenizer: &Tokenizer) -> Option<&[u32]> {
        let token = self.tokens.get(&id)?;
        // The unknown token also stands for characters that the vocabulary lacks.
        if !plain_text.contains(&token.spelling) {
            return None;
        }
        Some(token.as_text.get_or_init(|| self.spell(token.spelling.as_bytes(), tokenizer)))
    }

    /// Takes the longest ordinary token at each step.
    fn spell(&self, spelling: &[u8], tokenizer: &Tokenizer) -> Vec<u32> {
        let mut candidates = Vec::new();
        for id in (0..tokenizer.size() as u32).filter(|id| !self.contains(*id)) {
            if let Some(piece) = tokenizer.piece(id)
                && !piece.bytes.is_empty()
                && spelling.windows(piece.bytes.len()).any(|part| part == piece.bytes)
            {
                candidates.push((id, piece));
            }
        }
        let mut ids = Vec::new();
        let mut rest = spelling;
        while !rest.is_empty() {
            let fitting = candidates.iter().filter(|(_, piece)| rest.starts_with(&piece.bytes));
            match fitting.max_by_key(|(_, piece)| (piece.bytes.len(), piece.kind != PieceKind::Byte)) {
                Some((id, piece)) => {
                    ids.push(*id);
                    rest = &rest[piece.bytes.len()..];
                }
                None => rest = &rest[1..],
            }
        }
        ids
    }
}

/// The end tokens, and the added tokens that the template writes around the messages of each role.
fn turn_markers(text: &Text, added: &[AddedToken]) -> Result<HashSet<u32>, Problem> {
    // A vocabulary may also have added tokens for words and for runs of white space.
    let is_markup = |token: &&AddedToken| {
        token.is_special || (token.spelling.starts_with(is_bracket) && token.spelling.ends_with(is_bracket))
    };
    let matcher = Matcher::of_spellings(added.iter().filter(is_markup))?;
    let mut markers: HashSet<u32> = text.generation.end_tokens.iter().copied().collect();
    for roles in [&["system", "user"][..], &["user", "assistant", "user"], &["user", "assistant", "tool"]] {
        let messages =
            roles.iter().map(|role| json!({ "role": role, "content": "a", "tool_call_id": "aaaaaaaaa" }));
        let chat = Chat { messages: messages.collect(), generation_prompt: true, ..Chat::default() };
        // A template that refuses a role has no marker for it.
        if let Ok(prompt) = text.chat_text(&chat, Date::Fixed) {
            markers.extend(matcher.find(&prompt, |_| Verdict::Token).iter().map(|found| found.token.id));
        }
    }
    Ok(markers)
}

/// Whether a token that starts or ends with this character looks like markup, as `<s>` and `[INST]` do.
pub(super) fn is_bracket(character: char) -> bool {
    !character.is_alphanumeric() && !character.is_whitespace() && character != '▁'
}
