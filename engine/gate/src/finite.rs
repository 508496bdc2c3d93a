//! The checks for NaN and infinity. One that fails says where they come from.

use std::sync::Arc;

use enginery_model::Result;
use enginery_reference::Reference;
use enginery_runtime::Load;
use enginery_runtime::llama::{Model, first_overflow};

use crate::{Check, Gate, Name};

/// Counts the results that are not finite, on one side.
#[derive(Default)]
pub struct Faults<'a> {
    count: usize,
    /// The first window that has one.
    window: Option<&'a [u32]>,
}

impl<'a> Faults<'a> {
    pub fn add(&mut self, window: &'a [u32], count: usize) {
        self.count += count;
        self.window = self.window.or((count > 0).then_some(window));
    }
}

/// `what` are the results, and `places` what each belongs to.
pub fn results(
    gate: &Gate,
    model: &Arc<Model>,
    [reference, engine]: [Faults; 2],
    (what, places): (&str, &str),
) -> Result<Check> {
    let failed = |who: &str, count: usize, place: Option<String>, hint: &str| {
        let place = place.map(|place| format!(", first in {place}")).unwrap_or_default();
        Check::new(
            Name::Finite,
            false,
            format!("{who} gives NaN or infinite {what} at {count} {places}{place}"),
            hint,
        )
    };
    if let Some((known, ids)) = gate.reference().zip(reference.window) {
        let place = Reference::new(known.weights).first_overflow(ids)?;
        let hint = "get it again, or go back to an earlier revision";
        return Ok(failed("the checkpoint itself", reference.count, Some(place), hint));
    }
    let Some(ids) = engine.window else {
        return Ok(Check::new(Name::Finite, true, format!("all {what} are finite"), ""));
    };
    let load = Load { batch_size: 1, sequence_length: ids.len(), ..gate.trial.load };
    let hint = match gate.checkpoint {
        // The kernels of q4_1 keep sums of activations in float16.
        Some(_) => {
            "its activations overflow; try `weights: bfloat16` with `kv_cache: float32`, or in place of q4_1 `quantization: int5`"
        }
        None => "its activations overflow; try `kv_cache: float32`, or another GGUF",
    };
    Ok(failed("the engine", engine.count, first_overflow(model, load, gate.trial.threads, ids)?, hint))
}
