//! The GGUF of DeepSeek V3, Kimi K2 and GLM-4.7-Flash.

use enginery_model::{Description, LatentAttention, Part, Result, Role, RopeScaling};

use super::deepseek_moe::{SIGMOID, SOFTMAX, compare_expert_keys};
use crate::architecture::Architecture;
use crate::settings::SettingsComparison;

const LOG_MULTIPLIER_KEY: &str = "rope.scaling.yarn_log_multiplier";

pub struct Deepseek2;

impl Architecture for Deepseek2 {
    fn transposed_run(&self, model: &Description, role: Role) -> Option<usize> {
        if role.part() != Some(Part::KeyUp) {
            return None;
        }
        Some(model.shape(role).rows / model.latent_attention()?.heads)
    }

    fn compare_keys(&self, model: &Description, comparison: &mut SettingsComparison) -> Result<()> {
        if let Some(attention) = model.latent_attention() {
            compare_sizes(&attention, comparison);
            compare_yarn(model, &attention, comparison);
        }
        // llama.cpp knows GLM-4.7-Flash by these sizes.
        let is_flash = matches!(model.layers.len(), 47 | 48) && model.vocabulary == 154_880;
        compare_expert_keys(model, if is_flash { SIGMOID } else { SOFTMAX }, comparison);
        Ok(())
    }
}

fn compare_sizes(attention: &LatentAttention, comparison: &mut SettingsComparison) {
    comparison.expect_size("attention.q_lora_rank", 0, attention.query_rank.unwrap_or(0));
    comparison.expect_size("attention.kv_lora_rank", 0, attention.kv_rank);
    // For an older file, llama.cpp caches each head's keys and values, and not the latent.
    if comparison.value("attention.key_length_mla").is_null() {
        comparison.expect_size("attention.head_count_kv", attention.heads, attention.heads);
        comparison.expect_size("attention.key_length", 0, attention.head_size());
        comparison.expect_size("attention.value_length", 0, attention.value_size);
    } else {
        comparison.expect_size("attention.key_length_mla", 0, attention.head_size());
        comparison.expect_size("attention.value_length_mla", 0, attention.value_size);
        comparison.expect_size("attention.value_length", 0, attention.kv_rank);
    }
}

/// llama.cpp takes the factor of the scores from YaRN's keys: it is the square of the rotations' magnitude times
/// `1 + log_multiplier * ln(factor)`.
fn compare_yarn(model: &Description, attention: &LatentAttention, comparison: &mut SettingsComparison) {
    let scaling = model.rope.as_ref().map(|rope| &rope.scaling);
    let Some(&RopeScaling::Yarn { factor, attention_factor, .. }) = scaling else { return };
    let stretch = attention.score_factor.sqrt() / attention_factor;
    comparison.expect_number(LOG_MULTIPLIER_KEY, 0.0, (stretch - 1.0) / factor.ln());
    // A multiplier turns off the magnitude that llama.cpp otherwise gives the rotations by itself.
    if comparison.value(LOG_MULTIPLIER_KEY).as_f64().is_some_and(|multiplier| multiplier != 0.0) {
        comparison.expect_number("rope.scaling.attn_factor", 1.0, attention_factor);
    }
}
