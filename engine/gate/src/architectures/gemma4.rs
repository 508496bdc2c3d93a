//! Gemma 4, whose layers with and without the sliding window have different heads.

use enginery_model::{Attention, Description, Layer, Part, Result, Role};

use crate::architecture::{Architecture, standard_name};
use crate::settings::SettingsComparison;

const DEFAULT_LOGIT_CAP: f64 = 30.0;

pub struct Gemma4;

impl Architecture for Gemma4 {
    fn tensor_name(&self, model: &Description, role: Role) -> String {
        let Role::Weight { layer, part } = role else { return standard_name(model, role) };
        match part {
            Part::EmbeddingProjection => "per_layer_model_proj.weight".into(),
            Part::RouterNorm => format!("blk.{layer}.ffn_gate_inp.scale"),
            Part::ExpertScales => format!("blk.{layer}.ffn_down_exps.scale"),
            Part::SharedGate => format!("blk.{layer}.ffn_gate.weight"),
            Part::SharedUp => format!("blk.{layer}.ffn_up.weight"),
            Part::SharedDown => format!("blk.{layer}.ffn_down.weight"),
            _ => standard_name(model, role),
        }
    }

    fn compare_keys(&self, model: &Description, comparison: &mut SettingsComparison) -> Result<()> {
        let global_size = model.attention_by_window(false).head_size;
        let windowed_size = model.attention_by_window(true).head_size;
        for key in ["attention.key_length", "attention.value_length"] {
            comparison.expect_size(key, model.hidden / model.attention().heads, global_size);
            comparison.expect_size(&format!("{key}_swa"), 0, windowed_size);
        }
        comparison.expect_size("rope.dimension_count", global_size, global_size);
        comparison.expect_size("rope.dimension_count_swa", global_size, windowed_size);

        let attentions: Vec<&Attention> = model.layers.iter().filter_map(Layer::attention).collect();
        let kv_heads: Vec<usize> = attentions.iter().map(|attention| attention.kv_heads).collect();
        comparison.expect_sizes_by_layer("attention.head_count_kv", &kv_heads);
        let sharing_layers = attentions.iter().filter(|attention| attention.kv_source.is_some()).count();
        comparison.expect_size("attention.shared_kv_layers", 0, sharing_layers);

        comparison.expect_size("embedding_length_per_layer_input", 0, model.per_layer_width());
        comparison.expect_number(
            "final_logit_softcapping",
            DEFAULT_LOGIT_CAP,
            model.logit_cap.unwrap_or(0.0),
        );
        Ok(())
    }
}
