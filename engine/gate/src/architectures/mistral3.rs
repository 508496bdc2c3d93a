//! Ministral 3, whose queries grow with their position.

use enginery_model::{Description, Result, Rope, RopeScaling};

use crate::architecture::Architecture;
use crate::settings::SettingsComparison;

pub struct Mistral3;

impl Architecture for Mistral3 {
    fn compare_keys(&self, model: &Description, comparison: &mut SettingsComparison) -> Result<()> {
        let temperature = model.attention().temperature;
        let strength = temperature.map_or(0.0, |temperature| temperature.strength);
        comparison.expect_number("attention.temperature_scale", 0.0, strength);
        if let Some(temperature) = temperature {
            let positions = comparison.value("context_length").as_u64().unwrap_or(0) as usize;
            comparison.expect_size("rope.scaling.original_context_length", positions, temperature.period);
        }

        if let Some(Rope { scaling: RopeScaling::Yarn { factor, attention_factor, .. }, .. }) = model.rope {
            comparison.expect_number("rope.scaling.yarn_beta_fast", 32.0, 32.0);
            comparison.expect_number("rope.scaling.yarn_beta_slow", 1.0, 1.0);
            // llama.cpp applies YaRN's standard factor, divided by one that follows from this key.
            let multiplier = comparison.value("rope.scaling.yarn_log_multiplier").as_f64().unwrap_or(0.0);
            let magnitude = |multiplier: f64| 1.0 + 0.1 * multiplier * factor.max(1.0).ln();
            let applied = magnitude(1.0) / magnitude(multiplier);
            comparison.expect_number("rope.scaling.attn_factor", 1.0, attention_factor / applied);
        }
        Ok(())
    }
}
