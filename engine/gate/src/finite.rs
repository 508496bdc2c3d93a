//! The checks for NaN and infinity. One that fails says where they come from.

use std::path::Path;
use std::sync::Arc;

use enginery_model::Result;
use enginery_reference::Reference;
use enginery_runtime::ggml::Gguf;
use enginery_runtime::llama::{Model, first_overflow};
use rayon::prelude::*;

use crate::{Check, Gate, Name, Observer, WINDOW};

/// Whole blocks of every type.
const TASK_WEIGHTS: usize = 1 << 16;

/// For a GGUF that has no checkpoint to be compared with.
pub fn weights(gguf: &Path, observer: &mut dyn Observer) -> Result<Check> {
    let file = Gguf::open(gguf)?;
    let (mut done, total) = (0, file.tensors().map(|(_, tensor)| tensor.weights as u64).sum());
    for (name, tensor) in file.tensors() {
        let tasks =
            (0..tensor.weights).into_par_iter().step_by(TASK_WEIGHTS).map_init(Vec::new, |values, first| {
                values.resize(TASK_WEIGHTS.min(tensor.weights - first), 0.0);
                file.read(name, first, values).map(|()| values.iter().all(|value| value.is_finite()))
            });
        if !tasks.try_reduce(|| true, |a, b| Ok(a && b))? {
            let hint = "the GGUF is damaged; get it again, or choose another";
            return Ok(Check::new(Name::Weights, false, format!("`{name}` holds NaN or infinity"), hint));
        }
        done += tensor.weights as u64;
        observer.progress(done, total);
    }
    Ok(Check::new(
        Name::Weights,
        true,
        "every weight is finite; there is no checkpoint to compare them with",
        "",
    ))
}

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
    let load = model.single(gate.trial.load, WINDOW);
    let hint = match gate.checkpoint {
        // The kernels of q4_1 keep sums of activations in float16.
        Some(_) => {
            "its activations overflow; try `weights: bfloat16` with `kv_cache: float32`, or in place of q4_1 `quantization: int5`"
        }
        None => "its activations overflow; try `kv_cache: float32`, or another GGUF",
    };
    Ok(failed("the engine", engine.count, first_overflow(model, load, gate.trial.threads, ids)?, hint))
}
