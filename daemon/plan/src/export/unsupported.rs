//! The quantized forms that a vendor's runtime, or its file format, does not have.

use enginery_compiler::export::{FloatType, Packing, Scheme, Writer};
use enginery_compiler::quantize::{Granularity, PlainQuant};
use enginery_reference::NumberType;
use enginery_spec::Runtime;

use crate::problems::{REMOVE_IT, SpecProblems};

struct UnsupportedForm {
    /// The spec key that asks for the form.
    key: &'static str,
    description: String,
    hint: &'static str,
}

fn unsupported(key: &'static str, description: &str, hint: &'static str) -> Option<UnsupportedForm> {
    Some(UnsupportedForm { key, description: description.into(), hint })
}

pub fn refuse_unsupported_forms(
    runtime: Runtime,
    scheme: Scheme,
    writer: Writer,
    problems: &mut SpecProblems,
) {
    let forms = [unsupported_kv_cache(runtime, scheme, writer), unsupported_weights(runtime, scheme, writer)];
    for UnsupportedForm { key, description, hint } in forms.into_iter().flatten() {
        problems.refuse(key, &format!("calls for {description}, which {runtime} lacks"), hint);
    }
}

fn unsupported_kv_cache(runtime: Runtime, scheme: Scheme, writer: Writer) -> Option<UnsupportedForm> {
    const KEY: &str = "quantization.kv_cache";
    match (runtime, writer, scheme.kv_cache?) {
        (Runtime::Vllm, Writer::HuggingFace(Packing::CompressedTensors), NumberType::Fp8) => None,
        (Runtime::Vllm, _, NumberType::Fp8) => {
            unsupported(KEY, "KV scales in this packing", "set `target.options.packing: compressed-tensors`")
        }
        (Runtime::Vllm, ..) => unsupported(KEY, "a KV cache of integers", "the nearest form is `fp8`"),
        (_, Writer::TensorRt { .. }, NumberType::Fp8 | NumberType::Int8) => None,
        (_, Writer::TensorRt { .. }, _) => {
            unsupported(KEY, "a KV cache of four bits", "the nearest form is `int8`")
        }
        _ => unsupported(KEY, "a quantized KV cache", "remove it; vllm and tensorrt-llm up to 1.2 have one"),
    }
}

fn unsupported_weights(runtime: Runtime, scheme: Scheme, writer: Writer) -> Option<UnsupportedForm> {
    let weights = scheme.weights?;
    let key = if scheme.as_stored { "quantization" } else { "quantization.weights" };
    let per_token = scheme.activations.is_some_and(|activations| activations.per_token);
    let is_dynamic_fp8 =
        weights.numbers == NumberType::Fp8 && weights.granularity == Granularity::Channel && per_token;
    let form = match (runtime, writer) {
        (Runtime::Mindspeed | Runtime::OptimumNeuron, _) => {
            let hint = "set `quantization: bfloat16` or `float16`; vllm has quantized forms";
            unsupported(key, "quantized weights", hint)
        }
        (Runtime::TensorrtLlm, Writer::HuggingFace(_)) if !is_dynamic_fp8 => {
            let hint = "the nearest form is `fp8`; `target.sdk: \"1.2\"` has this one";
            unsupported(key, &format!("{scheme} from 1.3 on"), hint)
        }
        (_, Writer::HuggingFace(Packing::Awq)) if weights.numbers != NumberType::Int4 || scheme.head => {
            unsupported(
                "target.options.packing",
                "AWQ's packing of anything but the layers' four bits",
                REMOVE_IT,
            )
        }
        (_, Writer::HuggingFace(Packing::Gptq)) if scheme.activations.is_some() => {
            unsupported("target.options.packing", "GPTQ's packing with rounded activations", REMOVE_IT)
        }
        (_, Writer::TensorRt { .. }) => unsupported_by_trtllm_build(key, scheme, weights),
        _ => None,
    };
    if form.is_none() && scheme.dtype == FloatType::Float32 {
        return unsupported("target.dtype", "quantized weights beside float32", "use float16 or bfloat16");
    }
    form
}

fn unsupported_by_trtllm_build(
    key: &'static str,
    scheme: Scheme,
    weights: PlainQuant,
) -> Option<UnsupportedForm> {
    let PlainQuant { numbers, granularity: span, symmetric } = weights;
    let per_token = scheme.activations.is_some_and(|activations| activations.per_token);
    // No key of the spec can change the form of weights that stay as they are stored.
    let hint = |for_rounded_weights: &'static str| {
        if scheme.as_stored {
            "the checkpoint is stored so; `quantization: int4` rounds it a second time"
        } else {
            for_rounded_weights
        }
    };
    let has_other_groups = match span {
        Granularity::Group(size) => size != 64 && size != 128,
        Granularity::Channel => scheme.as_stored,
        _ => false,
    };
    if !symmetric {
        unsupported(
            key,
            "zero points in a form that suits every GPU",
            hint("the nearest form is `symmetric: true`"),
        )
    } else if numbers == NumberType::Fp8 && (span != Granularity::Fused || per_token) {
        let hint = "remove it: the nearest form has one scale for each";
        unsupported("quantization.activations", "FP8 per token or per channel", hint)
    } else if numbers == NumberType::Int8 && matches!(span, Granularity::Group(_)) {
        unsupported(key, "int8 in groups", hint("the nearest form is per channel: remove `group_size`"))
    } else if has_other_groups {
        unsupported(key, "groups of other than 64 or 128", hint("set `group_size` to one of those"))
    } else {
        None
    }
}
