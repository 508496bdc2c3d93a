//! The checks that compare a reranker with its reference: `finite`, `scores` and `order`.

use std::sync::Arc;

use enginery_model::Result;
use enginery_reference::Reference;
use enginery_runtime::llama::LlamaModel;

use crate::check::{Check, CheckName};
use crate::corpus::Corpus;
use crate::embeddings::{count_non_finite, open_embedder};
use crate::finite::{self, OutputKind};
use crate::gate::Gate;
use crate::limits::Skip;
use crate::reference_states::ReferenceStates;
use crate::verdict::Verdict;

/// Two scores that are nearer than this, in units of [`score_scale`], are tied, and may come in either order.
const TIE_MARGIN: f64 = 0.1;

/// Scores each pair of the corpus, and adds the checks.
pub fn add_checks(
    gate: &Gate,
    model: &Arc<LlamaModel>,
    corpus: &Corpus,
    states: &ReferenceStates,
    verdict: &mut Verdict,
) -> Result<()> {
    let pairs: Vec<Vec<u32>> = corpus.windows.iter().map(|window| window.ids.clone()).collect();
    let engine_outputs = open_embedder(&gate.setup, model)?.embed(&pairs)?;
    let mut reference_outputs = Vec::new();
    if let Some(reference) = gate.reference() {
        for states in &states.windows {
            reference_outputs.push(vec![Reference::new(reference.weights).score(states)?]);
        }
    }

    let in_reference = count_non_finite(&reference_outputs, &pairs);
    let in_engine = count_non_finite(&engine_outputs, &pairs);
    verdict.add(finite::check(gate, model, in_reference, in_engine, OutputKind::Scores)?);
    if gate.reference().is_none() || verdict.has_failed(CheckName::Finite) {
        return Ok(());
    }

    let limits = gate.setup.limits;
    let scores = |outputs: Vec<Vec<f32>>| outputs.concat().into_iter().map(f64::from).collect::<Vec<_>>();
    let engine = scores(engine_outputs);
    let reference = scores(reference_outputs);
    verdict.figures.tokens = corpus.scored_tokens();
    if let Some(limit) = limits.max_score_error
        && limits.applies(Skip::Scores)
    {
        let error = score_error(&engine, &reference);
        let subject =
            format!("over {} pairs of a query and a document, the error of the scores", pairs.len());
        verdict.add(Check::at_most(CheckName::Scores, &subject, error, limit, &hint("max_score_error")));
        verdict.figures.score_error = Some(error);
    }
    if let Some(limit) = limits.min_order
        && limits.applies(Skip::Order)
    {
        let Agreement { compared, share } = order_agreement(&engine, &reference);
        let subject =
            format!("of {compared} comparisons of two scores, the share that agrees with the reference");
        verdict.add(Check::at_least(CheckName::Order, &subject, share, limit, &hint("min_order")));
        verdict.figures.order = Some(share);
    }
    Ok(())
}

fn hint(key: &str) -> String {
    format!("the rounding is too coarse: use more bits in `quantization`, or loosen `validate.{key}`")
}

/// The standard deviation of the reference's scores, or 1 if that is more. Models differ in how far they spread their
/// scores, and rounding errors grow with that. A score is a logit, so a small part of 1 never matters.
fn score_scale(reference: &[f64]) -> f64 {
    let mean = reference.iter().sum::<f64>() / reference.len() as f64;
    root_mean_square(reference.iter().map(|score| score - mean)).max(1.0)
}

fn score_error(engine: &[f64], reference: &[f64]) -> f64 {
    root_mean_square(engine.iter().zip(reference).map(|(a, b)| a - b)) / score_scale(reference)
}

fn root_mean_square(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(|value| value * value).sum::<f64>() / count).sqrt()
}

#[derive(Debug, PartialEq)]
struct Agreement {
    compared: usize,
    share: f64,
}

/// Compares every two scores that the reference does not tie.
fn order_agreement(engine: &[f64], reference: &[f64]) -> Agreement {
    let margin = TIE_MARGIN * score_scale(reference);
    let mut compared = 0;
    let mut reversed = 0;
    for better in 0..reference.len() {
        for worse in (0..reference.len()).filter(|worse| reference[better] - reference[*worse] > margin) {
            compared += 1;
            if engine[better] <= engine[worse] {
                reversed += 1;
            }
        }
    }
    Agreement { compared, share: 1.0 - f64::from(reversed) / compared.max(1) as f64 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_is_relative_to_a_spread_of_at_least_one() {
        assert_eq!(score_error(&[-3.0, 5.0], &[-4.0, 4.0]), 0.25);
        assert_eq!(score_error(&[0.25, 0.75], &[0.0, 0.5]), 0.25);
    }

    #[test]
    fn only_scores_that_are_not_tied_have_an_order() {
        let reference = [0.0, 0.01, 1.0];
        assert_eq!(order_agreement(&[0.01, 0.0, 1.0], &reference), Agreement { compared: 2, share: 1.0 });
        assert_eq!(order_agreement(&[0.0, 1.0, 1.0], &reference), Agreement { compared: 2, share: 0.5 });
    }
}
