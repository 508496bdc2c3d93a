//! LFM2 and its mixture of experts.

use enginery_model::{Description, Layer, Op, Result, Role};

use crate::architecture::{Architecture, standard_name};
use crate::settings::SettingsComparison;

/// llama.cpp's number for a router whose scores are sigmoids.
const SIGMOID_GATING: usize = 2;

pub struct Lfm2;

impl Architecture for Lfm2 {
    fn tensor_name(&self, model: &Description, role: Role) -> String {
        if role == Role::FinalNorm { "token_embd_norm.weight".into() } else { standard_name(model, role) }
    }

    fn compare_keys(&self, model: &Description, comparison: &mut SettingsComparison) -> Result<()> {
        // A layer without KV heads is a convolution.
        let kv_heads = |layer: &Layer| layer.attention().map_or(0, |attention| attention.kv_heads);
        let kv_heads: Vec<usize> = model.layers.iter().map(kv_heads).collect();
        comparison.expect_sizes_by_layer("attention.head_count_kv", &kv_heads);
        comparison.expect_size("shortconv.l_cache", 0, model.short_conv().map_or(0, |op| op.taps));

        let has_experts = |layer: &Layer| layer.blocks.iter().any(|block| matches!(block.op, Op::Moe(_)));
        if let Some(first_with_experts) = model.layers.iter().position(has_experts) {
            comparison.expect_size("leading_dense_block_count", 0, first_with_experts);
            comparison.expect_size("expert_gating_func", 0, SIGMOID_GATING);
        }
        Ok(())
    }
}
