//! A mixture of experts beside an MLP. The router, the experts and the MLP each have a norm of their own for the
//! block's input. The outputs of the experts and of the MLP are normalized apart, and then added.

use serde::Serialize;

use super::mlp::{Mlp, MlpParts};
use super::moe::Moe;
use super::spec::{InnerFold, OpSpec, SequenceState, TensorSpec};
use crate::Part;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct ParallelMoe {
    /// Its matrices are the parts of a shared expert.
    pub mlp: Mlp,
    /// This is a plain mixture, without a shared expert of its own.
    pub moe: Moe,
}

impl OpSpec for ParallelMoe {
    fn name(&self) -> &'static str {
        self.moe.name()
    }

    fn impossible_sizes(&self) -> Option<String> {
        self.moe.impossible_sizes()
    }

    fn tensors(&self, hidden: usize) -> Vec<TensorSpec> {
        let norm = |part| TensorSpec::vector(part, hidden);
        let mut tensors = vec![norm(Part::FeedForwardNorm)];
        tensors.extend(self.mlp.tensors_named(MlpParts::SHARED_EXPERT, hidden));
        tensors.extend([Part::PostSharedNorm, Part::RouterNorm, Part::ExpertsNorm].map(norm));
        tensors.extend(self.moe.tensors(hidden));
        tensors.push(TensorSpec::vector(Part::ExpertScales, self.moe.count));
        tensors.push(norm(Part::PostExpertsNorm));
        // A norm stands between each matrix and either end of the op.
        for tensor in &mut tensors {
            tensor.reads_block_input = false;
            tensor.ends_block = false;
        }
        tensors
    }

    fn folds(&self) -> Vec<InnerFold> {
        let norm_fold = |norm, parts: MlpParts| InnerFold {
            readers: vec![parts.gate, parts.up],
            ..InnerFold::new(norm, parts.up)
        };
        let mut folds = vec![
            norm_fold(Part::FeedForwardNorm, MlpParts::SHARED_EXPERT),
            norm_fold(Part::ExpertsNorm, MlpParts::STANDARD),
        ];
        folds.extend(self.mlp.fold_named(MlpParts::SHARED_EXPERT));
        folds.extend(self.moe.folds());
        folds
    }

    fn state(&self) -> SequenceState {
        SequenceState::None
    }
}
