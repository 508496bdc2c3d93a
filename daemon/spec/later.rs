//! Keys and values that the spec format reserves. They are refused as such, not as misspellings.

const KEYS: [&str; 19] = [
    "parallelism",
    "publish",
    "target.sdk",
    "target.device",
    "target.memory",
    "target.dtype",
    "target.options",
    "quantization.group_size",
    "quantization.activations",
    "quantization.alpha",
    "quantization.lm_head",
    "quantization.rules",
    "quantization.max_size",
    "quantization.calibration",
    "serve.flash_attention",
    "serve.draft",
    "serve.adapters",
    "serve.defaults.num_beams",
    "serve.defaults.max_length",
];

pub fn is_key(path: &str) -> bool {
    KEYS.contains(&path)
}

pub fn is_value(path: &str, word: &str) -> bool {
    let words: &[&str] = match path {
        "target.hardware" => &["cuda", "metal", "vulkan", "rocm", "ascend", "neuron"],
        "target.runtime" => &["vllm", "tensorrt-llm", "mindspeed", "optimum-neuron"],
        "quantization" | "quantization.weights" => &["fp8", "int3", "auto"],
        "quantization.method" => &["awq", "gptq", "smoothquant"],
        "quantization.kv_cache" => &["fp8"],
        _ => &[],
    };
    words.contains(&word)
}
