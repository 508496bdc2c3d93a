//! The check `context` for an export: how it fares at the last positions that its runtime serves.

use enginery_model::text::TextProcessor;
use enginery_model::{Description, Result, Rope, RopeScaling};

use super::ranks::Ranks;
use crate::check::{Check, CheckName};
use crate::context::spread_text::SpreadText;
use crate::statistics::all_finite;
use crate::verdict::Verdict;

/// Describes the model as the other runtimes compute it. They pick LongRoPE's factors once, by the length that they
/// serve, and so give short prompts the long factors too.
pub fn describe_as_served(model: &Description) -> Description {
    let mut served = model.clone();
    if let Some(Rope { scaling: RopeScaling::LongRope { factors, long_factors, .. }, .. }) = &mut served.rope
        && let Some(long_factors) = long_factors.take()
    {
        *factors = long_factors;
    }
    served
}

/// Replaces the hint of a failed `kl` or `top1`. More bits would not help an engine whose runtime gives LongRoPE's long
/// factors to the gate's short texts.
pub fn add_long_rope_hints(short_positions: usize, verdict: &mut Verdict) {
    for check in &mut verdict.checks {
        if matches!(check.name, CheckName::Kl | CheckName::KlP99 | CheckName::Top1) && check.has_failed() {
            check.hint = Some(format!(
                "past a `target.sequence_length` of {short_positions}, this runtime gives LongRoPE's long factors to \
                 short prompts too: lower it, or use the embedded runtime"
            ));
        }
    }
}

/// Checks that the runtime can compute `length` positions, and that the activations stay finite up to there. The
/// engine's settings must be known to be the checkpoint's.
pub fn check(
    ranks: &Ranks,
    text: &TextProcessor,
    length: usize,
    runtime_applies_window: bool,
) -> Result<Check> {
    let model = &ranks.model;
    let max_length = match &model.window {
        Some(window) if !runtime_applies_window => window.size.min(model.positions),
        _ => model.positions,
    };
    if length > max_length {
        let detail =
            format!("it would serve {length} positions, but its runtime computes only {max_length} rightly");
        let hint = format!("set `target.sequence_length` to {max_length} or less");
        return Ok(Check::failed(CheckName::Context, detail, &hint));
    }

    let text = SpreadText::with_gaps(text, length)?;
    let is_finite = all_finite(&text.reference_states(ranks.simulation())?);
    let detail = format!(
        "its window and rotary settings hold for {length} positions; on {} tokens spread over them, activations are {}",
        text.ids.len(),
        if is_finite { "finite" } else { "NaN or infinite" }
    );
    let hint = "set `target.dtype: bfloat16`, or lower `target.sequence_length`";
    Ok(Check::new(CheckName::Context, is_finite, detail, hint).with_reach(length))
}
