//! One file per model family: how its config reads, and what it calls its tensors.

mod granite_moe;
mod llama;

use serde_json::Value;

use crate::config::Config;
use crate::files::CONFIG;
use crate::{Description, Problem, Role};

const FAMILIES: [Family; 2] = [llama::FAMILY, granite_moe::FAMILY];

#[derive(Clone, Copy)]
pub struct Family {
    pub model_type: &'static str,
    pub describe: fn(&mut Config) -> Description,
    pub locate: fn(&Description, Role) -> Place,
}

/// Where a role lies in a checkpoint: a run of rows of one stored tensor.
pub struct Place {
    pub tensor: String,
    pub shape: Vec<usize>,
    pub first_row: usize,
}

impl Place {
    fn whole(tensor: String, model: &Description, role: Role) -> Self {
        let (rows, columns) = model.shape(role);
        let shape = if role.is_vector() { vec![columns] } else { vec![rows, columns] };
        Self { tensor, shape, first_row: 0 }
    }
}

pub fn of(config: &Config) -> Result<Family, Problem> {
    let model_type = config.get("model_type").and_then(Value::as_str);
    FAMILIES.into_iter().find(|family| Some(family.model_type) == model_type).ok_or_else(|| {
        let cause = match model_type {
            Some(model_type) => format!("the architecture `{model_type}` is not supported"),
            None => "`model_type` is missing".into(),
        };
        let known = FAMILIES.map(|family| family.model_type).join(", ");
        Problem::new(format!("{CONFIG}: {cause}"), format!("the supported architectures are {known}"))
    })
}
