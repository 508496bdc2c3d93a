//! Turns a config into a description, with the checks that hold for every family.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use crate::config::Config;
use crate::family::{self, Family, Locate, TensorLocation};
use crate::{Description, ModelChanges, Problem, Role};

/// This is more than any real model has, and few enough to list.
const MAX_ROLES: usize = 1 << 18;

impl Description {
    /// Every way in which this family's checkpoints name the tensors. The first is that of `save_pretrained`.
    pub fn namings(&self) -> &'static [Locate] {
        family::find(self.family).expect("a description comes from a family").namings
    }

    /// Where `save_pretrained` of this family puts the role.
    pub fn standard_location(&self, role: Role) -> TensorLocation {
        self.namings()[0](self, role)
    }

    /// Describes a model by its config alone, as for an engine, which has no checkpoint.
    pub fn from_config(values: Map<String, Value>) -> Result<Self, Vec<Problem>> {
        Self::from_changed_config(values, &ModelChanges::<()>::default())
    }

    /// Like [`Self::from_config`], under the changes that concern the config. Adapters are not read.
    pub fn from_changed_config<Source>(
        values: Map<String, Value>,
        changes: &ModelChanges<Source>,
    ) -> Result<Self, Vec<Problem>> {
        let mut config = Config::new(values, &changes.overrides, changes.long_context);
        let (_, description) = describe(&mut config)?;
        let description = Self { prediction_layer: None, ..description };
        if config.problems.is_empty() { Ok(description) } else { Err(config.problems) }
    }
}

/// Fails only if the family is unknown. All other problems are collected in `config`.
pub fn describe(config: &mut Config) -> Result<(Family, Description), Vec<Problem>> {
    let family = family::for_config(config).map_err(|problem| vec![problem])?;
    if family.is_multimodal {
        config.enter_text_config();
    }
    let model = Description { family: family.model_type, ..(family.describe)(config) };
    family::generic::check(config, &model);
    config.refuse_unread_overrides(family.model_type);

    let hint = "correct it";
    // Layers that are alike have the same problem, which is told once.
    let blocks = model.layers.iter().flat_map(|layer| &layer.blocks);
    let impossible_sizes: BTreeSet<String> =
        blocks.filter_map(|block| block.op.spec().impossible_sizes()).collect();
    for cause in impossible_sizes {
        config.refuse(cause, hint);
    }
    if model.roles().nth(MAX_ROLES).is_some() {
        config.refuse(format!("the model has more than the limit of {MAX_ROLES} tensors"), hint);
    }
    Ok((family, model))
}
