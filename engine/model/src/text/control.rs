//! The tokens that give a chat its structure, which only its template may write.

use std::collections::{HashMap, HashSet};
use std::sync::OnceLock;

use serde_json::json;

use super::added::{AddedToken, MatchDecision, TokenMatcher};
use super::settings::ControlTokenSettings;
use super::{Chat, PieceKind, TemplateDate, TextProcessor, Tokenizer};
use crate::Problem;

pub(super) struct ControlTokens {
    /// Finds the spellings of the control tokens in a text.
    pub matcher: TokenMatcher,
    tokens: HashMap<u32, ControlToken>,
    /// The added tokens that stand between messages, whether or not they are control tokens.
    turn_markers: HashSet<u32>,
}

struct ControlToken {
    spelling: String,
    /// The ordinary tokens that spell it. They are found on demand, because that takes a pass over the vocabulary
    /// and few are ever needed.
    as_text: OnceLock<Vec<u32>>,
}

impl ControlTokens {
    /// The control tokens are the special tokens, those that the tokenizer's config names, and the turn markers, which
    /// some tokenizers do not flag as special. `reasoning_tags` lie within a turn, so they are no turn markers.
    pub fn new(text: &TextProcessor, added: &[AddedToken], reasoning_tags: &[&str]) -> Result<Self, Problem> {
        let turn_markers = find_turn_markers(text, added)?;
        let is_control = |token: &&AddedToken| {
            let marks_turn = turn_markers.contains(&token.id) && !reasoning_tags.contains(&&*token.spelling);
            token.is_special || marks_turn || is_configured_as_control(token, text)
        };
        let control_tokens: Vec<&AddedToken> = added.iter().filter(is_control).collect();
        let mut tokens = HashMap::new();
        for token in &control_tokens {
            tokens.insert(
                token.id,
                ControlToken { spelling: token.spelling.clone(), as_text: OnceLock::new() },
            );
        }
        let matcher = TokenMatcher::from_spellings(control_tokens.into_iter())?;
        Ok(Self { matcher, tokens, turn_markers })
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
        Some(token.as_text.get_or_init(|| self.encode_as_text(token.spelling.as_bytes(), tokenizer)))
    }

    /// Spells a text with ordinary tokens, taking the longest one at each step.
    fn encode_as_text(&self, spelling: &[u8], tokenizer: &Tokenizer) -> Vec<u32> {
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
            let matching = candidates.iter().filter(|(_, piece)| rest.starts_with(&piece.bytes));
            match matching.max_by_key(|(_, piece)| (piece.bytes.len(), piece.kind != PieceKind::Byte)) {
                Some((id, piece)) => {
                    ids.push(*id);
                    rest = &rest[piece.bytes.len()..];
                }
                // A byte for which the vocabulary has no token is dropped.
                None => rest = &rest[1..],
            }
        }
        ids
    }
}

/// The end tokens, and the added tokens that the template writes around the messages of each role.
fn find_turn_markers(text: &TextProcessor, added: &[AddedToken]) -> Result<HashSet<u32>, Problem> {
    // A vocabulary may also have added tokens for words and for runs of white space.
    let is_markup = |token: &&AddedToken| {
        token.is_special || (token.spelling.starts_with(is_bracket) && token.spelling.ends_with(is_bracket))
    };
    let matcher = TokenMatcher::from_spellings(added.iter().filter(is_markup))?;
    let mut markers: HashSet<u32> = text.generation.end_tokens.iter().copied().collect();
    for roles in [&["system", "user"][..], &["user", "assistant", "user"], &["user", "assistant", "tool"]] {
        let messages =
            roles.iter().map(|role| json!({ "role": role, "content": "a", "tool_call_id": "aaaaaaaaa" }));
        let chat = Chat { messages: messages.collect(), generation_prompt: true, ..Chat::default() };
        // A template that refuses a role has no marker for it.
        if let Ok(prompt) = text.chat_text(&chat, TemplateDate::Fixed) {
            markers.extend(
                matcher.find(&prompt, |_| MatchDecision::Token).iter().map(|spelling| spelling.token.id),
            );
        }
    }
    Ok(markers)
}

/// Whether a token that starts or ends with this character looks like markup, as `<s>` and `[INST]` do.
pub(super) fn is_bracket(character: char) -> bool {
    !character.is_alphanumeric() && !character.is_whitespace() && character != '▁'
}

/// Whether the tokenizer's config makes `transformers` keep this token out of a chat's input.
fn is_configured_as_control(token: &AddedToken, text: &TextProcessor) -> bool {
    match &text.control_settings {
        ControlTokenSettings::Unset => false,
        ControlTokenSettings::Listed(spellings) => {
            spellings.iter().any(|spelling| *spelling == token.spelling)
        }
        ControlTokenSettings::AllInTemplate => {
            let is_in_template =
                text.template.as_ref().is_some_and(|template| template.source.contains(&token.spelling));
            is_in_template && !token.spelling.trim().is_empty()
        }
    }
}
