//! One file per model family: how its config reads, and what it calls its tensors.

mod bert;
mod bloom;
mod chatglm;
mod common;
mod deepseek;
mod deepseek_moe;
mod deepseek_names;
mod definition;
mod delta_net_config;
mod gemma;
mod gemma3;
mod gemma4;
pub mod generic;
mod glm;
mod glm_moe;
mod gpt2;
mod gpt_oss;
mod granite;
mod granite_hybrid;
mod lfm2;
mod llama;
mod location;
mod mamba;
mod mistral;
mod mistral3;
mod modern_bert;
mod nemotron_h;
mod nemotron_h_names;
mod nomic;
mod phi3;
mod qwen;
mod qwen3_5;
mod qwen3_5_names;
mod rope_config;
mod smollm3;
mod transformer;
mod unsupported;

pub use definition::{Family, Locate};
pub use location::TensorLocation;
use serde_json::Value;
use transformer::{LayerOps, Transformer};

use crate::Problem;
use crate::config::Config;

const FAMILIES: &[&[Family]] = &[
    llama::FAMILIES,
    smollm3::FAMILIES,
    mistral::FAMILIES,
    mistral3::FAMILIES,
    qwen::FAMILIES,
    qwen3_5::FAMILIES,
    granite::FAMILIES,
    granite_hybrid::FAMILIES,
    nemotron_h::FAMILIES,
    glm::FAMILIES,
    chatglm::FAMILIES,
    glm_moe::FAMILIES,
    deepseek::FAMILIES,
    phi3::FAMILIES,
    gemma::FAMILIES,
    gemma3::FAMILIES,
    gemma4::FAMILIES,
    gpt_oss::FAMILIES,
    lfm2::FAMILIES,
    gpt2::FAMILIES,
    bloom::FAMILIES,
    bert::FAMILIES,
    modern_bert::FAMILIES,
    nomic::FAMILIES,
];

fn all_families() -> impl Iterator<Item = Family> {
    FAMILIES.iter().copied().flatten().copied()
}

pub fn find(model_type: &str) -> Option<Family> {
    all_families().find(|family| family.model_type == model_type)
}

/// The family that the config's `model_type` names.
pub fn for_config(config: &Config) -> Result<Family, Problem> {
    let model_type = config.peek("model_type").and_then(Value::as_str);
    model_type.and_then(find).ok_or_else(|| unsupported::explain(config, model_type))
}
