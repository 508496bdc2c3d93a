//! A mixture of experts: a router sends each token to a few of many MLPs, and their outputs are weighed and added.

use serde::Serialize;

use super::mlp::{Mlp, MlpParts};
use super::spec::{InnerFold, OpSpec, SequenceState, TensorSpec};
use crate::Part;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Moe {
    pub count: usize,
    /// How many experts each token is sent to.
    pub used: usize,
    pub expert: Mlp,
    pub routing: Routing,
    pub shared: Option<SharedExpert>,
    /// If this is set, the experts work in a space of this width, between [`Part::LatentDown`] and [`Part::LatentUp`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latent_size: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Routing {
    pub scoring: Scoring,
    /// Whether the router's matrix has a bias.
    pub has_bias: bool,
    /// Whether it has a [`Part::SelectionBias`].
    pub has_selection_bias: bool,
    pub groups: Option<ExpertGroups>,
    /// Whether the weights of a token's experts are divided by their sum.
    pub normalizes: bool,
    /// This then multiplies the weights.
    pub scale: f64,
}

/// How the router's outputs become the experts' scores.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

/// The experts form `count` equal groups, and a token's experts come from the `used` groups whose two best scores have
/// the highest sum.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct ExpertGroups {
    pub count: usize,
    pub used: usize,
}

/// An MLP that every token passes besides its own experts.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct SharedExpert {
    pub mlp: Mlp,
    /// Whether it has a [`Part::SharedExpertGate`].
    pub has_gate: bool,
}

impl Routing {
    /// Mixtral's routing: a softmax over the best experts.
    pub const SOFTMAX: Self = Self {
        scoring: Scoring::Softmax,
        has_bias: false,
        has_selection_bias: false,
        groups: None,
        normalizes: true,
        scale: 1.0,
    };
}

impl Moe {
    /// Whether it is a mixture like Mixtral's.
    pub fn is_plain(&self) -> bool {
        let has_more_matrices = self.shared.is_some() || self.latent_size.is_some();
        self.routing == Routing::SOFTMAX && !has_more_matrices && !self.expert.has_bias
    }
}

impl OpSpec for Moe {
    fn name(&self) -> &'static str {
        "mixture of experts"
    }

    fn impossible_sizes(&self) -> Option<String> {
        if self.used > self.count {
            return Some(format!("{} of {} experts cannot be used", self.used, self.count));
        }
        let groups = self.routing.groups?;
        let group_size = self.count / groups.count;
        let are_equal = self.count.is_multiple_of(groups.count) && group_size >= 2;
        if are_equal && groups.used <= groups.count && self.used <= groups.used * group_size {
            return None;
        }
        Some(format!(
            "{} of {} experts cannot be chosen from {} of {} groups",
            self.used, self.count, groups.used, groups.count
        ))
    }

    fn tensors(&self, hidden: usize) -> Vec<TensorSpec> {
        let router = TensorSpec::matrix(Part::Router, self.count, hidden);
        let mut tensors = vec![router.with_bias(self.routing.has_bias).reading_block_input(Part::Router)];
        if self.routing.has_selection_bias {
            tensors.push(TensorSpec::vector(Part::SelectionBias, self.count));
        }
        // Only one path may end the block, and its weight in the output must be one.
        let shared_ends_block = self.shared.is_some_and(|shared| !shared.has_gate);
        let experts_end_block = !shared_ends_block && self.routing.normalizes && self.routing.scale == 1.0;
        if let Some(latent) = self.latent_size {
            tensors.push(
                TensorSpec::matrix(Part::LatentDown, latent, hidden).reading_block_input(Part::LatentDown),
            );
            for tensor in self.expert.tensors_named(MlpParts::STANDARD, latent) {
                tensors.push(TensorSpec {
                    experts: Some(self.count),
                    reads_block_input: false,
                    ends_block: false,
                    ..tensor
                });
            }
            tensors.push(TensorSpec::matrix(Part::LatentUp, hidden, latent));
        } else {
            for tensor in self.expert.tensors_named(MlpParts::STANDARD, hidden) {
                let ends_block = tensor.ends_block && experts_end_block;
                tensors.push(TensorSpec { experts: Some(self.count), ends_block, ..tensor });
            }
        }
        if let Some(shared) = self.shared {
            for tensor in shared.mlp.tensors_named(MlpParts::SHARED_EXPERT, hidden) {
                tensors.push(TensorSpec { ends_block: tensor.ends_block && shared_ends_block, ..tensor });
            }
            if shared.has_gate {
                let gate = TensorSpec::matrix(Part::SharedExpertGate, 1, hidden);
                tensors.push(gate.reading_block_input(Part::SharedExpertGate));
            }
        }
        tensors
    }

    fn folds(&self) -> Vec<InnerFold> {
        let mut folds = Vec::new();
        if let Some(fold) = self.expert.fold_named(MlpParts::STANDARD) {
            folds.push(InnerFold { is_per_expert: true, ..fold });
        }
        if let Some(shared) = self.shared {
            folds.extend(shared.mlp.fold_named(MlpParts::SHARED_EXPERT));
        }
        folds
    }

    fn state(&self) -> SequenceState {
        SequenceState::None
    }
}
