//! Refuses spec keys that would have no effect on an export, or that contradict its scheme.

use enginery_compiler::export::{Scheme, Writer};
use enginery_compiler::quantize::Granularity;
use enginery_reference::NumberType;
use enginery_spec::Job;
use enginery_spec::quantization::{ActivationType, WeightsSetting};

use crate::compilation::Compilation;
use crate::problems::{REMOVE_IT, SpecProblems};

pub fn refuse_unused_keys(
    compilation: &Compilation,
    scheme: Scheme,
    writer: Writer,
    problems: &mut SpecProblems,
) {
    let job = compilation.job;
    refuse_rounding_keys(job, scheme, problems);
    refuse_other_floats(job, scheme, problems);
    refuse_contradictions(compilation, scheme, problems);
    refuse_runtime_options(compilation, scheme, problems);
    if let Writer::HuggingFace(_) = writer {
        refuse_trtllm_build_options(job, problems);
    }
}

/// Refuses the keys that describe a rounding, if the export rounds nothing.
fn refuse_rounding_keys(job: &Job, scheme: Scheme, problems: &mut SpecProblems) {
    if scheme.weights.is_some() && !scheme.as_stored {
        return;
    }
    let spec = &job.spec.quantization;
    let mut refuse_if = |is_set: bool, key: &str| {
        if is_set {
            let cause = "has no effect on weights that are not rounded here";
            problems.refuse(key, cause, "remove it, or set `quantization.weights`");
        }
    };
    refuse_if(spec.method.is_some(), "quantization.method");
    refuse_if(spec.group_size.is_some(), "quantization.group_size");
    refuse_if(spec.symmetric.is_some(), "quantization.symmetric");
    refuse_if(spec.correct_drift.is_some(), "quantization.correct_drift");
    refuse_if(spec.calibration.is_some() && !scheme.has_static_scales(), "quantization.calibration");
    refuse_if(
        job.spec.target.options.packing.is_some() && scheme.weights.is_none(),
        "target.options.packing",
    );
}

fn refuse_other_floats(job: &Job, scheme: Scheme, problems: &mut SpecProblems) {
    const CAUSE: &str = "differs from `target.dtype`, and this runtime has one float type";
    const USE_DTYPE: &str = "remove it, and set `target.dtype`";
    let spec = &job.spec.quantization;
    let is_other_float = |weights: Option<WeightsSetting>| {
        weights.and_then(WeightsSetting::float).is_some_and(|float| float != scheme.dtype)
    };
    if is_other_float(spec.weights) {
        problems.refuse("quantization.weights", CAUSE, "remove one of the two");
    }
    if is_other_float(spec.lm_head) {
        problems.refuse("quantization.lm_head", CAUSE, USE_DTYPE);
    }
    if let Some(cache) = spec.kv_cache
        && !cache.is_quantized()
        && cache.to_string() != scheme.dtype.to_string()
    {
        problems.refuse("quantization.kv_cache", CAUSE, USE_DTYPE);
    }
}

fn refuse_contradictions(compilation: &Compilation, scheme: Scheme, problems: &mut SpecProblems) {
    let spec = &compilation.job.spec.quantization;
    let is_grouped = scheme.weights.is_some_and(|plain| matches!(plain.granularity, Granularity::Group(_)));
    if let Some(head) = spec.lm_head
        && head.float().is_none()
        && (Some(head) != spec.weights || !is_grouped || compilation.layout.description.tied_head)
    {
        let cause = "can only be a float, or be like weights in groups where the model has a head of its own";
        problems.refuse("quantization.lm_head", cause, REMOVE_IT);
    }
    if let Some(kind) = spec.activations.and_then(|activations| activations.kind) {
        let numbers = if kind == ActivationType::Fp8 { NumberType::Fp8 } else { NumberType::Int8 };
        if scheme.weights.is_none_or(|plain| plain.numbers != numbers) {
            problems.refuse("quantization.activations.type", "must be that of the weights", REMOVE_IT);
        }
    }
    if scheme.activations.is_some() && is_grouped {
        problems.refuse("quantization.group_size", "cannot go with rounded activations", REMOVE_IT);
    }
    if scheme.activations.is_some() && spec.symmetric == Some(false) {
        problems.refuse("quantization.symmetric", "cannot be false with rounded activations", REMOVE_IT);
    }
}

fn refuse_runtime_options(compilation: &Compilation, scheme: Scheme, problems: &mut SpecProblems) {
    let options = &compilation.job.spec.target.options;
    let has_experts = compilation.layout.description.experts().is_some();
    if let Some(uses_plugin) = options.weight_only_plugin {
        let is_possible = scheme.activations.is_none()
            && scheme.weights.is_some_and(|plain| uses_plugin || plain.numbers == NumberType::Int8);
        if !is_possible {
            let cause = "is for weight-only quantization, and only int8 does without the plugin";
            problems.refuse("target.options.weight_only_plugin", cause, REMOVE_IT);
        }
    }
    if options.grouped_gemm.is_some() && !has_experts {
        problems.refuse("target.options.grouped_gemm", "has no effect without experts", REMOVE_IT);
    }
    if options.streaming == Some(true) && has_experts {
        problems.refuse("target.options.streaming", "is for Llama's architecture only", REMOVE_IT);
    }
}

fn refuse_trtllm_build_options(job: &Job, problems: &mut SpecProblems) {
    let options = &job.spec.target.options;
    let mut refuse_if = |is_set: bool, option: &str| {
        if is_set {
            let cause = "is for trtllm-build, which TensorRT-LLM has only up to 1.2";
            let hint = "remove it, or use 1.2 with `target.sdk: \"1.2\"`";
            problems.refuse(&format!("target.options.{option}"), cause, hint);
        }
    };
    refuse_if(options.parallel_embedding.is_some(), "parallel_embedding");
    refuse_if(options.fused_mlp.is_some(), "fused_mlp");
    refuse_if(options.weight_only_plugin.is_some(), "weight_only_plugin");
    refuse_if(options.max_input_length.is_some(), "max_input_length");
    refuse_if(options.prompt_table_size.is_some(), "prompt_table_size");
    refuse_if(options.streaming.is_some(), "streaming");
}
