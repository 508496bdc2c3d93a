//! The checks on a generating model's logits: `finite`, `conversion`, `perplexity`, `kl`, `kl_p99` and `top1`.

use std::sync::Arc;

use enginery_model::{Problem, Result};
use enginery_reference::Reference;
use enginery_runtime::llama::{self, LlamaModel};
use enginery_runtime::{Backend, KvCache, Load};

use crate::check::{Check, CheckName, three_digits};
use crate::corpus::{Corpus, WINDOW_TOKENS};
use crate::decode::decode_sequence;
use crate::finite::{self, NonFiniteOutputs, OutputKind};
use crate::gate::Gate;
use crate::limits::{Limits, Skip};
use crate::observer::ProgressObserver;
use crate::prediction;
use crate::reference_states::ReferenceStates;
use crate::setup::GateSetup;
use crate::statistics::{self, PositionScore};
use crate::verdict::Verdict;
use crate::weights::gguf::GgufWeights;

/// What one run of the engine over the corpus gives.
#[derive(Default)]
struct CorpusScores<'a> {
    /// The positions of the first window, which is plain English.
    english: Vec<PositionScore>,
    /// The engine's logits for that window, which the check `conversion` uses again.
    english_logits: Vec<f32>,
    /// The positions that count towards KL and top-1.
    scored: Vec<PositionScore>,
    non_finite_in_reference: NonFiniteOutputs<'a>,
    non_finite_in_engine: NonFiniteOutputs<'a>,
}

/// Runs the engine over the corpus, and adds this module's checks. `conversion` needs the `engine_weights`.
pub fn add_checks(
    gate: &Gate,
    model: &Arc<LlamaModel>,
    engine_weights: Option<&GgufWeights>,
    corpus: &Corpus,
    states: &ReferenceStates,
    verdict: &mut Verdict,
    observer: &mut dyn ProgressObserver,
) -> Result<()> {
    let setup = &gate.setup;
    let has_reference = gate.reference().is_some();
    let mut backend = open_backend(setup, model, setup.load.kv_cache)?;
    let scores = score_corpus(gate, &mut *backend, corpus, states, observer)?;
    let in_reference = scores.non_finite_in_reference;
    let in_engine = scores.non_finite_in_engine;
    verdict.add(finite::check(gate, model, in_reference, in_engine, OutputKind::Logits)?);
    if verdict.has_failed(CheckName::Finite) {
        return Ok(());
    }

    if setup.limits.applies(Skip::Perplexity) {
        add_perplexity_check(&scores.english, has_reference, setup.limits, verdict);
    }
    // A reference that predicts nonsense magnifies every rounding, and `conversion` would blame the runtime.
    if let Some(rounded_states) = &states.rounded
        && let Some(weights) = engine_weights
        && !is_reference_broken(verdict, setup.limits)
    {
        let ids = corpus.conversion_ids();
        let mut check = check_conversion(setup, model, weights, rounded_states, ids, scores.english_logits)?;
        // The prediction layer reads the model's hidden states, so it can be judged only if those are right.
        if check.passed == Some(true) && model.has_prediction_layer() {
            check = prediction::extend_conversion_check(check, setup, model, weights, rounded_states, ids)?;
        }
        verdict.add(check);
    }
    if has_reference {
        add_kl_and_top1_checks(&scores.scored, setup, verdict);
    }
    Ok(())
}

/// Opens a backend for one window at a time. If the model was loaded with an adapter, the backend applies it.
fn open_backend(
    setup: &GateSetup,
    model: &Arc<LlamaModel>,
    kv_cache: KvCache,
) -> Result<Box<dyn Backend>, Problem> {
    let load = Load { batch_size: 1, sequence_length: WINDOW_TOKENS, kv_cache, ..setup.load };
    let mut backend = llama::create_backend(model, load, setup.threads)?;
    backend.set_adapter(model.has_adapters().then_some(0))?;
    Ok(backend)
}

/// Fills `logits` with the engine's logits at every position. They are large, so callers reuse the buffer.
fn compute_logits(backend: &mut dyn Backend, ids: &[u32], logits: &mut Vec<f32>) -> Result<(), Problem> {
    logits.clear();
    decode_sequence(backend, ids, 0, &mut |_, row| logits.extend(row))
}

fn score_corpus<'a>(
    gate: &Gate,
    backend: &mut dyn Backend,
    corpus: &'a Corpus,
    states: &ReferenceStates,
    observer: &mut dyn ProgressObserver,
) -> Result<CorpusScores<'a>> {
    let mut scores = CorpusScores::default();
    let mut logits = Vec::new();
    for (index, window) in corpus.windows.iter().enumerate() {
        compute_logits(backend, &window.ids, &mut logits)?;
        let positions = match gate.reference() {
            Some(reference) => {
                let reference_logits = Reference::new(reference.weights).logits(&states.windows[index])?;
                statistics::compare_logits(&reference_logits, &logits, &window.ids)
            }
            None => statistics::score_without_reference(&logits, &window.ids),
        };

        let bad_in_reference = positions.iter().filter(|score| !score.is_reference_finite).count();
        let bad_in_engine = positions.iter().filter(|score| !score.is_engine_finite).count();
        scores.non_finite_in_reference.add(&window.ids, bad_in_reference);
        scores.non_finite_in_engine.add(&window.ids, bad_in_engine);
        if window.is_scored {
            scores.scored.extend(&positions);
        }
        if index == 0 {
            scores.english = positions;
            scores.english_logits = std::mem::take(&mut logits);
        }
        observer.progress(index as u64 + 1, corpus.windows.len() as u64);
    }
    Ok(scores)
}

/// Whether the engine is refused already, and the reference's own perplexity is above the limit.
fn is_reference_broken(verdict: &Verdict, limits: &Limits) -> bool {
    match (verdict.figures.reference_perplexity, limits.max_perplexity) {
        (Some(perplexity), Some(limit)) => verdict.has_failure() && perplexity > limit,
        _ => false,
    }
}

/// Compares the runtime with the reference when both have the engine's rounded weights. `rounded_states` are the
/// reference's last hidden states for `ids`, computed with those weights.
fn check_conversion(
    setup: &GateSetup,
    model: &Arc<LlamaModel>,
    engine_weights: &GgufWeights,
    rounded_states: &[f32],
    ids: &[u32],
    mut engine_logits: Vec<f32>,
) -> Result<Check> {
    // A quantized KV cache is the user's choice, not a fault of the conversion, so the text runs again without it.
    if setup.load.kv_cache.is_quantized() {
        let mut backend = open_backend(setup, model, KvCache::Float16)?;
        compute_logits(&mut *backend, ids, &mut engine_logits)?;
    }
    let reference_logits = Reference::simulating(engine_weights).logits(rounded_states)?;
    let scores = statistics::compare_logits(&reference_logits, &engine_logits, ids);
    Ok(Check::at_most(
        CheckName::Conversion,
        "mean KL from the reference with the same rounded weights",
        statistics::mean_kl(&scores),
        setup.limits.max_conversion_kl,
        "rounding does not explain this: the runtime computes another model than the checkpoint's. \
         If `quantization: float32` fails too, report it; if not, the kernels' 8-bit activations do not suit this model",
    ))
}

pub fn add_perplexity_check(
    english: &[PositionScore],
    has_reference: bool,
    limits: &Limits,
    verdict: &mut Verdict,
) {
    let losses = english.iter().filter_map(|score| score.losses);
    let reference = statistics::perplexity(losses.clone().map(|losses| losses.reference));
    let engine = statistics::perplexity(losses.map(|losses| losses.engine));
    verdict.figures.perplexity = engine.is_finite().then_some(engine);
    verdict.figures.reference_perplexity = (has_reference && reference.is_finite()).then_some(reference);

    let mut subject = "perplexity on plain English".to_owned();
    if has_reference {
        subject += &format!(" (the reference's is {})", three_digits(reference));
    }
    let Some(limit) = limits.max_perplexity else {
        let detail =
            format!("{subject} is {}; a model this small has no ceiling by default", three_digits(engine));
        verdict.add(Check::passed(CheckName::Perplexity, detail).with_value(engine, None));
        return;
    };
    let hint = if !has_reference {
        "the GGUF is damaged or too coarse: choose another. If the model is not meant to know English, raise `validate.max_perplexity`"
    } else if reference <= limit {
        "use more bits in `quantization`, or raise `validate.max_perplexity`"
    } else {
        "the reference fails too, so the checkpoint is damaged or misread: check its config.json and tokenizer. \
         If the model is not meant to know English, raise `validate.max_perplexity`"
    };
    verdict.add(Check::at_most(CheckName::Perplexity, &subject, engine, limit, hint));
}

pub fn add_kl_and_top1_checks(scores: &[PositionScore], setup: &GateSetup, verdict: &mut Verdict) {
    let limits = setup.limits;
    let cache_advice = if setup.load.kv_cache.is_quantized() { " or in its `kv_cache`" } else { "" };
    let hint = |key: &str| {
        format!(
            "the rounding is too coarse: use more bits in `quantization`{cache_advice}, or loosen `validate.{key}`"
        )
    };
    verdict.figures.tokens = scores.len();

    if limits.applies(Skip::Kl) {
        let mean = statistics::mean_kl(scores);
        verdict.figures.kl_mean = Some(mean);
        let subject = "mean KL from the reference";
        verdict.add(Check::at_most(CheckName::Kl, subject, mean, limits.max_kl, &hint("max_kl")));

        let p99 = statistics::kl_p99(scores);
        verdict.figures.kl_p99 = Some(p99);
        let subject = "the 99th percentile of KL";
        verdict.add(Check::at_most(CheckName::KlP99, subject, p99, limits.max_kl_p99, &hint("max_kl_p99")));
    }
    if limits.applies(Skip::Top1) {
        let top1 = statistics::top1_agreement(scores);
        verdict.figures.top1 = Some(top1);
        verdict.add(Check::at_least(
            CheckName::Top1,
            "top-1 agreement",
            top1,
            limits.min_top1,
            &hint("min_top1"),
        ));
    }
}
