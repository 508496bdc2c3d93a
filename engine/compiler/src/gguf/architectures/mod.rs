//! One file for each of llama.cpp's architectures that differs from the usual.

mod deepseek2;
mod deepseek_moe;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod lfm2;
mod mamba2;
mod mistral3;
mod modern_bert;
mod qwen35;
mod qwen3_moe;

use enginery_model::Description;

use super::architecture::Architecture;

struct Standard;

impl Architecture for Standard {}

pub fn of(model: &Description) -> &'static dyn Architecture {
    match model.gguf.name {
        "gemma4" => &gemma4::Gemma4,
        "granitehybrid" | "nemotron_h" | "nemotron_h_moe" => &mamba2::Mamba2Hybrid,
        "gpt-oss" => &gpt_oss::GptOss,
        "modern-bert" => &modern_bert::ModernBert,
        "deepseek2" => &deepseek2::Deepseek2,
        "glm4moe" => &glm4_moe::Glm4Moe,
        "lfm2" | "lfm2moe" => &lfm2::Lfm2,
        "mistral3" => &mistral3::Mistral3,
        "qwen3moe" => &qwen3_moe::Qwen3Moe,
        "qwen35" | "qwen35moe" => &qwen35::Qwen35,
        _ => &Standard,
    }
}
