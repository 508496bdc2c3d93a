//! The keys of DeepSeek V3's mixture of experts, which several architectures read.

use enginery_model::{Description, Routing, Scoring};

use crate::settings::SettingsComparison;

// These are the values of `expert_gating_func`.
pub const SOFTMAX: usize = 1;
pub const SIGMOID: usize = 2;

/// `default_gating` is what llama.cpp takes for the architecture if the GGUF does not say.
pub fn compare_expert_keys(model: &Description, default_gating: usize, comparison: &mut SettingsComparison) {
    let Some(moe) = model.experts() else { return };
    comparison.expect_size("leading_dense_block_count", 0, model.leading_dense_layers());
    let gating = if moe.routing.scoring == Scoring::Sigmoid { SIGMOID } else { SOFTMAX };
    comparison.expect_factor("expert_gating_func", default_gating as f64, Some(gating as f64));
    compare_routing_keys(moe.routing, comparison);
}

pub fn compare_routing_keys(routing: Routing, comparison: &mut SettingsComparison) {
    comparison.expect_flag("expert_weights_norm", false, routing.normalizes);
    let groups = routing.groups;
    comparison.expect_factor("expert_group_count", 1.0, groups.map(|groups| groups.count as f64));
    if let Some(groups) = groups {
        comparison.expect_size("expert_group_used_count", 0, groups.used);
    }
}
