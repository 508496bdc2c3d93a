//! The checks on an embedding model: finite, cosine and speed.

use std::sync::Arc;
use std::time::Instant;

use enginery_model::text::Text;
use enginery_model::{Problem, Result};
use enginery_reference::Reference;
use enginery_runtime::llama::{Embedder, Model};

use crate::behaviour::rate;
use crate::corpus::ENGLISH;
use crate::finite::{self, Faults};
use crate::states::Expected;
use crate::{Check, Corpus, Gate, Name, Skip, Trial, Verdict};

pub fn embedder(trial: &Trial, model: &Arc<Model>) -> Result<Embedder, Problem> {
    let embedding =
        model.embedding().ok_or(Problem::new("the engine gives no embeddings", "build it again"))?;
    Embedder::new(model, embedding, trial.load, trial.threads)
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum()
}

/// For vectors of one length this is the cosine. It falls if a normalization is missing, too.
pub fn likeness(a: &[f32], b: &[f32]) -> f64 {
    if a.len() == b.len() { 2.0 * dot(a, b) / (dot(a, a) + dot(b, b)) } else { 0.0 }
}

pub fn judge(
    gate: &Gate,
    model: &Arc<Model>,
    corpus: &Corpus,
    expected: &Expected,
    verdict: &mut Verdict,
) -> Result<()> {
    let texts: Vec<Vec<u32>> = corpus.windows.iter().map(|window| window.ids.clone()).collect();
    let ours = embedder(&gate.trial, model)?.embed(&texts)?;
    let reference = gate.reference().map(|known| Reference::new(known.weights));
    let theirs: Vec<Vec<f32>> = reference
        .iter()
        .flat_map(|reference| expected.original.iter().map(|states| reference.vector(states)))
        .collect();
    let faults = [&theirs, &ours].map(|vectors| {
        let mut faults = Faults::default();
        vectors
            .iter()
            .zip(&texts)
            .for_each(|(vector, ids)| faults.add(ids, usize::from(!dot(vector, vector).is_finite())));
        faults
    });
    verdict.add(finite::results(gate, model, faults, ("vectors", "texts"))?);
    let Some(limit) =
        gate.trial.limits.min_cosine.filter(|_| reference.is_some() && !verdict.has_failed(Name::Finite))
    else {
        return Ok(());
    };
    verdict.figures.tokens = corpus.tokens();
    if gate.trial.limits.applies(Skip::Cosine) {
        let lowest = ours
            .iter()
            .zip(&theirs)
            .map(|(ours, theirs)| likeness(ours, theirs))
            .fold(1.0, |lowest: f64, one| if lowest.is_nan() || one >= lowest { lowest } else { one });
        let side = if lowest >= limit { "no less than" } else { "below" };
        let detail = format!(
            "the lowest cosine similarity with the reference over {} texts is {lowest:.6}, {side} the minimum of {limit}",
            texts.len()
        );
        let hint =
            "the rounding is too coarse: use more bits in `quantization`, or loosen `validate.min_cosine`";
        verdict.add(Check::new(Name::Cosine, lowest >= limit, detail, hint).measured(lowest, Some(limit)));
        verdict.figures.cosine = Some(lowest);
    }
    Ok(())
}

/// What stands for generation: a text goes through the serving path.
pub fn behave(trial: &Trial, model: &Arc<Model>, text: &Text, verdict: &mut Verdict) -> Result<()> {
    let ids = [text.tokenizer.encode_whole(ENGLISH, trial.load.sequence_length.min(128))?];
    let mut embedder = embedder(trial, model)?;
    let vector = embedder.embed(&ids)?.concat();
    if trial.limits.applies(Skip::Generation) {
        let detail = format!(
            "a text gives a vector of {} values and the length {:.4}",
            vector.len(),
            dot(&vector, &vector).sqrt()
        );
        verdict.add(Check::new(
            Name::Generation,
            dot(&vector, &vector).is_normal(),
            detail,
            "check the model's pooling",
        ));
    }
    if trial.limits.applies(Skip::Speed) {
        let start = Instant::now();
        embedder.embed(&ids)?;
        let check =
            rate(ids[0].len() as f64 / start.elapsed().as_secs_f64(), trial.limits.min_tokens_per_second);
        verdict.figures.tokens_per_second = check.value;
        verdict.add(check);
    }
    Ok(())
}
