//! The check `activations`, for a checkpoint that quantizes its activations.
//!
//! No engine quantizes its activations as the checkpoint asks, and the other checks leave that out too. This is
//! harmless only if the quantization adds mere noise, so this check runs the reference once with it and once without.

use enginery_model::{Quantizers, Result, Scaling, Weights};
use enginery_reference::{FakeQuantization, QuantizerEffect, Reference};

use crate::check::{Check, CheckName, three_digits};
use crate::corpus::Corpus;
use crate::gate::Gate;
use crate::limits::Skip;
use crate::statistics;
use crate::verdict::Verdict;

const HINT: &str = "the engine would answer otherwise than the checkpoint. Name its unquantized original; \
                    or, to serve these weights without those scales, add `activations` to `validate.skip`";

/// One effect of the quantizers, and how far it may move the outputs.
struct EffectLimit {
    effect: QuantizerEffect,
    noun: &'static str,
    max_kl: f64,
    /// An embedding model has this limit in place of `max_kl`.
    min_cosine: f64,
}

/// Clipping changes the function that the model computes, so it gets the tight limits of eight-bit weights.
const CLIPPING: EffectLimit =
    EffectLimit { effect: QuantizerEffect::Clipping, noun: "clipping", max_kl: 0.02, min_cosine: 0.998 };
/// Rounding gets the limits of four-bit weights. If it moves the outputs further, it is no longer mere noise.
const ROUNDING: EffectLimit =
    EffectLimit { effect: QuantizerEffect::Rounding, noun: "rounding", max_kl: 0.45, min_cosine: 0.95 };

/// Adds the check, unless the checkpoint leaves its activations as they are.
pub fn add_check(gate: &Gate, corpus: &Corpus, verdict: &mut Verdict) -> Result<()> {
    let Some(checkpoint) = gate.checkpoint else { return Ok(()) };
    let weights = checkpoint.weights;
    let Some(quantizers) = weights.quantizers() else { return Ok(()) };
    if !gate.setup.limits.applies(Skip::Activations) {
        verdict.add(Check::skipped_by_spec(CheckName::Activations));
        return Ok(());
    }
    let ids = corpus.conversion_ids();
    let unquantized_outputs = compute_outputs(weights, Reference::new(weights), ids)?;
    // If the checkpoint overflows even without quantized activations, the check `finite` reports that.
    if !statistics::all_finite(&unquantized_outputs) {
        return Ok(());
    }
    let comparison = ActivationComparison { weights, quantizers, ids, unquantized_outputs };

    let mut clipping_note = String::new();
    if can_clip(quantizers) {
        let clipping = comparison.measure(CLIPPING)?;
        if clipping.has_failed() {
            verdict.add(clipping);
            return Ok(());
        }
        let value = three_digits(clipping.value.unwrap_or_default());
        clipping_note = format!("; with its clipping alone it is {value}");
    }
    let mut rounding = comparison.measure(ROUNDING)?;
    rounding.detail += &clipping_note;
    verdict.add(rounding);
    Ok(())
}

/// Whether any quantizer can clip its values. Only one whose scales follow the values without a bound never does.
fn can_clip(quantizers: &Quantizers) -> bool {
    quantizers
        .values()
        .any(|quantizer| !matches!(quantizer.scaling, Scaling::Dynamic { bound: None, .. } | Scaling::Mxfp4))
}

struct ActivationComparison<'a> {
    weights: &'a dyn Weights,
    quantizers: &'a Quantizers,
    ids: &'a [u32],
    unquantized_outputs: Vec<f32>,
}

impl ActivationComparison<'_> {
    /// Runs the reference with one effect of the quantizers, and checks how far that moves the outputs.
    fn measure(&self, limit: EffectLimit) -> Result<Check> {
        let quantizing = FakeQuantization::new(self.weights, self.quantizers, limit.effect)?;
        let outputs = compute_outputs(self.weights, Reference::probed(self.weights, &quantizing), self.ids)?;
        let cause = format!("the checkpoint's {} of activations, which the engine leaves out,", limit.noun);
        let mut check = if self.weights.description().embedding.is_some() {
            let subject = format!("the cosine similarity with and without {cause}");
            let similarity = statistics::vector_similarity(&outputs, &self.unquantized_outputs);
            Check::at_least(CheckName::Activations, &subject, similarity, limit.min_cosine, HINT)
        } else {
            let scores = statistics::compare_logits(&outputs, &self.unquantized_outputs, self.ids);
            let subject = format!("mean KL from {cause}");
            Check::at_most(CheckName::Activations, &subject, statistics::mean_kl(&scores), limit.max_kl, HINT)
        };
        if check.has_failed() {
            check.detail += &format!("; `{}` changes them most", quantizing.worst_quantizer());
        }
        Ok(check.with_reach(self.ids.len()).in_simulation())
    }
}

/// Returns the logits at each position, or an embedding model's vector.
fn compute_outputs(weights: &dyn Weights, reference: Reference, ids: &[u32]) -> Result<Vec<f32>> {
    let states = reference.states(&[ids], &mut |_| ())?.concat();
    if weights.description().embedding.is_some() {
        reference.embedding_vector(&states)
    } else {
        reference.logits(&states)
    }
}
