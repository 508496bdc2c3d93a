//! Hints for the quantization terms that users bring from other tools. Each says what to write here.

/// Returns a hint for an unknown word, if it is given as the type of the weights and another tool uses it.
pub fn hint_for_word(dotted_key: &str, word: &str) -> Option<String> {
    if dotted_key != "quantization" && dotted_key != "quantization.weights" {
        return None;
    }
    if let Some(keys) = equivalent_keys(word) {
        return Some(format!("write `quantization: {{{keys}}}`"));
    }
    if word == "fp8_dynamic" {
        return Some("write `fp8` for vllm and tensorrt-llm; the embedded runtime has no FP8, and there the nearest form is `int8`".into());
    }
    let is_tiny_ggml_type = ["q2", "iq1", "iq2", "iq3"].iter().any(|prefix| word.starts_with(prefix));
    if word == "int1" || word == "int2" || is_tiny_ggml_type {
        return Some("the smallest type is `int3`".into());
    }
    // llama.cpp has names such as `q4_k_m` for mixtures of types.
    let (bits, size) = word.strip_prefix('q')?.split_once("_k_")?;
    if matches!(bits, "3" | "4" | "5") && matches!(size, "s" | "m" | "l") {
        return Some(format!("write `int{bits}`, or `weights: auto` with `max_size` for a mixture of types"));
    }
    None
}

/// Returns the keys under `quantization` that mean the same as another tool's name for a scheme.
fn equivalent_keys(scheme: &str) -> Option<&'static str> {
    match scheme {
        "awq" => Some("weights: int4, method: awq"),
        "gptq" => Some("weights: int4, method: gptq"),
        "smoothquant" | "w8a8" => Some("method: smoothquant"),
        "w4a16" => Some("weights: int4, group_size: 128"),
        "w4a16_asym" => Some("weights: int4, group_size: 128, symmetric: false"),
        "w8a16" => Some("weights: int8, group_size: -1"),
        _ => None,
    }
}

/// Returns a hint for an unknown key, if another tool has it.
pub fn hint_for_key(dotted_key: &str) -> Option<&'static str> {
    match dotted_key.strip_prefix("quantization.")? {
        "ignore" | "modules_to_not_convert" => Some(
            "give them a float type: `lm_head: float16`, or `rules: [{match: \"*.down_proj\", weights: float16}]`",
        ),
        "bits" | "scheme" => Some("name the type in `weights`, such as `int4`"),
        "imatrix" | "dataset" => Some("name a text in `calibration: {file: ...}`"),
        _ => None,
    }
}
