//! What the gate expects of the GGUF of each of llama.cpp's architectures that differs from the usual.

mod deepseek2;
mod deepseek_moe;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod lfm2;
mod mamba2;
mod mistral3;
mod qwen35;

use enginery_model::Description;

use crate::architecture::Architecture;

struct Standard;

impl Architecture for Standard {}

pub fn of(model: &Description) -> &'static dyn Architecture {
    match model.gguf.name {
        "gemma4" => &gemma4::Gemma4,
        "qwen35" | "qwen35moe" => &qwen35::Qwen35,
        "granitehybrid" | "nemotron_h" | "nemotron_h_moe" => &mamba2::Mamba2Hybrid,
        "gpt-oss" => &gpt_oss::GptOss,
        "deepseek2" => &deepseek2::Deepseek2,
        "glm4moe" => &glm4_moe::Glm4Moe,
        "lfm2" | "lfm2moe" => &lfm2::Lfm2,
        "mistral3" => &mistral3::Mistral3,
        _ => &Standard,
    }
}
