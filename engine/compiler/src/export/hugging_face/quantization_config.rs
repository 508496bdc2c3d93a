//! The `quantization_config` in the `config.json` of a quantized Hugging Face folder.

use enginery_reference::NumberType;
use serde_json::{Value, json};

use crate::export::artifact::Packing;
use crate::export::scheme::Scheme;
use crate::quantize::{Granularity, PlainQuant};

/// `float_modules` are the linear modules that stay as they are. Returns `None` if nothing is quantized.
pub fn quantization_config(scheme: Scheme, packing: Packing, float_modules: Vec<String>) -> Option<Value> {
    if scheme.keeps_mxfp4 {
        return Some(json!({ "quant_method": "mxfp4", "modules_to_not_convert": float_modules }));
    }
    let (format, groups) = match (scheme.weights, packing) {
        (None, _) if scheme.kv_cache.is_none() => return None,
        (None, _) => ("dense", json!({})),
        (Some(plain), Packing::Awq) => {
            return Some(json!({
                "quant_method": "awq", "version": "gemm", "bits": 4, "group_size": group_size(plain).unwrap_or(-1),
                "zero_point": true, "modules_to_not_convert": float_modules,
            }));
        }
        (Some(plain), Packing::Gptq) => {
            return Some(json!({
                "quant_method": "gptq", "checkpoint_format": if plain.symmetric { "gptq" } else { "gptq_v2" },
                "bits": plain.bits(), "group_size": group_size(plain).unwrap_or(-1), "sym": plain.symmetric,
                "desc_act": false, "lm_head": scheme.head,
            }));
        }
        (Some(plain), Packing::CompressedTensors) => {
            let format = match (plain.numbers, scheme.activations) {
                (NumberType::Fp8, _) => "float-quantized",
                (_, Some(_)) => "int-quantized",
                (_, None) => "pack-quantized",
            };
            (format, json!({ "group_0": config_group(scheme, plain, format) }))
        }
    };
    Some(json!({
        "quant_method": "compressed-tensors", "format": format, "quantization_status": "compressed",
        "config_groups": groups, "ignore": float_modules,
        "kv_cache_scheme": scheme.kv_cache.map(|numbers| quantization_args(numbers, "tensor")),
    }))
}

fn config_group(scheme: Scheme, plain: PlainQuant, format: &str) -> Value {
    let strategy = match plain.granularity {
        Granularity::Group(_) => "group",
        Granularity::Channel => "channel",
        Granularity::Tensor | Granularity::Fused => "tensor",
    };
    let mut weights = quantization_args(plain.numbers, strategy);
    weights["symmetric"] = plain.symmetric.into();
    weights["group_size"] = group_size(plain).into();
    let inputs = scheme.activations.map(|activations| {
        quantization_args(activations.numbers, if activations.per_token { "token" } else { "tensor" })
    });
    let mut targets = vec!["Linear"];
    if scheme.head {
        targets.push("re:.*lm_head$");
    }
    json!({ "targets": targets, "format": format, "weights": weights, "input_activations": inputs })
}

fn quantization_args(numbers: NumberType, strategy: &str) -> Value {
    let kind = if numbers == NumberType::Fp8 { "float" } else { "int" };
    let bits = if numbers == NumberType::Int4 { 4 } else { 8 };
    let is_dynamic = strategy == "token";
    json!({ "type": kind, "num_bits": bits, "strategy": strategy, "symmetric": true, "dynamic": is_dynamic })
}

fn group_size(plain: PlainQuant) -> Option<i64> {
    if let Granularity::Group(size) = plain.granularity { Some(size as i64) } else { None }
}
