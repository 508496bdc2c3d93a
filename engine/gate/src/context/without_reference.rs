//! The checks `context` and `finite` for an engine that has nothing to be compared with.

use enginery_model::{OWN_CACHE_ARCHITECTURES, Result};

use super::shared::{SHORTEN_HINT, first_failure_or_first, lengths_to_test, with_state_check};
use super::spread_text::{BridgeToken, MAX_TEXT_TOKENS, SpreadText};
use super::tail_text::TailText;
use crate::check::{Check, CheckName, three_digits};
use crate::engine_file::{EngineFile, POSITION_EMBEDDING};
use crate::setup::{EngineUnderTest, GateSetup};
use crate::statistics::{self, PositionScore};

/// Past the positions that a model has learned, its perplexity grows by far more than this factor.
const MAX_PERPLEXITY_GROWTH: f64 = 4.0;

/// Runs the check `finite` on one short text.
pub fn check_finite(setup: &GateSetup, engine: &EngineUnderTest) -> Result<Check> {
    let length = setup.load.sequence_length.min(MAX_TEXT_TOKENS);
    let is_embedding_model = !setup.limits.generates_text();
    let is_finite = if is_embedding_model {
        let text = TailText::new(&engine.text, length)?;
        statistics::all_finite(&text.engine_vector(setup, &engine.model)?)
    } else {
        let text = SpreadText::without_gaps(&engine.text, length)?;
        score_text(setup, engine, &text)?.iter().all(|score| score.is_engine_finite)
    };

    let outputs = if is_embedding_model { "vectors" } else { "logits" };
    let detail = if is_finite {
        format!("all {outputs} are finite")
    } else {
        format!("the engine gives NaN or infinite {outputs}")
    };
    let hint = "its activations overflow on this machine; take an engine with a wider type or KV cache";
    Ok(Check::new(CheckName::Finite, is_finite, detail, hint).with_reach(length))
}

/// Checks that the outputs stay finite up to the last served position, and that the perplexity does not explode.
pub fn check_context(setup: &GateSetup, file: &EngineFile, engine: &EngineUnderTest) -> Result<Check> {
    let served_length = file.served_length(setup);
    if !setup.limits.generates_text() {
        return check_vector_is_finite(setup, engine, served_length);
    }
    let summary = &file.summary;
    let max_length = engine.model.max_positions().saturating_sub(summary.soft_prompt);
    if served_length > max_length {
        let detail = format!(
            "the runtime does not apply the sliding window, so only {max_length} positions are right"
        );
        let hint = format!("set `target.sequence_length` to {max_length} or less");
        return Ok(Check::failed(CheckName::Context, detail, &hint));
    }

    let lengths = lengths_to_test(served_length, summary.short_rope_positions, summary.soft_prompt);
    let plain_text = SpreadText::without_gaps(&engine.text, lengths[0])?;
    let plain_perplexity = plain_text.engine_perplexity(&score_text(setup, engine, &plain_text)?);
    let check_text = |text: &SpreadText| -> Result<Check> {
        Ok(check_perplexity_growth(setup, file, engine, text, plain_perplexity)?.with_reach(text.span()))
    };
    // These models compress or pick their keys by blocks of positions, which a gap would leave half filled.
    if OWN_CACHE_ARCHITECTURES.contains(&summary.family.as_str()) {
        return check_text(&SpreadText::after_lead_in(&engine.text, served_length)?);
    }

    let mut checks = Vec::new();
    for length in lengths.into_iter().rev() {
        checks.push(check_text(&SpreadText::with_gaps(&engine.text, length)?)?);
    }
    let check = first_failure_or_first(checks);
    if !engine.model.is_recurrent() {
        return Ok(check);
    }
    let long_text = SpreadText::after_lead_in(&engine.text, served_length)?;
    Ok(with_state_check(check, check_text(&long_text)?, long_text.span()))
}

fn check_vector_is_finite(setup: &GateSetup, engine: &EngineUnderTest, length: usize) -> Result<Check> {
    let text = TailText::new(&engine.text, length)?;
    let is_finite = statistics::all_finite(&text.engine_vector(setup, &engine.model)?);
    let state = if is_finite { "finite" } else { "NaN or infinite" };
    let detail = format!("{}, the vector is {state}; it was compared with no reference", text.describe());
    Ok(Check::new(CheckName::Context, is_finite, detail, SHORTEN_HINT).with_reach(length))
}

/// Compares the perplexity of a text with that of the same tokens at the first positions.
fn check_perplexity_growth(
    setup: &GateSetup,
    file: &EngineFile,
    engine: &EngineUnderTest,
    text: &SpreadText,
    plain_perplexity: f64,
) -> Result<Check> {
    let scores = score_text(setup, engine, text)?;
    let on_text = text.describe();
    let hint = format!("the model does not hold up at this length: {SHORTEN_HINT}");
    if !scores.iter().all(|score| score.is_engine_finite) {
        return Ok(Check::failed(
            CheckName::Context,
            format!("{on_text}, logits are NaN or infinite"),
            &hint,
        ));
    }
    // A model with learned positions was never trained on texts with gaps, so gaps raise its perplexity even if it is
    // sound. It needs no such test: it cannot be served past its training length, where its table of positions ends.
    if file.has_tensor(POSITION_EMBEDDING) {
        return Ok(Check::passed(
            CheckName::Context,
            format!("with no reference, {on_text}, logits are finite"),
        ));
    }
    let perplexity = text.engine_perplexity(&scores);
    let subject = format!(
        "with no reference, {on_text}, logits are finite, and perplexity goes from {} to {}: its growth",
        three_digits(plain_perplexity),
        three_digits(perplexity)
    );
    Ok(Check::at_most(
        CheckName::Context,
        &subject,
        perplexity / plain_perplexity,
        MAX_PERPLEXITY_GROWTH,
        &hint,
    ))
}

fn score_text(setup: &GateSetup, engine: &EngineUnderTest, text: &SpreadText) -> Result<Vec<PositionScore>> {
    let logits = text.engine_logits(&engine.model, setup.load, setup.threads, BridgeToken::Visible)?;
    Ok(statistics::score_without_reference(&logits, &text.ids))
}
