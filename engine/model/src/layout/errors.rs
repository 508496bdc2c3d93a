//! Summarizes the errors of single tensors in a few messages for the user.

use crate::Problem;
use crate::form::TensorError;

/// A wrong width is wrong in every layer, so a few examples say as much as the whole list.
const MAX_EXAMPLES: usize = 3;

/// Whose tensors the errors are about.
#[derive(Clone, Copy)]
pub enum TensorOwner<'a> {
    /// `config_name` is what messages call its config.
    Checkpoint {
        config_name: &'a str,
    },
    Adapter,
}

/// Gives one problem for each kind of error, and one for the tensors that nothing used.
pub fn summarize(owner: TensorOwner, errors: Vec<TensorError>, unused: Vec<String>) -> Vec<Problem> {
    let mut missing = Vec::new();
    let mut wrong_shapes = Vec::new();
    let mut unreadable = Vec::new();
    for error in errors {
        match error {
            TensorError::Missing(text) => missing.push(text),
            TensorError::WrongShape(text) => wrong_shapes.push(text),
            TensorError::Unreadable(text) => unreadable.push(text),
        }
    }
    let (owner_name, shapes_source, mismatch_hint) = match owner {
        TensorOwner::Checkpoint { config_name } => {
            ("checkpoint", config_name, format!("check that {config_name} belongs to these weights"))
        }
        TensorOwner::Adapter => ("adapter", "the model", "check that it was trained on this model".into()),
    };

    let mut problems = Vec::new();
    if !missing.is_empty() {
        let lacks_head = missing.iter().any(|name| name.contains("lm_head"));
        let hint = if lacks_head && matches!(owner, TensorOwner::Checkpoint { .. }) {
            "check that no shard is missing; without `lm_head.weight`, config.json needs `tie_word_embeddings: true`".into()
        } else {
            format!("check that no file is missing, and {mismatch_hint}")
        };
        problems.push(Problem::new(format!("the {owner_name} lacks tensors: {}", examples(&missing)), hint));
    }
    if !wrong_shapes.is_empty() {
        let list = examples(&wrong_shapes);
        let message =
            format!("tensors of the {owner_name} do not have the shape that {shapes_source} gives: {list}");
        problems.push(Problem::new(message, &mismatch_hint));
    }
    if !unreadable.is_empty() {
        let message = format!("tensors of the {owner_name} cannot be read: {}", examples(&unreadable));
        problems.push(Problem::new(message, "docs/models.md lists the forms that are read"));
    }
    // A refused module leaves its other tensors unused, which is not worth a message.
    if !unused.is_empty() && wrong_shapes.is_empty() && unreadable.is_empty() {
        let names: Vec<String> = unused.iter().map(|name| format!("`{name:.200}`")).collect();
        let message =
            format!("the {owner_name} has tensors that the architecture would not use: {}", examples(&names));
        problems.push(Problem::new(message, mismatch_hint));
    }
    problems
}

fn examples(items: &[String]) -> String {
    if items.len() <= MAX_EXAMPLES {
        return items.join(", ");
    }
    format!("{}, and {} more", items[..MAX_EXAMPLES].join(", "), items.len() - MAX_EXAMPLES)
}
