//! The tensors whose type can be chosen.

use std::collections::BTreeMap;

use enginery_model::Role;

use super::blueprint::Blueprint;
use super::header::ALIGNMENT;
use super::tensors::Source;
use crate::Format;
use crate::calibrate::QuantizationLosses;

/// One matrix, or several that the file holds as one tensor and so in one type.
#[derive(Debug, Clone)]
pub struct QuantizableTensor {
    pub name: String,
    pub roles: Vec<Role>,
    pub format: Format,
    pub columns: usize,
    pub weights: usize,
}

impl QuantizableTensor {
    /// The bytes that it takes in the file in this type.
    pub fn bytes(&self, format: Format) -> u64 {
        format.bytes(self.weights).next_multiple_of(ALIGNMENT) as u64
    }

    pub fn loss(&self, losses: &QuantizationLosses, format: Format) -> f64 {
        self.roles.iter().map(|role| losses.get(*role, format)).sum()
    }
}

impl Blueprint {
    /// Returns the type that was requested for the role, even if its row length forced a fallback to another type.
    pub fn wanted(&self, role: Role) -> Option<Format> {
        let has_role = |source: &Source| matches!(source, Source::Roles(roles) if roles.iter().any(|(member, _)| *member == role));
        self.tensors.iter().find(|tensor| has_role(&tensor.source)).map(|tensor| tensor.wanted)
    }

    /// The type that was asked for most of the layers' weights.
    pub fn dominant_format(&self) -> Option<Format> {
        let mut weights = BTreeMap::<Format, usize>::new();
        for tensor in &self.tensors {
            if matches!(&tensor.source, Source::Roles(roles) if roles[0].0.layer().is_some()) {
                *weights.entry(tensor.wanted).or_default() += tensor.weights();
            }
        }
        weights.into_iter().max_by_key(|(_, count)| *count).map(|(format, _)| format)
    }

    pub fn quantizable_tensors(&self) -> Vec<QuantizableTensor> {
        let stacks = self.tensors.iter().filter_map(|tensor| match &tensor.source {
            Source::Roles(roles) if roles[0].0.is_quantizable() => Some(QuantizableTensor {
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
