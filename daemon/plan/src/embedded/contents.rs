//! Predicts what a compiled GGUF will hold, and how coarsely its weights are rounded.

use std::collections::BTreeMap;

use enginery_artifact::{AutoGoal, EngineContents, TypeNames, round_to_hundredths};
use enginery_compiler::gguf::{Blueprint, QuantizableTensor};
use enginery_compiler::{Format, PrecisionRequest};
use enginery_gate::Limits;
use enginery_model::{Problem, Summary};
use enginery_spec::Job;

use super::quantization::{GgufQuantization, choose_quantization};
use crate::choices::{CompileChoices, CompileOutput};
use crate::compilation::Compilation;
use crate::inspection::{Inspection, RoundingBits};

/// Roughly how many bits the block scales of a quantized type add to each weight.
const SCALE_BITS: f64 = 0.5;

pub fn plan_gguf(compilation: &Compilation, mut warnings: Vec<String>) -> Result<Inspection, Vec<Problem>> {
    let Compilation { job, quantized_storage, .. } = *compilation;
    let GgufQuantization { precision, types, rounding, windows, blueprint } =
        choose_quantization(compilation, &mut warnings)?;
    if rounding.is_none()
        && let Some((count, format)) = blueprint.requantized_tensors()
    {
        let reason = match job.weights_request() {
            PrecisionRequest::Unspecified => "no ggml type holds them as they are stored",
            _ => "without `quantization` they would lose least",
        };
        warnings.push(format!("{count} quantized tensors are rounded a second time, to {format}: {reason}"));
    }

    let mut contents =
        EngineContents::from_blueprint(&compilation.layout.description, precision, &types, &blueprint);
    contents.keeps_integers = rounding.is_none()
        && quantized_storage.is_some_and(|storage| precision.weights.stores_losslessly(storage));
    let matrices = blueprint.quantizable_tensors();
    let engine_bits = match rounding.as_ref().and_then(|rounding| rounding.goal.as_ref()) {
        Some(goal) => predict_auto_result(&mut contents, goal, job, &blueprint),
        None if !types.is_empty() => mixed_bits(&matrices, |_| true),
        None if matrices.iter().any(|matrix| matrix.format.bits() < 4) => precision.weights.bits(),
        None => precision.weights.bits().max(4),
    };
    let coarsest_bits = match quantized_storage {
        Some(storage) if job.reference.is_some() => engine_bits.min(storage.bits()),
        // Where the checkpoint's integers are kept, the only error left is the kernels' rounding of activations. The
        // conversion check allows more for that error than the limits of int8 would, so the width is capped at that of
        // q6_k.
        Some(_) if engine_bits < 8 && precision.as_stored => {
            mixed_bits(&matrices, |matrix| types.contains_key(&matrix.name)).min(Format::Q6K.bits())
        }
        _ => engine_bits,
    };
    let choices = CompileChoices {
        output: CompileOutput::Gguf { precision, types },
        from_quantized: quantized_storage.is_some(),
        rounding,
        windows,
        ..CompileChoices::default()
    };
    let bits = RoundingBits { engine: engine_bits, coarsest: coarsest_bits };
    Ok(Inspection { contents, choices, text: None, bits, reference: None, warnings })
}

/// Returns the bit width whose default gate limits suit a mix of types. This is the narrowest width, except that rare
/// types count as wider: by one bit if they hold at most 1/16 of the weights, by two at 1/256, and so on. A rare type
/// may cause several times its share of the error, but hardly sixteen times.
fn mixed_bits(matrices: &[QuantizableTensor], is_rounded: impl Fn(&QuantizableTensor) -> bool) -> u32 {
    let mut weights_by_bits = BTreeMap::<u32, usize>::new();
    for matrix in matrices.iter().filter(|matrix| is_rounded(matrix)) {
        *weights_by_bits.entry(matrix.format.bits()).or_default() += matrix.weights;
    }
    let total_weights: usize = matrices.iter().map(|matrix| matrix.weights).sum();
    let mut weights_at_most_this_wide = 0;
    let mut effective_bits = Vec::new();
    for (bits, weights) in weights_by_bits {
        weights_at_most_this_wide += weights;
        let rarity = total_weights / weights_at_most_this_wide.max(1);
        effective_bits.push(bits + rarity.max(1).ilog(16));
    }
    // If no matrix is rounded, the weights count as float32.
    effective_bits.into_iter().min().unwrap_or(32)
}

/// Changes `contents` from the largest engine that `weights: auto` could choose to the one that the goal suggests.
/// Returns the bit width whose default limits suit that engine.
fn predict_auto_result(
    contents: &mut EngineContents,
    goal: &AutoGoal,
    job: &Job,
    largest: &Blueprint,
) -> u32 {
    contents.precision = TypeNames { weights: "auto".into(), head: "auto".into() };
    let (bits, bytes) = match goal {
        AutoGoal::Size(budget) => ((largest.bits_for_size(*budget) - SCALE_BITS) as u32, *budget),
        AutoGoal::Gate(_) => {
            let bits = bits_for_limit(job, &contents.summary);
            (bits, largest.size_for_bits(f64::from(bits) + SCALE_BITS))
        }
    };
    if bytes < contents.bytes {
        contents.bytes = bytes;
        contents.bits_per_weight = round_to_hundredths(largest.bits_for_size(bytes));
    }
    bits.clamp(3, 8)
}

/// Returns the largest bit width whose default limit is no stricter than the spec's `max_kl`, or than a reranker's
/// `max_score_error`.
fn bits_for_limit(job: &Job, model: &Summary) -> u32 {
    for bits in [16, 8, 6, 5, 4] {
        // The type of the weights is not chosen yet, so its name is empty.
        let defaults = Limits::defaults(model, bits, job.kv_cache(""));
        let validate = &job.spec.validate;
        let allows_kl = validate.max_kl.is_none_or(|max_kl| defaults.max_kl >= max_kl);
        if allows_kl && defaults.max_score_error >= validate.max_score_error {
            return bits;
        }
    }
    3
}
