//! The check `weights` for an export. It also covers the model's settings, and the tensors that several ranks repeat.

use enginery_model::{Description, Part, Result, Role, Weights};
use serde_json::{Value, json};

use super::context::describe_as_served;
use super::rank_file::DAMAGED_HINT;
use super::ranks::Ranks;
use crate::check::{Check, CheckName};
use crate::gate::Gate;
use crate::observer::ProgressObserver;
use crate::weights::rounding;

pub fn check(
    gate: &Gate,
    ranks: &Ranks,
    checkpoint: &dyn Weights,
    observer: &mut dyn ProgressObserver,
) -> Result<Check> {
    let checkpoint_model = describe_as_served(checkpoint.description());
    let served_length = gate.setup.load.sequence_length;
    if let Some(detail) = find_settings_difference(&ranks.model, &checkpoint_model, served_length) {
        return Ok(Check::failed(CheckName::Weights, detail, DAMAGED_HINT));
    }
    if let Some(detail) = ranks.find_unequal_copy()? {
        return Ok(Check::failed(CheckName::Weights, detail, DAMAGED_HINT));
    }
    let expected = ExpandedCheckpoint { checkpoint, model: &ranks.model };
    Ok(rounding::check(ranks, &expected, gate.transforms, observer))
}

/// Describes the first setting by which the engine's model differs from the checkpoint's, for texts of at most
/// `served_length` tokens.
fn find_settings_difference(
    engine: &Description,
    checkpoint: &Description,
    served_length: usize,
) -> Option<String> {
    let engine_settings = comparable_settings(engine, served_length);

    // An export may repeat its KV heads, and may store a tied head apart from the embedding.
    let mut expected = checkpoint.clone();
    for (layer, engine_layer) in expected.layers.iter_mut().zip(&engine.layers) {
        if let (Some(attention), Some(engine_attention)) = (layer.attention_mut(), engine_layer.attention())
            && engine_attention.kv_heads.is_multiple_of(attention.kv_heads)
        {
            attention.kv_heads = engine_attention.kv_heads;
        }
    }
    expected.tied_head &= engine.tied_head;

    for (key, expected_value) in comparable_settings(&expected, served_length).as_object()? {
        let engine_value = &engine_settings[key];
        if engine_value != expected_value {
            return Some(format!(
                "the engine's settings give `{key}` as {engine_value}, but the checkpoint's as {expected_value}"
            ));
        }
    }
    None
}

/// Returns the settings as JSON, without the family's name and without a window that changes nothing.
fn comparable_settings(model: &Description, served_length: usize) -> Value {
    let window = model.window.clone().filter(|window| window.size < served_length || window.rope.is_some());
    json!(Description { family: "", window, ..model.clone() })
}

/// The checkpoint in the shape of the export: with its KV heads repeated, and with a tied head as a tensor of its own.
struct ExpandedCheckpoint<'a> {
    checkpoint: &'a dyn Weights,
    /// The export's model.
    model: &'a Description,
}

impl Weights for ExpandedCheckpoint<'_> {
    fn description(&self) -> &Description {
        self.model
    }

    fn name(&self, role: Role) -> String {
        let source_role = if role == Role::Head { self.checkpoint.description().head() } else { role };
        self.checkpoint.name(source_role)
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let original = self.checkpoint.description();
        let head_size = original.attention().head_size;
        let repeats = self.model.attention().kv_heads / original.attention().kv_heads.max(1);
        let source_row = |row: usize| row / head_size / repeats * head_size + row % head_size;
        match role {
            Role::Head => self.checkpoint.read(original.head(), first_row, out),
            Role::Weight { part: Part::Key | Part::Value, .. } if repeats > 1 => {
                for (row, values) in (first_row..).zip(out.chunks_mut(original.hidden)) {
                    self.checkpoint.read(role, source_row(row), values)?;
                }
                Ok(())
            }
            Role::Bias { part: Part::Key | Part::Value, .. } => {
                let bias = self.checkpoint.read_all(role)?;
                for (row, value) in out.iter_mut().enumerate() {
                    *value = bias[source_row(row)];
                }
                Ok(())
            }
            _ => self.checkpoint.read(role, first_row, out),
        }
    }
}
