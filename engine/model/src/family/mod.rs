//! One file per model family: how its config reads, and what it calls its tensors.

mod bert;
mod bloom;
mod common;
mod gemma;
pub mod generic;
mod glm;
mod gpt2;
mod granite;
mod llama;
mod mistral;
mod phi3;
mod place;
mod qwen;

pub use place::Place;
use serde_json::Value;

use crate::config::Config;
use crate::files::CONFIG;
use crate::{Description, Problem, Role};

const FAMILIES: [&[Family]; 10] = [
    llama::FAMILIES,
    mistral::FAMILIES,
    qwen::FAMILIES,
    granite::FAMILIES,
    glm::FAMILIES,
    phi3::FAMILIES,
    gemma::FAMILIES,
    gpt2::FAMILIES,
    bloom::FAMILIES,
    bert::FAMILIES,
];

pub type Locate = fn(&Description, Role) -> Place;

#[derive(Clone, Copy)]
pub struct Family {
    pub model_type: &'static str,
    pub describe: fn(&mut Config) -> Description,
    /// One for each way in which checkpoints name the tensors.
    pub namings: &'static [Locate],
    /// Takes a stored name to its usual form; `None` for a tensor that plays no part.
    pub usual_name: fn(&str) -> Option<String>,
}

impl Family {
    const fn new(
        model_type: &'static str,
        describe: fn(&mut Config) -> Description,
        namings: &'static [Locate],
    ) -> Self {
        Self { model_type, describe, namings, usual_name: |name| Some(name.into()) }
    }
}

pub fn named(model_type: &str) -> Option<Family> {
    FAMILIES.into_iter().flatten().copied().find(|family| family.model_type == model_type)
}

pub fn of(config: &Config) -> Result<Family, Problem> {
    let model_type = config.peek("model_type").and_then(Value::as_str);
    let all = FAMILIES.into_iter().flatten();
    model_type.and_then(named).ok_or_else(|| {
        let cause = match model_type {
            Some(model_type) => format!("the architecture `{model_type:.100}` is not supported"),
            None => "`model_type` is missing".into(),
        };
        let known = all.map(|family| family.model_type).collect::<Vec<_>>().join(", ");
        let hint = format!(
            "name a ready GGUF of it in `model.file`. The architectures that are compiled are {known}"
        );
        Problem::new(format!("{CONFIG}: {cause}"), hint)
    })
}
