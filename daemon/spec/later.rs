//! Keys and values that the spec format reserves. They are refused as such, not as misspellings.

const KEYS: [&str; 10] = [
    "parallelism.tensor",
    "parallelism.pipeline",
    "parallelism.expert",
    "parallelism.virtual_pipeline",
    "parallelism.layers_per_stage",
    "publish",
    "target.sdk",
    "target.device",
    "target.dtype",
    "target.options",
];

pub fn is_key(path: &str) -> bool {
    KEYS.contains(&path)
}

pub fn is_value(path: &str, word: &str) -> bool {
    let words: &[&str] = match path {
        "target.hardware" => &["cuda", "metal", "vulkan", "rocm", "ascend", "neuron"],
        "target.runtime" => &["vllm", "tensorrt-llm", "mindspeed", "optimum-neuron"],
        _ => &[],
    };
    words.contains(&word)
}

/// Whether it names FP8 where a type is asked for.
pub fn is_fp8(path: &str, word: &str) -> bool {
    word.starts_with("fp8") && path.starts_with("quantization") && path != "quantization.method"
}
