//! Works out what ends a reply: the tokens that the model's files name, and whatever ends a turn in its chat template.

use serde_json::Value;

use super::settings::TokenizerSettings;
use super::turns::{SampleTurn, TurnKind, is_tag};
use super::{PieceKind, Template, Tokenizer};
use crate::files::{CONFIG, GENERATION_CONFIG};
use crate::{Files, Result};

/// The markers that end a turn in every published template that has them.
const USUAL_TURN_ENDS: [&str; 6] =
    ["<|im_end|>", "<|eot_id|>", "<|eot|>", "<end_of_turn>", "<turn|>", "<|END_OF_TURN_TOKEN|>"];

/// The tokens and the texts that end a reply.
#[derive(Debug, Clone, Default)]
pub struct StopConditions {
    /// The tokens at which `transformers` stops, and the tokenizer's own end token.
    named: Vec<u32>,
    /// The tokens that only an overruled file names, such as `config.json` beside `generation_config.json`.
    overruled: Vec<u32>,
    /// The tokens that no config names, but without which a reply would run on into the next turn.
    required: Vec<u32>,
    /// The tokens that a reply is not expected to reach, but that would also end its turn.
    optional: Vec<u32>,
    /// Texts that end the reply to a chat, where no token does.
    pub texts: Vec<String>,
}

impl StopConditions {
    /// Reads the tokens that the files name. [`Self::infer_from_template`] adds those of the template.
    pub(super) fn read(files: &Files, settings: &TokenizerSettings, tokenizer: &Tokenizer) -> Result<Self> {
        let generation = Value::Object(files.object(GENERATION_CONFIG)?);
        let mut named = match &generation["eos_token_id"] {
            Value::Null => token_ids(&settings.model["eos_token_id"]),
            ids => token_ids(ids),
        };
        named.extend(tokenizer.named_id("eos_token"));
        if !files.has(CONFIG) {
            // Meta's folders have no config that would name Llama 3's end tokens.
            named.extend(["<|eot_id|>", "<|eom_id|>"].into_iter().filter_map(|token| tokenizer.id(token)));
        }
        if tokenizer.id("[gMASK]").is_some() {
            // ChatGLM3 ends a reply by starting the next turn, which only its code knows.
            named.extend(["<|user|>", "<|observation|>"].into_iter().filter_map(|token| tokenizer.id(token)));
        }

        let mut overruled = config_end_tokens(&settings.model);
        overruled.extend(settings.eos_tokens.iter().filter_map(|token| tokenizer.id(token)));
        // An id that is left over from another vocabulary may be a word or a sign in this one.
        overruled.retain(|id| {
            tokenizer
                .piece(*id)
                .is_some_and(|piece| piece.kind == PieceKind::Special || is_tag(&piece.spelling))
        });
        Ok(Self { named: deduplicated(named), overruled, ..Self::default() })
    }

    /// Adds tokens that another source names. Returns whether any is new.
    pub(super) fn add_named(&mut self, ids: &[u32]) -> bool {
        let count = self.named.len();
        self.named = deduplicated([&self.named, ids].concat());
        self.named.len() > count
    }

    /// Works out what ends each kind of turn in the template.
    pub(super) fn infer_from_template(&mut self, template: Option<&Template>, tokenizer: &Tokenizer) {
        self.required.clear();
        self.optional.clear();
        self.texts.clear();
        let Some(template) = template else {
            self.required = self.overruled.iter().copied().filter(|id| !self.named.contains(id)).collect();
            return;
        };
        let turns = template.sample_turns();
        if turns.is_empty() {
            self.add_usual_turn_ends(template, tokenizer);
        }
        let inner_markers = markers_within_answers(&turns, tokenizer);
        for turn in &turns {
            if self.is_reached_in(&turn.gap, tokenizer) {
                continue;
            }
            match turn.kind {
                TurnKind::Answer => self.add_answer_end(turn, &inner_markers, tokenizer),
                TurnKind::ToolCall => self.add_call_end(turn, &inner_markers, tokenizer),
            }
        }
        self.texts.dedup();
        // Llama 3 ends calls to its built-in tools with this token, which its template writes only on request.
        self.optional.extend(tokenizer.id("<|eom_id|>"));
    }

    /// A template that needs variables or parts of its own renders no sample turn, but its source shows its markers.
    fn add_usual_turn_ends(&mut self, template: &Template, tokenizer: &Tokenizer) {
        let spelt = USUAL_TURN_ENDS.into_iter().filter(|marker| template.source.contains(marker));
        let ids = spelt.filter_map(|marker| tokenizer.id(marker));
        self.required = ids.filter(|id| !self.named.contains(id)).collect();
    }

    /// Adds the token or the text that ends an answer. `inner_markers` occur within answers, and so cannot end one.
    fn add_answer_end(&mut self, turn: &SampleTurn, inner_markers: &[u32], tokenizer: &Tokenizer) {
        let outer_markers = |text: &str| -> Vec<u32> {
            tokenizer.markers(text).into_iter().filter(|id| !inner_markers.contains(id)).collect()
        };
        let before_next_turn = outer_markers(&turn.gap);
        let at_end_of_chat = outer_markers(&turn.ending);
        let after_user = tokenizer.markers(&turn.after_user);

        // Of several markers, the one that also ends the user's turn is the end of a turn. The others close a part of it.
        let shared: Vec<&u32> = before_next_turn
            .iter()
            .filter(|id| at_end_of_chat.contains(id) && after_user.contains(id))
            .collect();
        // The user's text may be wrapped as the answer is, and then that wrapper's closing marker is shared too.
        let not_closing = shared.iter().find(|id| !closes_one_of(inner_markers, ***id, tokenizer));
        let turn_end = not_closing.or(shared.first()).copied().or(before_next_turn.first()).copied();

        // Some templates end a chat's last turn with the model's end token, and earlier turns with another.
        if at_end_of_chat.first().is_some_and(|id| self.stops_reply(*id)) {
            self.optional.extend(turn_end);
        } else {
            self.required.extend(turn_end.or(at_end_of_chat.first().copied()));
        }

        if let Some(tag) = closing_tag(turn)
            && tokenizer.markers(tag).is_empty()
        {
            self.texts.push(tag.into());
        } else if tokenizer.markers(&turn.gap).is_empty() {
            self.texts.extend(turn.role_label().map(String::from));
        }
    }

    /// Adds the token that hands a turn over to a tool.
    fn add_call_end(&mut self, turn: &SampleTurn, inner_markers: &[u32], tokenizer: &Tokenizer) {
        let between_calls = tokenizer.markers(&turn.body);
        let can_end = |id: &u32| {
            tokenizer.can_end_a_call(*id) && !inner_markers.contains(id) && !between_calls.contains(id)
        };
        let last = tokenizer.markers(&turn.ending).pop().filter(can_end);
        if last.is_none_or(|id| !self.stops_reply(id)) {
            self.required.extend(last.or(tokenizer.markers(&turn.gap).into_iter().find(can_end)));
        }
    }

    /// Whether the token is already known to be one at which replies must stop.
    fn stops_reply(&self, id: u32) -> bool {
        self.named.contains(&id) || self.required.contains(&id)
    }

    /// Whether a reply that goes on with this text would stop within it.
    fn is_reached_in(&self, text: &str, tokenizer: &Tokenizer) -> bool {
        tokenizer.encode(text).unwrap_or_default().into_iter().any(|id| self.stops_reply(id))
    }

    /// Every token that ends a reply.
    pub(super) fn all_tokens(&self) -> Vec<u32> {
        deduplicated([&self.named[..], &self.required, &self.overruled, &self.optional].concat())
    }

    /// The tokens that another runtime must be told of, the most important first. A GGUF holds only the first three.
    pub fn tokens_to_store(&self) -> Vec<u32> {
        let (first_named, other_named) = self.named.split_at(self.named.len().min(1));
        deduplicated([first_named, &self.required, other_named].concat())
    }

    /// Whether replies need an end token that the configs do not stop at.
    pub fn has_missing(&self) -> bool {
        !self.required.is_empty()
    }
}

/// The ids in a value of `eos_token_id`, which is one or a list.
pub fn token_ids(value: &Value) -> Vec<u32> {
    let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    list.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect()
}

/// The end tokens that a `config.json` names, for itself or for its text model.
pub(crate) fn config_end_tokens(config: &Value) -> Vec<u32> {
    [token_ids(&config["eos_token_id"]), token_ids(&config["text_config"]["eos_token_id"])].concat()
}

/// The markers that stand between the reasoning and the answer. A reply must not stop at them.
fn markers_within_answers(turns: &[SampleTurn], tokenizer: &Tokenizer) -> Vec<u32> {
    let answers = turns.iter().filter(|turn| turn.kind == TurnKind::Answer);
    let mut inner_markers: Vec<u32> = answers.flat_map(|turn| tokenizer.markers(&turn.body)).collect();
    // A gpt-oss model reasons in a message of its own, even under a template that leaves reasoning out.
    if tokenizer.id("<|return|>").is_some() && tokenizer.id("<|channel|>").is_some() {
        inner_markers.extend(tokenizer.markers("<|end|><|start|><|channel|><|message|>"));
    }
    inner_markers
}

/// Whether a marker closes what one of these opens, as `<|END_TEXT|>` does `<|START_TEXT|>`.
fn closes_one_of(openers: &[u32], id: u32, tokenizer: &Tokenizer) -> bool {
    let spelling =
        |id: u32| tokenizer.piece(id).map(|piece| piece.spelling.to_lowercase()).unwrap_or_default();
    let closer = spelling(id);
    let matching_openers = [("end", "start"), ("end", "begin"), ("</", "<")]
        .map(|(closing, opening)| closer.replacen(closing, opening, 1));
    openers.iter().any(|opener| matching_openers.contains(&spelling(*opener)))
}

/// The tag with which every answer closes, such as `<|im_end|>`.
fn closing_tag(turn: &SampleTurn) -> Option<&str> {
    let gap = turn.gap.trim_start();
    let tag = &gap[..=gap.find(['>', ']'])?];
    let closes_answers = turn.ending.trim_start().starts_with(tag) && !turn.body.contains(tag);
    (is_tag(tag) && closes_answers).then_some(tag)
}

fn deduplicated(ids: Vec<u32>) -> Vec<u32> {
    let mut known = std::collections::HashSet::new();
    ids.into_iter().filter(|id| known.insert(*id)).collect()
}
