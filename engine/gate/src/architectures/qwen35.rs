//! Qwen3.5 and Qwen3-Next.

use enginery_model::{DeltaNet, Description, Layer, Part, Result, Role};

use crate::architecture::{Architecture, RowMap, standard_name};
use crate::settings::SettingsComparison;

const RECURRENT_LAYERS_KEY: &str = "attention.recurrent_layers";
const INTERVAL_KEY: &str = "full_attention_interval";
const SECTIONS_KEY: &str = "rope.dimension_sections";

pub struct Qwen35;

impl Architecture for Qwen35 {
    fn tensor_name(&self, model: &Description, role: Role) -> String {
        match role {
            Role::Weight { layer, part: Part::FeedForwardNorm } => {
                format!("blk.{layer}.post_attention_norm.weight")
            }
            _ => standard_name(model, role),
        }
    }

    fn stored_rows(&self, model: &Description, role: Role) -> Option<RowMap> {
        let op = *model.layer(role.layer()?).delta_net()?;
        match role.part()? {
            Part::DeltaValue | Part::AttentionGate => Some(tiled_heads(op, 0, op.head_size)),
            Part::Convolution => Some(tiled_heads(op, 2 * op.key_width(), op.head_size)),
            Part::WriteStrength | Part::Step | Part::StepBias | Part::DecayLog => Some(tiled_heads(op, 0, 1)),
            _ => None,
        }
    }

    fn stored_columns(&self, model: &Description, role: Role) -> Option<RowMap> {
        let Role::Weight { layer, part: Part::StateOutput } = role else { return None };
        let op = *model.layer(layer).delta_net()?;
        Some(tiled_heads(op, 0, op.head_size))
    }

    fn compare_keys(&self, model: &Description, comparison: &mut SettingsComparison) -> Result<()> {
        if let Some(op) = model.layers.iter().find_map(Layer::delta_net) {
            comparison.expect_size("ssm.conv_kernel", 0, op.kernel_size);
            comparison.expect_size("ssm.state_size", 0, op.head_size);
            comparison.expect_size("ssm.group_count", 0, op.key_heads);
            comparison.expect_size("ssm.time_step_rank", 0, op.value_heads);
            comparison.expect_size("ssm.inner_size", 0, op.value_width());
        }
        compare_recurrent_layers(model, comparison);
        compare_rope_sections(model, comparison);
        Ok(())
    }
}

/// The checkpoint has all value heads of one key head together. The GGUF has the first value head of each key head,
/// then the second of each, and so on. The heads start at the index `first`.
fn tiled_heads(op: DeltaNet, first: usize, head_length: usize) -> RowMap {
    Box::new(move |index| {
        let Some(offset) = index.checked_sub(first) else { return index };
        let head = offset / head_length;
        let (key_head, place_in_group) = (head / op.group_size(), head % op.group_size());
        first + (place_in_group * op.key_heads + key_head) * head_length + offset % head_length
    })
}

/// The GGUF has a flag for each layer, or else a period whose last layer has full attention.
fn compare_recurrent_layers(model: &Description, comparison: &mut SettingsComparison) {
    let flags = comparison.value(RECURRENT_LAYERS_KEY).as_array();
    let interval = comparison.value(INTERVAL_KEY).as_u64().unwrap_or(4) as usize;
    let kind = |is_recurrent| if is_recurrent { "linear attention" } else { "full attention" };
    for (index, layer) in model.layers.iter().enumerate() {
        let (key, actual) = match flags {
            Some(flags) => {
                (RECURRENT_LAYERS_KEY, flags.get(index).is_some_and(|flag| *flag == true || *flag == 1))
            }
            None => (INTERVAL_KEY, !(index + 1).is_multiple_of(interval)),
        };
        let expected = layer.delta_net().is_some();
        if actual != expected {
            comparison.add_difference(key, format!("gives layer {index} {}", kind(actual)), kind(expected));
            return;
        }
    }
}

/// llama.cpp gives pair `p` to axis `p % 3`, and leaves it unrotated if that axis's section has run out.
fn compare_rope_sections(model: &Description, comparison: &mut SettingsComparison) {
    // A ready GGUF of the architecture `qwen3next` has no axes.
    let (Some(sections), Some(rope)) = (comparison.value(SECTIONS_KEY).as_array(), &model.rope) else {
        return;
    };
    let sections: Vec<usize> = sections.iter().map(|size| size.as_u64().unwrap_or(0) as usize).collect();
    let period = sections.iter().fold(0, |sum: usize, size| sum.saturating_add(*size)).max(1);
    let is_rotated = |pair: &usize| {
        let place = pair % period;
        sections.get(place % 3).is_some_and(|size| place / 3 < *size)
    };
    if let Some(pair) = (0..rope.features / 2).find(|pair| !is_rotated(pair)) {
        let actual = format!("leaves pair {pair} of each head unrotated");
        comparison.add_difference(SECTIONS_KEY, actual, format!("{} rotated features", rope.features));
    }
}
