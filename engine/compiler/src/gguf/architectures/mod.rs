//! One file for each of llama.cpp's architectures that differs from the usual.

mod qwen3_moe;

use enginery_model::Description;

use super::architecture::Architecture;

struct Standard;

impl Architecture for Standard {}

pub fn of(model: &Description) -> &'static dyn Architecture {
    match model.gguf.name {
        "qwen3moe" => &qwen3_moe::Qwen3Moe,
        _ => &Standard,
    }
}
