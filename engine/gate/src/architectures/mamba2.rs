//! What the gate expects of a hybrid of Mamba2 and attention: Granite 4 or Nemotron-H.

use enginery_model::{Description, Layer, Result};

use super::deepseek_moe::compare_routing_keys;
use crate::architecture::Architecture;
use crate::settings::SettingsComparison;

pub struct Mamba2Hybrid;

impl Architecture for Mamba2Hybrid {
    fn compare_keys(&self, model: &Description, comparison: &mut SettingsComparison) -> Result<()> {
        if let Some(mamba) = model.mamba() {
            comparison.expect_size("ssm.conv_kernel", 0, mamba.taps);
            comparison.expect_size("ssm.inner_size", 0, mamba.heads * mamba.head_size);
            comparison.expect_size("ssm.state_size", 0, mamba.state_size);
            comparison.expect_size("ssm.time_step_rank", 0, mamba.heads);
            comparison.expect_size("ssm.group_count", 0, mamba.groups);
        }
        let kv_heads = |layer: &Layer| layer.attention().map_or(0, |attention| attention.kv_heads);
        let kv_heads: Vec<usize> = model.layers.iter().map(kv_heads).collect();
        comparison.expect_sizes_by_layer("attention.head_count_kv", &kv_heads);

        if model.gguf.name == "granitehybrid" {
            // In this architecture, the key says whether there are rotary positions at all.
            comparison.expect_flag("rope.scaling.finetuned", true, model.rope.is_some());
        } else {
            compare_nemotron_keys(model, comparison);
        }
        Ok(())
    }
}

fn compare_nemotron_keys(model: &Description, comparison: &mut SettingsComparison) {
    let default_epsilon = comparison.value("attention.layer_norm_epsilon").as_f64().unwrap_or(0.0);
    comparison.expect_number("attention.layer_norm_rms_epsilon", default_epsilon, model.norm_epsilon);

    if let Some(experts) = model.experts() {
        compare_routing_keys(experts.routing, comparison);
    }
}
