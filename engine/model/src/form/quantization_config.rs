//! Finds a checkpoint's `quantization_config`, and refuses the methods and formats that are not read.

use serde_json::Value;

use crate::config::is_truthy;
use crate::files::{CONFIG, QUANTIZE_CONFIGS};
use crate::{Files, Problem, Result};

/// Keys that change the layout or the meaning of the stored weights.
const UNSUPPORTED_KEYS: [&str; 5] =
    ["transform_config", "rotation", "is_marlin_format", "adapter", "moe_sparsity_config"];
const COMPRESSED_TENSORS_FORMATS: [&str; 8] = [
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "dense",
];
/// With `mixed_precision`, the tensors of each module tell its format, and one that is not read is refused by name.
const MODELOPT_ALGORITHMS: [&str; 4] = ["fp8", "nvfp4", "w4a16_nvfp4", "mixed_precision"];

pub struct QuantizationConfig {
    /// This is null if the checkpoint is not quantized.
    pub values: Value,
    /// The `quant_method`, in lower case.
    pub method: String,
}

impl QuantizationConfig {
    pub fn load(files: &Files) -> Result<Self> {
        let model_config = Value::from(files.object(CONFIG)?);
        let candidates = [
            &model_config["quantization_config"],
            &model_config["text_config"]["quantization_config"],
            &model_config["compression_config"],
        ];
        let mut values = candidates.into_iter().find(|values| is_truthy(values)).cloned().unwrap_or_default();
        let mut method = values["quant_method"].as_str().unwrap_or_default().to_lowercase();
        // The first AWQ and GPTQ tools wrote a file of their own.
        for (file, default_method) in QUANTIZE_CONFIGS.into_iter().zip(["gptq", "awq"]) {
            if method.is_empty() && files.has(file) {
                values = files.object(file)?.into();
                method = values["quant_method"].as_str().unwrap_or(default_method).to_lowercase();
            }
        }
        let config = Self { values, method };
        config.check()?;
        Ok(config)
    }

    /// The entries of `config_groups`. Each is a scheme of compressed-tensors for some of the modules.
    pub fn schemes(&self) -> impl Iterator<Item = &Value> {
        self.values["config_groups"].as_object().into_iter().flat_map(|groups| groups.values())
    }

    pub fn gptq_format(&self) -> Option<String> {
        first_string(&self.values, &["checkpoint_format", "format"])
    }

    fn check(&self) -> Result<(), Problem> {
        let values = &self.values;
        if let Some(key) = UNSUPPORTED_KEYS.into_iter().find(|key| is_truthy(&values[key])) {
            return Err(unsupported(format!("`{key}` cannot be applied")));
        }
        // Older versions of transformers wrote these two without a `quant_method`.
        if is_truthy(&values["load_in_4bit"]) || is_truthy(&values["load_in_8bit"]) {
            return Err(unsupported("the method `bitsandbytes` is not read"));
        }
        let bits = values.get("bits").or(values.get("w_bit")).map(Value::to_string);
        match self.method.as_str() {
            "" if values.is_null() => Ok(()),
            "awq" => {
                if first_string(values, &["backend"]).as_deref() == Some("llm-awq") {
                    return Err(unsupported("the `backend` llm-awq packs in a way that is not read"));
                }
                require_supported("number of bits", bits, &["4"])?;
                require_supported("AWQ version", first_string(values, &["version", "format"]), &["gemm"])
            }
            "gptq" => {
                require_supported("number of bits", bits, &["4", "8"])?;
                require_supported("GPTQ format", self.gptq_format(), &["gptq", "gptq_v2"])
            }
            "compressed-tensors" => self.check_compressed_tensors(),
            "fp8" | "fbgemm_fp8" | "mxfp4" => Ok(()),
            "modelopt" => {
                require_supported("algorithm", first_string(values, &["quant_algo"]), &MODELOPT_ALGORITHMS)
            }
            method => Err(unsupported(format!("the method `{method:.100}` is not read"))),
        }
    }

    fn check_compressed_tensors(&self) -> Result<(), Problem> {
        require_supported("format", first_string(&self.values, &["format"]), &COMPRESSED_TENSORS_FORMATS)?;
        let sparsity_format = first_string(&self.values["sparsity_config"], &["format"]);
        require_supported("`sparsity_config` with the format", sparsity_format, &["dense"])?;
        for scheme in self.schemes().filter(|scheme| scheme["weights"].is_object()) {
            let weights = &scheme["weights"];
            let number_type = format!("{}{}", weights["type"].as_str().unwrap_or("int"), weights["num_bits"]);
            require_supported("type", Some(number_type), &["int4", "int8", "float4", "float8"])?;
            require_supported("format", first_string(scheme, &["format"]), &COMPRESSED_TENSORS_FORMATS)?;
            for key in ["dynamic", "sub_block_structure"] {
                if is_truthy(&weights[key]) {
                    return Err(unsupported(format!("`{key}` cannot be applied to weights")));
                }
            }
        }
        Ok(())
    }
}

/// The string under the first of these keys that has one, in lower case.
fn first_string(object: &Value, keys: &[&str]) -> Option<String> {
    keys.iter().find_map(|key| object[key].as_str()).map(str::to_lowercase)
}

/// Refuses a setting that is present and has none of the supported values.
fn require_supported(setting: &str, value: Option<String>, supported: &[&str]) -> Result<(), Problem> {
    match value {
        Some(value) if !supported.contains(&value.as_str()) => {
            Err(unsupported(format!("the {setting} `{value:.100}` is not read")))
        }
        _ => Ok(()),
    }
}

fn unsupported(cause: impl std::fmt::Display) -> Problem {
    Problem::new(
        format!("{CONFIG}: `quantization_config`: {cause}"),
        "name the unquantized original. AWQ, GPTQ and compressed-tensors of 4 or 8 bits, FP8, NVFP4 and MXFP4 are read",
    )
}
