//! The places in a model where channel scales can be folded: a matrix's columns are scaled up, and whatever produces its
//! input is scaled down. The model then computes the same.

use crate::op::{HeadSharing, InnerFold};
use crate::{BlockId, Description, Part, Role};

pub struct Fold {
    /// The norm or the matrix that produces the input.
    pub source: Role,
    /// The matrices that read the source's output.
    pub readers: Vec<Role>,
    head_sharing: Option<HeadSharing>,
}

impl Fold {
    /// Returns which output feature of the source feeds this column of the readers. The two indices differ where
    /// several query heads share one head of values.
    pub fn source_feature(&self, column: usize) -> usize {
        match self.head_sharing {
            Some(HeadSharing { head_size, readers_per_head }) => {
                column / head_size / readers_per_head * head_size + column % head_size
            }
            None => column,
        }
    }
}

impl Description {
    /// The folds of a block. That of its input norm comes first.
    pub fn folds(&self, id: BlockId) -> Vec<Fold> {
        let mut folds = Vec::from_iter(self.input_norm_fold(id));
        for fold in self.block(id).op.spec().folds() {
            folds.extend(self.inner_folds(id, &fold));
        }
        folds
    }

    fn input_norm_fold(&self, id: BlockId) -> Option<Fold> {
        let block = self.block(id);
        let source = Role::Weight { layer: id.layer, part: block.norms.input? };
        let tensors = block.tensors(self.hidden).into_iter().filter(|tensor| tensor.reads_block_input);
        let readers: Vec<Role> = tensors.flat_map(|tensor| tensor.roles(id.layer)).collect();
        if readers.is_empty() { None } else { Some(Fold { source, readers, head_sharing: None }) }
    }

    fn inner_folds(&self, id: BlockId, fold: &InnerFold) -> Vec<Fold> {
        let sources = self.block_weights(id).filter(|role| {
            role.part() == Some(fold.source) && matches!(role, Role::Expert { .. }) == fold.is_per_expert
        });
        let readers_of = |source: Role, part: Part| match self.tensor_spec(source.with_part(part)) {
            Some(_) => vec![source.with_part(part)],
            // Only the experts have this part, so the source feeds all of them.
            None => self.block_weights(id).filter(|role| role.part() == Some(part)).collect(),
        };
        let folds = sources.map(|source| {
            let readers = fold.readers.iter().flat_map(|part| readers_of(source, *part));
            Fold { source, readers: readers.collect(), head_sharing: fold.head_sharing }
        });
        folds.collect()
    }
}
