//! The check of a checkpoint that rounds its activations. No engine takes that rounding over, and the other checks
//! leave it out too. That is right only while it is noise, so the reference runs with it and without it.

use enginery_model::{Result, Scaling, Weights};
use enginery_reference::{Effect, Quantizing, Reference};

use crate::comparison::{self, mean_kl};
use crate::verdict::short;
use crate::{Check, Corpus, Gate, Name, Ran, Skip, Verdict, vectors};

const HINT: &str = "the engine would answer otherwise than the checkpoint. Name its unquantized original; \
                    or, to serve these weights without those scales, add `activations` to `validate.skip`";

/// Clipping is a change of the function, so it may cost only what weights of eight bits may.
const CLIPPING: Limit = Limit { max_kl: 0.02, min_cosine: 0.998 };
/// Rounding that costs more than weights of four bits may is no longer noise.
const ROUNDING: Limit = Limit { max_kl: 0.45, min_cosine: 0.95 };

struct Limit {
    max_kl: f64,
    /// For an embedding model.
    min_cosine: f64,
}

/// Adds nothing for a checkpoint without such rounding.
pub fn judge(gate: &Gate, corpus: &Corpus, verdict: &mut Verdict) -> Result<()> {
    let Some(weights) = gate.checkpoint.map(|known| known.weights) else { return Ok(()) };
    let Some(quantizers) = weights.quantizers() else { return Ok(()) };
    if !gate.trial.limits.applies(Skip::Activations) {
        verdict.add(Check::skipped(Name::Activations, "named in `validate.skip`"));
        return Ok(());
    }
    let ids = corpus.conversion();
    let plain = outputs(weights, Reference::new(weights), ids)?;
    // A checkpoint that overflows by itself is for `finite` to explain.
    if !plain.iter().all(|value| value.is_finite()) {
        return Ok(());
    }
    let measure = |effect: Effect, verb: &str, limit: Limit| -> Result<Check> {
        let quantizing = Quantizing::new(weights, quantizers, effect)?;
        let changed = outputs(weights, Reference::probed(weights, &quantizing), ids)?;
        let cause = format!("the checkpoint's {verb} of activations, which the engine leaves out,");
        let mut check = if weights.description().embedding.is_some() {
            let what = format!("the cosine similarity with and without {cause}");
            Check::at_least(
                Name::Activations,
                &what,
                vectors::likeness(&changed, &plain),
                limit.min_cosine,
                HINT,
            )
        } else {
            let kl = mean_kl(&comparison::positions(&changed, &plain, ids));
            Check::at_most(Name::Activations, &format!("mean KL from {cause}"), kl, limit.max_kl, HINT)
        };
        if check.passed == Some(false) {
            check.detail += &format!("; `{}` changes them most", quantizing.worst());
        }
        Ok(Check { ran: Ran::Simulation, ..check.reaching(ids.len()) })
    };

    let can_clip =
        quantizers.values().any(|one| !matches!(one.scaling, Scaling::Dynamic { bound: None, .. }));
    let mut clipping_note = String::new();
    if can_clip {
        let clipping = measure(Effect::Clipping, "clipping", CLIPPING)?;
        if clipping.passed == Some(false) {
            verdict.add(clipping);
            return Ok(());
        }
        clipping_note =
            format!("; with its clipping alone it is {}", short(clipping.value.unwrap_or_default()));
    }
    let mut rounding = measure(Effect::Rounding, "rounding", ROUNDING)?;
    rounding.detail += &clipping_note;
    verdict.add(rounding);
    Ok(())
}

/// The logits at each position, or an embedding model's vector.
fn outputs(weights: &dyn Weights, reference: Reference, ids: &[u32]) -> Result<Vec<f32>> {
    let states = reference.states(&[ids], &mut |_| ())?.concat();
    match weights.description().embedding {
        Some(_) => Ok(reference.vector(&states)),
        None => reference.logits(&states),
    }
}
