//! What ends a reply: the tokens that the model's files name, and whatever ends a turn in its chat template.

use serde_json::Value;

use super::settings::Settings;
use super::turns::{Turn, TurnKind, is_tag};
use super::{PieceKind, Template, Tokenizer};
use crate::files::{CONFIG, GENERATION_CONFIG};
use crate::{Files, Result};

#[derive(Debug, Clone, Default)]
pub struct Ends {
    /// The tokens at which `transformers` stops, and the tokenizer's own end token.
    named: Vec<u32>,
    /// Those that only an overruled file names, such as `config.json` beside `generation_config.json`.
    overruled: Vec<u32>,
    /// Those without which a reply would run on into the next turn.
    missing: Vec<u32>,
    /// Those that a reply is not expected to reach, but that would also end its turn.
    spare: Vec<u32>,
    /// Texts that end the reply to a chat, where no token does.
    pub texts: Vec<String>,
}

impl Ends {
    /// Those that the files name. [`Self::follow`] adds the template's.
    pub(super) fn read(files: &Files, settings: &Settings, tokenizer: &Tokenizer) -> Result<Self> {
        let generation = Value::Object(files.object(GENERATION_CONFIG)?);
        let mut named = match &generation["eos_token_id"] {
            Value::Null => token_ids(&settings.model["eos_token_id"]),
            ids => token_ids(ids),
        };
        named.extend(tokenizer.named_id("eos_token"));
        if !files.has(CONFIG) {
            // Meta's folders have no config that would name Llama 3's.
            named.extend(["<|eot_id|>", "<|eom_id|>"].into_iter().filter_map(|token| tokenizer.id(token)));
        }
        if tokenizer.id("[gMASK]").is_some() {
            // ChatGLM3 ends a reply by starting the next turn, which only its code knows.
            named.extend(["<|user|>", "<|observation|>"].into_iter().filter_map(|token| tokenizer.id(token)));
        }

        let mut overruled = config_ends(&settings.model);
        overruled.extend(settings.eos_tokens.iter().filter_map(|token| tokenizer.id(token)));
        // An id that is left over from another vocabulary may be a word or a sign in this one.
        overruled.retain(|id| {
            tokenizer
                .piece(*id)
                .is_some_and(|piece| piece.kind == PieceKind::Special || is_tag(&piece.spelling))
        });
        Ok(Self { named: distinct(named), overruled, ..Self::default() })
    }

    /// Adds tokens that another source names. Returns whether any is new.
    pub(super) fn name(&mut self, ids: &[u32]) -> bool {
        let count = self.named.len();
        self.named = distinct([&self.named, ids].concat());
        self.named.len() > count
    }

    /// Works out what ends each kind of turn in the template.
    pub(super) fn follow(&mut self, template: Option<&Template>, tokenizer: &Tokenizer) {
        (self.missing, self.spare, self.texts) = Default::default();
        let Some(template) = template else {
            self.missing = self.overruled.iter().copied().filter(|id| !self.named.contains(id)).collect();
            return;
        };
        let turns = template.sample_turns();
        let within = markers_within_answers(&turns, tokenizer);
        for turn in &turns {
            if self.is_reached_in(&turn.gap, tokenizer) {
                continue;
            }
            match turn.kind {
                TurnKind::Answer => self.end_answer(turn, &within, tokenizer),
                TurnKind::ToolCall => self.end_call(turn, &within, tokenizer),
            }
        }
        self.texts.dedup();
        // Llama 3 ends calls to its built-in tools so, which its template writes only on request.
        self.spare.extend(tokenizer.id("<|eom_id|>"));
    }

    fn end_answer(&mut self, turn: &Turn, within: &[u32], tokenizer: &Tokenizer) {
        let outer = |text: &str| -> Vec<u32> {
            tokenizer.markers(text).into_iter().filter(|id| !within.contains(id)).collect()
        };
        let (in_gap, in_ending) = (outer(&turn.gap), outer(&turn.ending));
        // Of several, the one that also ends the user's turn is the end of a turn. The others close a part of it.
        let after_user = tokenizer.markers(&turn.after_user);
        let shared: Vec<&u32> =
            in_gap.iter().filter(|id| in_ending.contains(id) && after_user.contains(id)).collect();
        // The user's text may be wrapped as the answer is, and then that closing marker is shared too.
        let shared =
            shared.iter().find(|id| !closes_one_of(within, ***id, tokenizer)).or(shared.first()).copied();
        let next = shared.or(in_gap.first()).copied();

        // Some templates end a chat's last turn with the model's end token, and earlier ones otherwise.
        if in_ending.first().is_some_and(|id| self.is_needed(*id)) {
            self.spare.extend(next);
        } else {
            self.missing.extend(next.or(in_ending.first().copied()));
        }

        if let Some(tag) = closing_tag(turn).filter(|tag| tokenizer.markers(tag).is_empty()) {
            self.texts.push(tag.into());
        } else if tokenizer.markers(&turn.gap).is_empty() {
            self.texts.extend(turn.role_label().map(String::from));
        }
    }

    fn end_call(&mut self, turn: &Turn, within: &[u32], tokenizer: &Tokenizer) {
        let between_calls = tokenizer.markers(&turn.body);
        let can_end =
            |id: &u32| tokenizer.can_end_a_call(*id) && !within.contains(id) && !between_calls.contains(id);
        let last = tokenizer.markers(&turn.ending).pop().filter(can_end);
        if last.is_none_or(|id| !self.is_needed(id)) {
            self.missing.extend(last.or(tokenizer.markers(&turn.gap).into_iter().find(can_end)));
        }
    }

    fn is_needed(&self, id: u32) -> bool {
        self.named.contains(&id) || self.missing.contains(&id)
    }

    fn is_reached_in(&self, text: &str, tokenizer: &Tokenizer) -> bool {
        tokenizer.encode(text).unwrap_or_default().into_iter().any(|id| self.is_needed(id))
    }

    /// Every token that ends a reply.
    pub(super) fn all(&self) -> Vec<u32> {
        distinct([&self.named[..], &self.missing, &self.overruled, &self.spare].concat())
    }

    /// The tokens that another runtime must be told of. A GGUF has room for only the first three.
    pub fn stored(&self) -> Vec<u32> {
        let (first, rest) = self.named.split_at(self.named.len().min(1));
        distinct([first, &self.missing, rest].concat())
    }

    /// Whether replies need an end token that the configs do not stop at.
    pub fn has_missing(&self) -> bool {
        !self.missing.is_empty()
    }
}

/// The ids in a value of `eos_token_id`, which is one or a list.
pub fn token_ids(value: &Value) -> Vec<u32> {
    let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    list.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect()
}

/// The end tokens that a `config.json` names, for itself or for its text model.
pub(crate) fn config_ends(config: &Value) -> Vec<u32> {
    [token_ids(&config["eos_token_id"]), token_ids(&config["text_config"]["eos_token_id"])].concat()
}

/// The markers that stand between the reasoning and the answer. A reply must not stop at them.
fn markers_within_answers(turns: &[Turn], tokenizer: &Tokenizer) -> Vec<u32> {
    let answers = turns.iter().filter(|turn| turn.kind == TurnKind::Answer);
    let mut within: Vec<u32> = answers.flat_map(|turn| tokenizer.markers(&turn.body)).collect();
    // A gpt-oss model reasons in a message of its own, even under a template that leaves reasoning out.
    if tokenizer.id("<|return|>").is_some() && tokenizer.id("<|channel|>").is_some() {
        within.extend(tokenizer.markers("<|end|><|start|><|channel|><|message|>"));
    }
    within
}

/// Whether a marker closes what one of these opens, as `<|END_TEXT|>` does `<|START_TEXT|>`.
fn closes_one_of(openers: &[u32], id: u32, tokenizer: &Tokenizer) -> bool {
    let spelling =
        |id: u32| tokenizer.piece(id).map(|piece| piece.spelling.to_lowercase()).unwrap_or_default();
    let closer = spelling(id);
    let partners =
        [("end", "start"), ("end", "begin"), ("</", "<")].map(|(own, other)| closer.replacen(own, other, 1));
    openers.iter().any(|opener| partners.contains(&spelling(*opener)))
}

/// The tag with which every answer closes, such as `<|im_end|>`.
fn closing_tag(turn: &Turn) -> Option<&str> {
    let gap = turn.gap.trim_start();
    let tag = &gap[..=gap.find(['>', ']'])?];
    let closes_answers = turn.ending.trim_start().starts_with(tag) && !turn.body.contains(tag);
    (is_tag(tag) && closes_answers).then_some(tag)
}

fn distinct(ids: Vec<u32>) -> Vec<u32> {
    let mut seen = std::collections::HashSet::new();
    ids.into_iter().filter(|id| seen.insert(*id)).collect()
}
