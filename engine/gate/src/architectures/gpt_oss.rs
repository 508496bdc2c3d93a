//! What the gate expects of a GGUF of gpt-oss.

use enginery_model::{Description, Part, Result, Role, RopeScaling, YARN_TRUNCATE_KEY};

use crate::architecture::{Architecture, standard_name};
use crate::settings::SettingsComparison;

pub struct GptOss;

impl Architecture for GptOss {
    fn tensor_name(&self, model: &Description, role: Role) -> String {
        match role {
            Role::Weight { layer, part: Part::FeedForwardNorm } => {
                format!("blk.{layer}.post_attention_norm.weight")
            }
            _ => standard_name(model, role),
        }
    }

    fn compare_keys(&self, model: &Description, comparison: &mut SettingsComparison) -> Result<()> {
        let Some(rope) = &model.rope else { return Ok(()) };
        // Without a base of their own, the layers with a window take that of the others.
        comparison.expect_number("rope.freq_base_swa", rope.base, rope.base);
        if let RopeScaling::Yarn { truncate, .. } = rope.scaling {
            comparison.expect_own_flag(YARN_TRUNCATE_KEY, truncate);
        }
        Ok(())
    }
}
