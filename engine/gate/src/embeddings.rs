//! The checks on an embedding model: `finite`, `cosine`, `generation` and `speed`. A reranker shares the last two.

use std::sync::Arc;
use std::time::Instant;

use enginery_model::text::{PairEncoder, sample_query};
use enginery_model::{Problem, Result};
use enginery_reference::Reference;
use enginery_runtime::llama::{Embedder, LlamaModel};

use crate::check::{Check, CheckName};
use crate::corpus::{Corpus, ENGLISH, WINDOW_TOKENS};
use crate::finite::{self, NonFiniteOutputs, OutputKind};
use crate::gate::Gate;
use crate::limits::Skip;
use crate::reference_states::ReferenceStates;
use crate::setup::{EngineUnderTest, GateSetup};
use crate::speed;
use crate::statistics::{dot, vector_similarity};
use crate::verdict::Verdict;

/// The most tokens of the text that `generation` and `speed` embed.
const SAMPLE_TOKENS: usize = 128;

pub fn open_embedder(setup: &GateSetup, model: &Arc<LlamaModel>) -> Result<Embedder, Problem> {
    let Some(embedding) = model.embedding() else {
        return Err(Problem::new("the engine gives no embeddings", "build it again"));
    };
    Embedder::new(model, embedding, setup.load, setup.threads)
}

/// Embeds each text of the corpus, and adds `finite` and `cosine`.
pub fn add_checks(
    gate: &Gate,
    model: &Arc<LlamaModel>,
    corpus: &Corpus,
    states: &ReferenceStates,
    verdict: &mut Verdict,
) -> Result<()> {
    let texts: Vec<Vec<u32>> = corpus.windows.iter().map(|window| window.ids.clone()).collect();
    let engine_vectors = open_embedder(&gate.setup, model)?.embed(&texts)?;
    let reference_vectors: Vec<Vec<f32>> = match gate.reference() {
        Some(reference) => {
            let reference = Reference::new(reference.weights);
            states.windows.iter().map(|states| reference.embedding_vector(states)).collect::<Result<_>>()?
        }
        None => Vec::new(),
    };

    let in_reference = count_non_finite(&reference_vectors, &texts);
    let in_engine = count_non_finite(&engine_vectors, &texts);
    verdict.add(finite::check(gate, model, in_reference, in_engine, OutputKind::Vectors)?);
    if gate.reference().is_none() || verdict.has_failed(CheckName::Finite) {
        return Ok(());
    }

    let Some(limit) = gate.setup.limits.min_cosine else { return Ok(()) };
    verdict.figures.tokens = corpus.scored_tokens();
    if gate.setup.limits.applies(Skip::Cosine) {
        let lowest = lowest_similarity(&engine_vectors, &reference_vectors);
        verdict.add(check_cosine(lowest, limit, texts.len()));
        verdict.figures.cosine = Some(lowest);
    }
    Ok(())
}

pub fn count_non_finite<'a>(vectors: &[Vec<f32>], texts: &'a [Vec<u32>]) -> NonFiniteOutputs<'a> {
    let mut non_finite = NonFiniteOutputs::default();
    for (vector, ids) in vectors.iter().zip(texts) {
        if !dot(vector, vector).is_finite() {
            non_finite.add(ids, 1);
        }
    }
    non_finite
}

/// Returns the lowest similarity of any pair, or NaN if a pair gives that. `f64::min` would drop a NaN.
fn lowest_similarity(engine_vectors: &[Vec<f32>], reference_vectors: &[Vec<f32>]) -> f64 {
    let mut lowest = 1.0;
    for (engine, reference) in engine_vectors.iter().zip(reference_vectors) {
        let similarity = vector_similarity(engine, reference);
        if similarity.is_nan() {
            return similarity;
        }
        if similarity < lowest {
            lowest = similarity;
        }
    }
    lowest
}

fn check_cosine(lowest: f64, limit: f64, text_count: usize) -> Check {
    // The comparison has this form so that NaN fails.
    let passed = lowest >= limit;
    let relation = if passed { "no less than" } else { "below" };
    let detail = format!(
        "the lowest cosine similarity with the reference over {text_count} texts is {lowest:.6}, {relation} the minimum of {limit}"
    );
    let hint = "the rounding is too coarse: use more bits in `quantization`, or loosen `validate.min_cosine`";
    Check::new(CheckName::Cosine, passed, detail, hint).with_value(lowest, Some(limit))
}

/// Adds `generation` and `speed`. Both send one text through the serving path, which for a reranker is a pair.
pub fn add_serving_checks(setup: &GateSetup, engine: &EngineUnderTest, verdict: &mut Verdict) -> Result<()> {
    let length = setup.load.sequence_length;
    let reranker = engine.model.embedding().filter(|embedding| embedding.reranker.is_some());
    let texts = [match &reranker {
        Some(reranker) => {
            let pairs = PairEncoder::new(&*engine.text, reranker)?;
            pairs.encode(&sample_query(ENGLISH), ENGLISH, length.min(WINDOW_TOKENS))?
        }
        None => engine.text.tokenizer.encode_for_embedding(ENGLISH, length.min(SAMPLE_TOKENS))?,
    }];
    let mut embedder = open_embedder(setup, &engine.model)?;
    let output = embedder.embed(&texts)?.concat();
    if setup.limits.applies(Skip::Generation) {
        verdict.add(if reranker.is_some() { check_score(output[0]) } else { check_vector(&output) });
    }
    if setup.limits.applies(Skip::Speed) {
        let start = Instant::now();
        embedder.embed(&texts)?;
        verdict.add_speed(speed::check_rate(texts[0].len(), start.elapsed(), setup.limits));
    }
    Ok(())
}

fn check_vector(vector: &[f32]) -> Check {
    let squared_norm = dot(vector, vector);
    let detail =
        format!("a text gives a vector of {} values and the length {:.4}", vector.len(), squared_norm.sqrt());
    Check::new(CheckName::Generation, squared_norm.is_normal(), detail, "check the model's pooling")
}

fn check_score(score: f32) -> Check {
    let detail = format!("a query and a document give the score {score:.4}");
    Check::new(CheckName::Generation, score.is_finite(), detail, "check the model's head")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_without_a_similarity_fails_even_among_equal_pairs() {
        let vectors = [vec![1.0, 0.0], vec![0.0, 0.0], vec![0.0, 1.0]];
        assert!(check_cosine(lowest_similarity(&vectors, &vectors), 0.5, 3).has_failed());
    }
}
