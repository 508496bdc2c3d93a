//! Words that users bring from other tools, each with what to write here.

/// For a word where the type of the weights is asked for.
pub fn weights(path: &str, word: &str) -> Option<String> {
    if !["quantization", "quantization.weights"].contains(&path) {
        return None;
    }
    let is_mixture = |bits: char| ["k_s", "k_m", "k_l"].iter().any(|end| word == format!("q{bits}_{end}"));
    let keys = match word {
        "awq" | "gptq" => format!("weights: int4, method: {word}"),
        "smoothquant" | "w8a8" => "method: smoothquant".into(),
        "w4a16" => "weights: int4, group_size: 128".into(),
        "w4a16_asym" => "weights: int4, group_size: 128, symmetric: false".into(),
        "fp8_dynamic" => return Some("write `fp8` for vllm and tensorrt-llm; the embedded runtime has no FP8, and there the nearest form is `int8`".into()),
        "w8a16" => "weights: int8, group_size: -1".into(),
        _ if ["int1", "int2"].contains(&word)
            || ["q2", "iq1", "iq2", "iq3"].iter().any(|start| word.starts_with(start)) =>
        {
            return Some("the smallest type is `int3`".into());
        }
        _ => {
            let bits = ['3', '4', '5'].into_iter().find(|bits| is_mixture(*bits))?;
            return Some(format!(
                "write `int{bits}`, or `weights: auto` with `max_size` for a mixture of types"
            ));
        }
    };
    Some(format!("write `quantization: {{{keys}}}`"))
}

pub fn key(path: &str) -> Option<&'static str> {
    match path.strip_prefix("quantization.")? {
        "ignore" | "modules_to_not_convert" => Some(
            "give them a float type: `lm_head: float16`, or `rules: [{match: \"*.down_proj\", weights: float16}]`",
        ),
        "bits" | "scheme" => Some("name the type in `weights`, such as `int4`"),
        "imatrix" | "dataset" => Some("name a text in `calibration: {file: ...}`"),
        _ => None,
    }
}
