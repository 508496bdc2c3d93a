//! The check `turns`: a reply ends where the assistant's turn does.
//!
//! What a model says cannot be foreseen, so the check does not run it. It takes sample turns as the chat template
//! writes them, and applies the engine's stopping rules to each as if the model had generated it.

use std::path::Path;

use enginery_model::files::GENERATION_CONFIG;
use enginery_model::text::{SampleTurn, TextProcessor, TurnKind, token_ids};
use enginery_model::{Files, Problem, Result};
use enginery_runtime::InferenceServer;

use crate::check::{Check, CheckName, into_problem};
use crate::limits::{Limits, Skip};
use crate::verdict::Verdict;

/// Says whether a reply to a chat would end within these tokens.
type StopRule<'a> = &'a dyn Fn(&[u32]) -> Result<bool, Problem>;

/// What the stopping rules do with one sample turn.
enum TurnEnd {
    Stops,
    StopsBeforeAnswer,
    RunsIntoNextTurn,
    /// The template writes nothing by which the turn's end could be known.
    Unmarked,
}

/// Adds the result of `run_check`, and what the template can do. A model without one has no turns, and no such check.
pub(crate) fn add_check(
    text: &TextProcessor,
    limits: &Limits,
    verdict: &mut Verdict,
    run_check: impl FnOnce() -> Result<Check>,
) {
    let Some(format) = text.format() else { return };
    verdict.capabilities = Some(format.capabilities());
    if limits.applies(Skip::Turns) {
        verdict.add(Check::or_failed(CheckName::Turns, run_check().map_err(into_problem)));
    } else {
        verdict.add(Check::skipped_by_spec(CheckName::Turns));
    }
}

/// Checks the stopping rules of the embedded server.
pub fn check_server(server: &InferenceServer) -> Result<Check> {
    Ok(check_sample_turns(&server.text, &|reply| server.would_end_chat_reply(reply))?)
}

/// Checks the end tokens that another runtime finds in an export's files.
pub fn check_export(text: &TextProcessor, folder: &Path) -> Result<Check> {
    let generation_config = Files::in_folder(folder)?.object(GENERATION_CONFIG)?;
    let mut end_tokens: Vec<u32> = generation_config.get("eos_token_id").map(token_ids).unwrap_or_default();
    end_tokens.extend(text.tokenizer.named_id("eos_token"));
    let check = check_sample_turns(text, &|reply| Ok(reply.iter().any(|id| end_tokens.contains(id))))?;
    if check.has_failed()
        && let Some(end_text) = text.ends.texts.first()
    {
        let reason = format!("turns end with the text {end_text:?}, which an export's files cannot say");
        return Ok(Check::skipped(CheckName::Turns, &reason));
    }
    Ok(check.in_simulation())
}

fn check_sample_turns(text: &TextProcessor, stops: StopRule) -> Result<Check, Problem> {
    let turns = text.template.as_ref().map(|template| template.sample_turns()).unwrap_or_default();
    if turns.is_empty() {
        return Ok(Check::skipped(CheckName::Turns, "the template renders no chat of plain messages"));
    }
    let mut stopped_kinds = Vec::new();
    for turn in &turns {
        let kind = match turn.kind {
            TurnKind::Answer => "an answer",
            TurnKind::ToolCall => "a tool call",
        };
        match find_turn_end(turn, text, stops)? {
            TurnEnd::Stops => {
                if !stopped_kinds.contains(&kind) {
                    stopped_kinds.push(kind);
                }
            }
            TurnEnd::Unmarked => {}
            TurnEnd::StopsBeforeAnswer => {
                let body = format!("{:?}", turn.body);
                let detail =
                    format!("a reply would end between its reasoning and its answer, in {body:.200}");
                let hint = "take that token out of `eos_token_id`, or name the right template in `model.chat_template`";
                return Ok(Check::failed(CheckName::Turns, detail, hint));
            }
            TurnEnd::RunsIntoNextTurn => {
                let gap = format!("{:?}", turn.gap);
                let detail =
                    format!("after {kind}, a reply would run on through {gap:.200} into the next turn");
                let hint = "build the engine again; if that does not help, add the turn's last token to `eos_token_id` in generation_config.json";
                return Ok(Check::failed(CheckName::Turns, detail, hint));
            }
        }
    }
    let detail = if stopped_kinds.is_empty() {
        "the template marks no end of a turn, so only the model's end tokens stop a reply".into()
    } else {
        format!("a reply ends where the template ends {}", stopped_kinds.join(" or "))
    };
    Ok(Check::passed(CheckName::Turns, detail))
}

/// Applies the stopping rules to the parts of a turn: its body, the gap between it and the next turn, and the
/// ending that it gets as a chat's last turn.
fn find_turn_end(turn: &SampleTurn, text: &TextProcessor, stops: StopRule) -> Result<TurnEnd, Problem> {
    let tokenizer = &text.tokenizer;
    let stops_in = |part: &str| stops(&tokenizer.encode(part)?);
    let body_markers = tokenizer.markers(&turn.body);
    let gap_markers = tokenizer.markers(&turn.gap);
    let ending_markers = tokenizer.markers(&turn.ending);

    // Some models reason in a turn of its own, which ends as every other does.
    let is_single_turn = ending_markers.first().is_none_or(|id| !body_markers.contains(id));
    if turn.kind == TurnKind::Answer && is_single_turn && stops_in(&turn.body)? {
        return Ok(TurnEnd::StopsBeforeAnswer);
    }
    if stops_in(&turn.gap)? {
        return Ok(TurnEnd::Stops);
    }
    // A model generates what the template writes for a chat's last turn, which can differ from what the template
    // keeps of earlier ones.
    let last_turn_ends_differently = ending_markers.first().is_some_and(|id| gap_markers.first() != Some(id));
    if (last_turn_ends_differently || turn.kind == TurnKind::ToolCall) && stops_in(&turn.ending)? {
        return Ok(TurnEnd::Stops);
    }

    // Nothing stops the reply. That is a fault only if the template marks the turn's end.
    let mut end_markers = gap_markers.iter().chain(&ending_markers).filter(|id| !body_markers.contains(id));
    let is_end_marked = match turn.kind {
        TurnKind::Answer => {
            end_markers.next().is_some() || (gap_markers.is_empty() && turn.role_label().is_some())
        }
        TurnKind::ToolCall => end_markers.any(|id| tokenizer.can_end_a_call(*id)),
    };
    Ok(if is_end_marked { TurnEnd::RunsIntoNextTurn } else { TurnEnd::Unmarked })
}
