//! How an export fares at the last positions that its runtime serves.

use enginery_model::text::Text;
use enginery_model::{Description, Result, Rope, RopeScaling};
use enginery_reference::Reference;

use super::ranks::Ranks;
use crate::spread::SpreadText;
use crate::{Check, Name};

/// The other runtimes pick LongRoPE's factors once, by the length that they serve, and give short prompts the long ones.
pub fn as_served(model: &Description) -> Description {
    let mut served = model.clone();
    if let Some(Rope { scaling: RopeScaling::LongRope { factors, long_factors, .. }, .. }) = &mut served.rope
        && let Some(long_factors) = long_factors.take()
    {
        *factors = long_factors;
    }
    served
}

/// For an engine whose settings are known to be the checkpoint's.
pub fn check(ranks: &Ranks, text: &Text, length: usize, applies_window: bool) -> Result<Check> {
    let model = &ranks.model;
    let room = match &model.window {
        Some(window) if !applies_window => window.size.min(model.positions),
        _ => model.positions,
    };
    if length > room {
        let detail =
            format!("it would serve {length} positions, but its runtime computes only {room} rightly");
        let hint = format!("set `target.sequence_length` to {room} or less");
        return Ok(Check::new(Name::Context, false, detail, &hint));
    }
    let text = SpreadText::new(text, length)?;
    let is_finite = text.states(Reference::probed(ranks, ranks))?.iter().all(|value| value.is_finite());
    let detail = format!(
        "its window and rotary settings hold for {length} positions; on {} tokens spread over them, activations are {}",
        text.ids.len(),
        if is_finite { "finite" } else { "NaN or infinite" }
    );
    let hint = "set `target.dtype: bfloat16`, or lower `target.sequence_length`";
    Ok(Check::new(Name::Context, is_finite, detail, hint).reaching(length))
}
