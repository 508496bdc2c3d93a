//! Turns a spec's `quantization` into an export's file format and number formats.
//!
//! A form is one way to quantize: a number type, and which weights share a scale. A form that the runtime does not have
//! is refused. No other form is ever put in its place.

use std::collections::HashSet;

use enginery_compiler::export::{ActivationScheme, FloatType, Packing, Scheme, Writer};
use enginery_compiler::quantize::{Granularity, PlainQuant};
use enginery_model::{ModelLayout, Problem, Role, Storage};
use enginery_reference::NumberType;
use enginery_runtime::KvCache;
use enginery_spec::quantization::{ActivationType, WeightsSetting};
use enginery_spec::{Hardware, Runtime};

use super::unsupported::refuse_unsupported_forms;
use super::unused_keys::refuse_unused_keys;
use super::vllm;
use crate::compilation::Compilation;
use crate::problems::SpecProblems;

/// A spec without a group size gets the first of these that suits its split.
pub const GROUP_SIZES: [usize; 3] = [128, 64, 32];

pub fn choose_writer(compilation: &Compilation) -> Writer {
    let options = &compilation.job.spec.target.options;
    match compilation.target.runtime {
        Runtime::TensorrtLlm if !compilation.target.lacks_trtllm_build() => {
            Writer::TensorRt { weight_only_plugin: options.weight_only_plugin.unwrap_or(true) }
        }
        Runtime::Mindspeed => Writer::Megatron {
            grouped_gemm: options.grouped_gemm.unwrap_or(false),
            transformer_engine: options.transformer_engine.unwrap_or(false),
        },
        Runtime::Vllm => {
            let packing = options.packing.or_else(|| packing_to_keep(compilation));
            Writer::HuggingFace(packing.unwrap_or(Packing::CompressedTensors))
        }
        _ => Writer::HuggingFace(Packing::CompressedTensors),
    }
}

/// Returns the packing of a quantized checkpoint whose weights stay as they are stored.
fn packing_to_keep(compilation: &Compilation) -> Option<Packing> {
    let layout = compilation.layout;
    if compilation.job.spec.quantization.weights.is_some() || !layout.description.is_uniform() {
        return None;
    }
    let mut storages = layout.description.roles().map(|role| layout.storage(role));
    let has_zero_points =
        storages.any(|storage| matches!(storage, Storage::Integers { symmetric: false, .. }));
    match layout.config.get("quantization_config")?["quant_method"].as_str()? {
        "awq" => Some(Packing::Awq),
        // vLLM takes GPTQ's packing only without zero points. The default packing holds the same integers.
        "gptq" if !has_zero_points => Some(Packing::Gptq),
        _ => None,
    }
}

/// Chooses the number formats of the weights, the activations and the KV cache. If the spec leaves the group size open,
/// the scheme has the first of [`GROUP_SIZES`] until the split is known.
pub fn choose_scheme(compilation: &Compilation, writer: Writer) -> Result<Scheme, Vec<Problem>> {
    let spec = &compilation.job.spec.quantization;
    let mut scheme = Scheme::unquantized(choose_dtype(compilation));
    if let Some(numbers) = requested_numbers(compilation)? {
        set_rounding(&mut scheme, compilation, writer, numbers);
    } else if spec.weights.is_none() && can_keep_mxfp4(compilation) {
        scheme.keeps_mxfp4 = true;
        scheme.dtype = compilation.job.spec.target.dtype.unwrap_or(FloatType::Bfloat16);
    } else if spec.weights.is_none() {
        scheme.weights = stored_form(compilation)?;
        scheme.as_stored = scheme.weights.is_some();
    }
    scheme.kv_cache = match spec.kv_cache {
        Some(KvCache::Fp8) => Some(NumberType::Fp8),
        Some(KvCache::Int8) => Some(NumberType::Int8),
        Some(KvCache::Int4) => Some(NumberType::Int4),
        _ => None,
    };
    let problems = check_scheme(compilation, scheme, writer);
    if problems.is_empty() { Ok(scheme) } else { Err(problems) }
}

/// vLLM loads MXFP4 in the form that gpt-oss is published in, where the experts and nothing else have it.
fn can_keep_mxfp4(compilation: &Compilation) -> bool {
    let layout = compilation.layout;
    let is_as_published = |role: Role| match role {
        Role::Expert { .. } => layout.storage(role) == Storage::Mxfp4,
        _ => !layout.storage(role).is_quantized(),
    };
    layout.description.family == "gpt_oss" && layout.description.roles().all(is_as_published)
}

/// Returns the number format that the spec has the weights rounded to, if any.
fn requested_numbers(compilation: &Compilation) -> Result<Option<NumberType>, Vec<Problem>> {
    let spec = &compilation.job.spec.quantization;
    let activation_type = spec.activations.and_then(|activations| activations.kind);
    match spec.weights {
        Some(WeightsSetting::Fp8) => Ok(Some(NumberType::Fp8)),
        Some(WeightsSetting::Int8) => Ok(Some(NumberType::Int8)),
        Some(WeightsSetting::Int4) => Ok(Some(NumberType::Int4)),
        None if activation_type == Some(ActivationType::Fp8) => Ok(Some(NumberType::Fp8)),
        None if spec.quantizes_activations() => Ok(Some(NumberType::Int8)),
        None | Some(WeightsSetting::Float32 | WeightsSetting::Bfloat16 | WeightsSetting::Float16) => Ok(None),
        Some(_) => {
            let cause = format!("is a type that {} lacks", compilation.target.runtime);
            let hint = "the nearest forms are `int4` and `int8`; only the embedded runtime has ggml's types and `auto`";
            Err(vec![compilation.job.key_problem("quantization.weights", &cause, hint)])
        }
    }
}

/// Sets how the weights, the head and the activations are rounded.
fn set_rounding(scheme: &mut Scheme, compilation: &Compilation, writer: Writer, numbers: NumberType) {
    let spec = &compilation.job.spec.quantization;
    let is_tensorrt = matches!(writer, Writer::TensorRt { .. });
    let is_fp8 = numbers == NumberType::Fp8;
    // Scales are per token and per channel by default, except in TensorRT-LLM's FP8, which has one scale for a tensor's
    // weights and one for its activations.
    let fine_by_default = !(is_tensorrt && is_fp8);
    let per_token = spec.activations.and_then(|activations| activations.per_token).unwrap_or(fine_by_default);
    let per_channel =
        spec.activations.and_then(|activations| activations.per_channel).unwrap_or(fine_by_default);
    let rounds_activations = is_fp8 || spec.quantizes_activations();

    let span = if let Some(size) = spec.group_size {
        // A negative size stands for a whole row.
        usize::try_from(size).map_or(Granularity::Channel, Granularity::Group)
    } else if !per_channel {
        let shares_scale = is_fp8 || (!is_tensorrt && fuses_matrices(compilation.layout));
        if shares_scale { Granularity::Fused } else { Granularity::Tensor }
    } else if !rounds_activations && (numbers == NumberType::Int4 || !is_tensorrt) {
        Granularity::Group(GROUP_SIZES[0])
    } else {
        Granularity::Channel
    };
    let symmetric = spec.symmetric.unwrap_or(writer != Writer::HuggingFace(Packing::Awq));
    scheme.weights = Some(PlainQuant { numbers, granularity: span, symmetric });
    scheme.head = spec.lm_head.is_some_and(|head| head.float().is_none());
    if rounds_activations {
        scheme.activations = Some(ActivationScheme { numbers, per_token });
    }
}

/// Whether the family has several matrices in one tensor, which can have only one scale.
fn fuses_matrices(layout: &ModelLayout) -> bool {
    let model = &layout.description;
    let mut tensors = HashSet::new();
    !model.layer_weights(0).all(|role| tensors.insert(model.standard_location(role).tensor))
}

/// Takes the spec's float type, else the checkpoint's where the device and the runtime have it.
fn choose_dtype(compilation: &Compilation) -> FloatType {
    let Compilation { job, target, layout, .. } = *compilation;
    let spec = &job.spec.quantization;
    if let Some(dtype) = job.spec.target.dtype.or(spec.weights.and_then(WeightsSetting::float)) {
        return dtype;
    }
    let has_bfloat16 = target.device.is_none_or(|entry| entry.device.bfloat16 != Some(false));
    let is_quantized =
        compilation.quantized_storage.is_some() || spec.weights.is_some() || spec.quantizes_activations();
    let lacks_float16 = target.runtime == Runtime::Vllm && !vllm::takes_float16(&layout.description);
    let lacks_float32 = target.runtime == Runtime::Vllm && !vllm::takes_float32(&layout.description);
    match layout.storage(Role::Embedding) {
        Storage::Bfloat16 if has_bfloat16 => FloatType::Bfloat16,
        Storage::Float32 if lacks_float32 && !is_quantized => {
            if has_bfloat16 {
                FloatType::Bfloat16
            } else {
                FloatType::Float16
            }
        }
        // The kernels for quantized weights need 16-bit floats, so only an unquantized export keeps float32.
        Storage::Float32 if !is_quantized => FloatType::Float32,
        _ if lacks_float16 && has_bfloat16 => FloatType::Bfloat16,
        _ if lacks_float16 && !is_quantized => FloatType::Float32,
        _ => FloatType::Float16,
    }
}

/// Returns the form that all matrices of a quantized checkpoint share, or `None` if it is not quantized.
fn stored_form(compilation: &Compilation) -> Result<Option<PlainQuant>, Vec<Problem>> {
    let Compilation { job, layout, .. } = *compilation;
    let model = &layout.description;
    // Every quantized scheme rounds the same matrices of the layers, so an arbitrary one serves to list them.
    let any_quantized = Scheme {
        weights: Some(PlainQuant {
            numbers: NumberType::Int8,
            granularity: Granularity::Channel,
            symmetric: true,
        }),
        ..Scheme::unquantized(FloatType::Float16)
    };
    let matrices: Vec<Role> =
        model.roles().filter(|role| any_quantized.quantization_for(*role).is_some()).collect();
    if matrices.iter().all(|role| !layout.storage(*role).is_quantized()) {
        return Ok(None);
    }
    // The matrix with the longest rows decides the form. In a narrower one, a group may fill a whole row, and would be
    // mistaken for a scale per channel.
    let widest = matrices.iter().copied().max_by_key(|role| model.shape(*role).columns);
    if let Some(form) = widest.and_then(|role| matrix_form(layout, role))
        && matrices.iter().all(|role| has_form(layout, *role, form))
        && !rounds_own_activations(layout)
    {
        return Ok(Some(form));
    }
    let cause = if job.changes.lora.is_empty() {
        "is not given, but the checkpoint cannot stay as stored: only 4 or 8 bits in plain groups of one size can"
    } else {
        "is not given, but with `model.lora` merged into them the weights cannot stay as stored"
    };
    let hint =
        "name its unquantized original; or give `quantization`, which rounds a second time, or `float16`";
    Err(vec![job.key_problem("quantization", cause, hint)])
}

/// Returns `None` unless the matrix is stored as integers in groups.
fn matrix_form(layout: &ModelLayout, role: Role) -> Option<PlainQuant> {
    let Storage::Integers { bits, symmetric } = layout.storage(role) else { return None };
    let group_size = layout.group_size(role)?;
    let columns = layout.description.shape(role).columns;
    Some(PlainQuant {
        numbers: if bits == 4 { NumberType::Int4 } else { NumberType::Int8 },
        granularity: if group_size >= columns {
            Granularity::Channel
        } else {
            Granularity::Group(group_size)
        },
        symmetric,
    })
}

fn has_form(layout: &ModelLayout, role: Role, expected: PlainQuant) -> bool {
    let Some(form) = matrix_form(layout, role) else { return false };
    let columns = layout.description.shape(role).columns;
    form.group_size(columns) == expected.group_size(columns)
        && PlainQuant { granularity: expected.granularity, ..form } == expected
}

fn rounds_own_activations(layout: &ModelLayout) -> bool {
    let groups =
        layout.config.get("quantization_config").and_then(|config| config["config_groups"].as_object());
    groups.is_some_and(|groups| groups.values().any(|group| group["input_activations"].is_object()))
}

fn check_scheme(compilation: &Compilation, scheme: Scheme, writer: Writer) -> Vec<Problem> {
    let Compilation { job, target, layout, .. } = *compilation;
    let mut problems = SpecProblems::new(job);
    refuse_unused_keys(compilation, scheme, writer, &mut problems);
    refuse_unsupported_forms(target.runtime, scheme, writer, &mut problems);
    for format in target.unsupported_formats(scheme) {
        problems.refuse(format.key, &format.cause, format.hint);
    }
    let problems = problems.into_vec();
    if problems.is_empty() && target.runtime == Runtime::Vllm {
        let hardware = known_hardware(compilation);
        return vllm::VllmExport { job, model: &layout.description, hardware, scheme, writer }.problems();
    }
    problems
}

/// A host without the runtime's tool only exports, so its own hardware says nothing about the target.
fn known_hardware(compilation: &Compilation) -> Option<Hardware> {
    let Compilation { job, target, .. } = *compilation;
    let is_named = job.spec.target.hardware.is_some_and(|hardware| hardware != Hardware::Auto);
    if is_named || target.device.is_some() || target.tool_versions.is_some() {
        Some(target.hardware)
    } else {
        None
    }
}
