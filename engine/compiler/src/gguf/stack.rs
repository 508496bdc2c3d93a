//! The tensors whose type can be chosen.

use std::collections::BTreeMap;

use enginery_model::Role;

use super::blueprint::Blueprint;
use super::header::ALIGNMENT;
use super::tensors::Source;
use crate::calibrate::Losses;
use crate::{Format, Precision};

/// One matrix, or several that the file holds as one tensor and so in one type.
#[derive(Debug, Clone)]
// RENAME: QuantizableTensor
pub struct Stack {
    pub name: String,
    pub roles: Vec<Role>,
    pub format: Format,
    pub columns: usize,
    pub weights: usize,
}

impl Stack {
    /// The bytes that it takes in the file in this type.
    pub fn bytes(&self, format: Format) -> u64 {
        format.bytes(self.weights).next_multiple_of(ALIGNMENT) as u64
    }

    pub fn loss(&self, losses: &Losses, format: Format) -> f64 {
        self.roles.iter().map(|role| losses.of(*role, format)).sum()
    }
}

impl Blueprint {
    /// The type that was asked for the role, whether or not its rows fit that.
    pub fn wanted(&self, role: Role) -> Option<Format> {
        let has_role = |source: &Source| matches!(source, Source::Roles(roles) if roles.iter().any(|(member, _)| *member == role));
        self.tensors.iter().find(|tensor| has_role(&tensor.source)).map(|tensor| tensor.wanted)
    }

    /// The type that was asked for most of the layers' weights.
    // RENAME: dominant_format
    pub fn most_wanted(&self) -> Option<Format> {
        let mut weights = BTreeMap::<Format, usize>::new();
        for tensor in &self.tensors {
            if matches!(&tensor.source, Source::Roles(roles) if roles[0].0.layer().is_some()) {
                *weights.entry(tensor.wanted).or_default() += tensor.weights();
            }
        }
        weights.into_iter().max_by_key(|(_, count)| *count).map(|(format, _)| format)
    }

    // RENAME: quantizable_tensors
    pub fn stacks(&self) -> Vec<Stack> {
        let stacks = self.tensors.iter().filter_map(|tensor| match &tensor.source {
            Source::Roles(roles) if !Precision::stays_f32(roles[0].0) => Some(Stack {
                name: tensor.name.clone(),
                roles: roles.iter().map(|(role, _)| *role).collect(),
                format: tensor.format,
                columns: tensor.dimensions[0],
                weights: tensor.weights(),
            }),
            _ => None,
        });
        stacks.collect()
    }
}
