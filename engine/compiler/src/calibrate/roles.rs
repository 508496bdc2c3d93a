//! How a calibration groups and names a model's tensors.

use enginery_model::{Description, Part, Role};
use enginery_reference::Block;

/// Returns the *owner* of this role's input: the one role under which that input is recorded for all matrices that read
/// it. The query matrix stands for the keys and values, and the up projection for the gate.
pub fn input_owner(role: Role) -> Role {
    match role {
        Role::Weight { layer, part: Part::Key | Part::Value } => Role::Weight { layer, part: Part::Query },
        Role::Weight { layer, part: Part::Gate } => Role::Weight { layer, part: Part::Up },
        Role::Expert { layer, part: Part::Gate, expert } => Role::Expert { layer, part: Part::Up, expert },
        _ => role,
    }
}

/// Whether the role's output is what its block adds to the residual stream.
pub fn ends_block(role: Role) -> bool {
    matches!(role.part(), Some(Part::Output | Part::Down))
}

/// The weights of half a layer.
pub fn block_roles(model: &Description, layer: usize, block: Block) -> impl Iterator<Item = Role> {
    model.layer_weights(layer).filter(move |role| block_of(*role) == block)
}

fn block_of(role: Role) -> Block {
    use Part::*;
    match role.part() {
        Some(AttentionNorm | Query | Key | Value | QueryNorm | KeyNorm | Output | PostAttentionNorm) => {
            Block::Attention
        }
        _ => Block::FeedForward,
    }
}

/// A name for the role that is safe as a file's name, such as `Weight-layer-0-part-Query`.
pub fn label(role: Role) -> String {
    let debug = format!("{role:?}");
    let words: Vec<&str> =
        debug.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    words.join("-")
}
