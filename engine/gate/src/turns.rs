//! Checks that a reply ends where the assistant's turn does.
//!
//! A model need not say anything that can be foreseen, so the check plays its part. It takes sample turns as the chat
//! template writes them, and asks the engine's stopping rules about each as if the model had said it.

use std::path::Path;

use enginery_model::files::GENERATION_CONFIG;
use enginery_model::text::{Text, Turn, TurnKind, token_ids};
use enginery_model::{Files, Problem, Result};
use enginery_runtime::Server;

use crate::behaviour::or_failed;
use crate::{Check, Limits, Name, Ran, Skip, Verdict};

/// Tells whether a reply to a chat would end within these tokens.
type Stops<'a> = &'a dyn Fn(&[u32]) -> Result<bool, Problem>;

/// A model without a chat template has no turns, and so no such check.
pub(crate) fn add_check(
    text: &Text,
    limits: &Limits,
    verdict: &mut Verdict,
    run: impl FnOnce() -> Result<Check>,
) {
    if text.template.is_none() {
        return;
    }
    if limits.applies(Skip::Turns) {
        verdict.add(or_failed(Name::Turns, run().map_err(|error| Vec::from(error).swap_remove(0))));
    } else {
        verdict.add(Check::skipped(Name::Turns, "named in `validate.skip`"));
    }
}

/// With the rules of the serving path.
pub fn served(server: &Server) -> Result<Check> {
    Ok(judge(&server.text, &|reply| server.ends_within(reply))?)
}

/// With the end tokens that another runtime finds in an export's files.
pub fn exported(text: &Text, folder: &Path) -> Result<Check> {
    let generation = Files::in_folder(folder)?.object(GENERATION_CONFIG)?;
    let mut ends: Vec<u32> = generation.get("eos_token_id").map(token_ids).unwrap_or_default();
    ends.extend(text.tokenizer.named_id("eos_token"));
    let check = judge(text, &|reply| Ok(reply.iter().any(|id| ends.contains(id))))?;
    if check.passed == Some(false) && !text.ends.texts.is_empty() {
        let reason =
            format!("turns end with the text {:?}, which an export's files cannot say", text.ends.texts[0]);
        return Ok(Check::skipped(Name::Turns, &reason));
    }
    Ok(Check { ran: Ran::Simulation, ..check })
}

fn judge(text: &Text, stops: Stops) -> Result<Check, Problem> {
    let turns = text.template.as_ref().map(|template| template.sample_turns()).unwrap_or_default();
    let mut ended = Vec::new();
    for turn in &turns {
        let kind = match turn.kind {
            TurnKind::Answer => "an answer",
            TurnKind::ToolCall => "a tool call",
        };
        match outcome(turn, text, stops)? {
            Outcome::Ends if !ended.contains(&kind) => ended.push(kind),
            Outcome::Ends | Outcome::Unmarked => {}
            Outcome::EndsEarly => {
                let detail = format!(
                    "a reply would end between its reasoning and its answer, in {:.200}",
                    format!("{:?}", turn.body)
                );
                let hint = "take that token out of `eos_token_id`, or name the right template in `model.chat_template`";
                return Ok(Check::new(Name::Turns, false, detail, hint));
            }
            Outcome::RunsOn => {
                let detail = format!(
                    "after {kind}, a reply would run on through {:.200} into the next turn",
                    format!("{:?}", turn.gap)
                );
                let hint = "build the engine again; if that does not help, add the turn's last token to `eos_token_id` in generation_config.json";
                return Ok(Check::new(Name::Turns, false, detail, hint));
            }
        }
    }
    let detail = if ended.is_empty() {
        "the template marks no end of a turn, so only the model's end tokens stop a reply".into()
    } else {
        format!("a reply ends where the template ends {}", ended.join(" or "))
    };
    Ok(Check::new(Name::Turns, true, detail, ""))
}

enum Outcome {
    Ends,
    EndsEarly,
    RunsOn,
    /// The template writes nothing by which the turn's end could be known.
    Unmarked,
}

fn outcome(turn: &Turn, text: &Text, stops: Stops) -> Result<Outcome, Problem> {
    let tokenizer = &text.tokenizer;
    let stops_in = |part: &str| stops(&tokenizer.encode(part)?);
    let [in_body, in_gap, in_ending] =
        [&turn.body, &turn.gap, &turn.ending].map(|part| tokenizer.markers(part));

    // Some models reason in a turn of its own, which ends as every other does.
    let is_one_turn = in_ending.first().is_none_or(|id| !in_body.contains(id));
    if turn.kind == TurnKind::Answer && is_one_turn && stops_in(&turn.body)? {
        return Ok(Outcome::EndsEarly);
    }
    if stops_in(&turn.gap)? {
        return Ok(Outcome::Ends);
    }
    // A model says what the template writes for a chat's last turn, which can differ from what it keeps of earlier ones.
    let is_rewritten = in_ending.first().is_some_and(|id| in_gap.first() != Some(id));
    if (is_rewritten || turn.kind == TurnKind::ToolCall) && stops_in(&turn.ending)? {
        return Ok(Outcome::Ends);
    }
    let mut only_after = in_gap.iter().chain(&in_ending).filter(|id| !in_body.contains(id));
    let is_marked = match turn.kind {
        TurnKind::Answer => only_after.next().is_some() || (in_gap.is_empty() && turn.role_label().is_some()),
        TurnKind::ToolCall => only_after.any(|id| tokenizer.can_end_a_call(*id)),
    };
    Ok(if is_marked { Outcome::RunsOn } else { Outcome::Unmarked })
}
