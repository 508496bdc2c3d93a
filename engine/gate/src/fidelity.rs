//! The checks on logits: finite, conversion, perplexity, KL and top-1.

use std::sync::Arc;

use enginery_model::{Problem, Result};
use enginery_reference::Reference;
use enginery_runtime::llama::{self, Model};
use enginery_runtime::{Backend, Entry, KvCache, Load};

use crate::comparison::{self, Position, kl_p99, mean, mean_kl};
use crate::finite::{self, Faults};
use crate::states::Expected;
use crate::stored::ReadBack;
use crate::verdict::short;
use crate::{Check, Corpus, Gate, Limits, Name, Observer, Skip, Verdict, WINDOW};

pub fn judge(
    gate: &Gate,
    model: &Arc<Model>,
    stored: Option<&ReadBack>,
    corpus: &Corpus,
    expected: &Expected,
    verdict: &mut Verdict,
    observer: &mut dyn Observer,
) -> Result<()> {
    let context = |kv_cache| {
        let load = Load { batch_size: 1, sequence_length: WINDOW, kv_cache, ..gate.trial.load };
        let mut context = llama::backend(model, load, gate.trial.threads)?;
        context.adapt(model.has_adapters().then_some(0)).map(|()| context)
    };
    let mut engine = context(gate.trial.load.kv_cache)?;
    let (mut english, mut scored) = (Vec::new(), Vec::new());
    let (mut english_logits, mut logits) = (Vec::new(), Vec::new());
    let (reference, mut faults) = (gate.reference(), <[Faults; 2]>::default());
    let windows = &corpus.windows;
    for (index, window) in windows.iter().enumerate() {
        run(&mut *engine, &window.ids, &mut logits)?;
        let positions = match reference {
            Some(known) => {
                compare(Reference::new(known.weights), &expected.original[index], &logits, &window.ids)?
            }
            None => comparison::positions(&logits, &logits, &window.ids),
        };
        faults[0].add(&window.ids, positions.iter().filter(|position| !position.reference_finite).count());
        faults[1].add(&window.ids, positions.iter().filter(|position| !position.engine_finite).count());
        scored.extend(positions.iter().filter(|_| window.scored));
        if index == 0 {
            (english, english_logits) = (positions, std::mem::take(&mut logits));
        }
        observer.progress(index as u64 + 1, windows.len() as u64);
    }
    drop(logits);
    verdict.add(finite::results(gate, model, faults, ("logits", "positions"))?);
    if verdict.has_failed(Name::Finite) {
        return Ok(());
    }

    if gate.trial.limits.applies(Skip::Perplexity) {
        perplexity(&english, reference.is_some(), gate.trial.limits, verdict);
    }
    // A reference that speaks nonsense magnifies every rounding, and the blame would fall on the runtime.
    let ceiling = verdict.figures.reference_perplexity.zip(gate.trial.limits.max_perplexity);
    let is_nonsense = verdict.has_failure() && ceiling.is_some_and(|(found, limit)| found > limit);
    if let Some((states, stored)) = expected.rounded.as_ref().zip(stored).filter(|_| !is_nonsense) {
        let ids = corpus.conversion();
        // A coarse cache is a choice, not a fault of the conversion.
        if gate.trial.load.kv_cache.is_quantized() {
            run(&mut *context(KvCache::Float16)?, ids, &mut english_logits)?;
        }
        let kl = mean_kl(&compare(Reference::simulating(stored), states, &english_logits, ids)?);
        verdict.add(Check::at_most(
            Name::Conversion,
            "mean KL from the reference with the same rounded weights",
            kl,
            gate.trial.limits.max_conversion_kl,
            "rounding does not explain this: the runtime computes another model than the checkpoint's. \
             If `quantization: float32` fails too, report it; if not, the kernels' 8-bit activations do not suit this model",
        ));
    }
    if reference.is_some() {
        closeness(&scored, gate, verdict);
    }
    Ok(())
}

/// The engine's logits at every position of one window. They are large, so their buffer is used again.
fn run(engine: &mut dyn Backend, ids: &[u32], logits: &mut Vec<f32>) -> Result<(), Problem> {
    logits.clear();
    decode(engine, ids, 0, &mut |_, row| logits.extend(row))
}

/// `hear` gets each position from `first` on, with its logits.
pub fn decode(
    engine: &mut dyn Backend,
    ids: &[u32],
    first: usize,
    hear: &mut dyn FnMut(usize, &[f32]),
) -> Result<(), Problem> {
    let entry = |(position, token): (usize, &u32)| Entry {
        token: *token,
        position,
        slot: 0,
        wants_logits: position >= first,
    };
    let entries: Vec<Entry> = ids.iter().enumerate().map(entry).collect();
    engine.forget(0);
    engine.prepare(0, ids.len());
    for batch in entries.chunks(engine.max_entries()) {
        engine.decode(batch)?;
        for (index, entry) in batch.iter().enumerate().filter(|(_, entry)| entry.wants_logits) {
            hear(entry.position, engine.logits(index)?);
        }
    }
    Ok(())
}

fn compare(reference: Reference, states: &[f32], engine: &[f32], ids: &[u32]) -> Result<Vec<Position>> {
    Ok(comparison::positions(&reference.logits(states)?, engine, ids))
}

pub fn perplexity(english: &[Position], has_reference: bool, limits: &Limits, verdict: &mut Verdict) {
    let losses = english.iter().filter_map(|position| position.losses);
    let reference = mean(losses.clone().map(|losses| losses.0)).exp();
    let engine = mean(losses.map(|losses| losses.1)).exp();
    verdict.figures.perplexity = engine.is_finite().then_some(engine);
    verdict.figures.reference_perplexity = (has_reference && reference.is_finite()).then_some(reference);
    let theirs =
        if has_reference { format!(" (the reference's is {})", short(reference)) } else { String::new() };
    let what = format!("perplexity on plain English{theirs}");
    verdict.add(match limits.max_perplexity {
        None => {
            let detail = format!("{what} is {}; a model this small has no ceiling by default", short(engine));
            Check::new(Name::Perplexity, true, detail, "").measured(engine, None)
        }
        Some(limit) => {
            let hint = if !has_reference {
                "the GGUF is damaged or too coarse: choose another. If the model is not meant to know English, raise `validate.max_perplexity`"
            } else if reference <= limit {
                "use more bits in `quantization`, or raise `validate.max_perplexity`"
            } else {
                "the reference fails too, so the checkpoint is damaged or misread: check its config.json and tokenizer. \
                 If the model is not meant to know English, raise `validate.max_perplexity`"
            };
            Check::at_most(Name::Perplexity, &what, engine, limit, hint)
        }
    });
}

pub fn closeness(scored: &[Position], gate: &Gate, verdict: &mut Verdict) {
    let (limits, kl, tail) = (gate.trial.limits, mean_kl(scored), kl_p99(scored));
    let top1 = mean(scored.iter().map(|position| f64::from(u8::from(position.same_best))));
    let cache = if gate.trial.load.kv_cache.is_quantized() { " or in its `kv_cache`" } else { "" };
    let hint = |key: &str| {
        format!(
            "the rounding is too coarse: use more bits in `quantization`{cache}, or loosen `validate.{key}`"
        )
    };
    verdict.figures.tokens = scored.len();
    if limits.applies(Skip::Kl) {
        (verdict.figures.kl_mean, verdict.figures.kl_p99) = (Some(kl), Some(tail));
        verdict.add(Check::at_most(
            Name::Kl,
            "mean KL from the reference",
            kl,
            limits.max_kl,
            &hint("max_kl"),
        ));
        let what = "the 99th percentile of KL";
        verdict.add(Check::at_most(Name::KlP99, what, tail, limits.max_kl_p99, &hint("max_kl_p99")));
    }
    if limits.applies(Skip::Top1) {
        verdict.figures.top1 = Some(top1);
        verdict.add(Check::at_least(Name::Top1, "top-1 agreement", top1, limits.min_top1, &hint("min_top1")));
    }
}
