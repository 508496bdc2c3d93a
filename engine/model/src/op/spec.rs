//! What each op states about itself. The checkpoint's reader, the calibration, the gate and the plan all work from this.

use crate::Part;

pub trait OpSpec {
    /// What messages call the op, as in "the attention of layer 3".
    fn name(&self) -> &'static str;

    /// Says what is wrong, if the sizes that a config gave do not fit together.
    fn impossible_sizes(&self) -> Option<String> {
        None
    }

    /// The op's tensors, in the order in which a GGUF holds them. `hidden` is the width of the residual stream.
    fn tensors(&self, hidden: usize) -> Vec<TensorSpec>;

    /// The places inside the op where channel scales can move from one tensor to the next without changing the result.
    fn folds(&self) -> Vec<InnerFold>;

    /// What a runtime keeps of each sequence for this op.
    fn state(&self) -> SequenceState;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TensorSpec {
    pub part: Part,
    /// A matrix has a row for each output. A vector is one row.
    pub rows: usize,
    pub columns: usize,
    pub has_bias: bool,
    /// If each expert of a mixture has such a tensor, this is their number.
    pub experts: Option<usize>,
    /// Whether the matrix multiplies the block's input. Scales are folded from the block's norm into all that do, so
    /// an op that uses its input in any other way must set this for none.
    pub reads_block_input: bool,
    /// Matrices that read the same rows name one of them here, under which a calibration records those rows. The
    /// reference must multiply by them one right after the other.
    pub input_owner: Part,
    /// Whether what is added to the matrix's output is added to the block's output as it is. A calibration uses such a
    /// matrix to make up for the errors of earlier layers.
    pub ends_block: bool,
}

impl TensorSpec {
    /// A matrix or a kernel without a bias, whose input no other shares.
    pub fn matrix(part: Part, rows: usize, columns: usize) -> Self {
        Self {
            part,
            rows,
            columns,
            has_bias: false,
            experts: None,
            reads_block_input: false,
            input_owner: part,
            ends_block: false,
        }
    }

    pub fn vector(part: Part, length: usize) -> Self {
        Self::matrix(part, 1, length)
    }

    pub fn with_bias(self, has_bias: bool) -> Self {
        Self { has_bias, ..self }
    }

    pub fn reading_block_input(self, input_owner: Part) -> Self {
        Self { reads_block_input: true, input_owner, ..self }
    }

    pub fn ending_block(self) -> Self {
        Self { ends_block: true, ..self }
    }
}

/// Dividing an output of `source` by some scale, and multiplying the columns of the `readers` that it feeds by the
/// same, changes nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InnerFold {
    /// A matrix or a norm.
    pub source: Part,
    pub readers: Vec<Part>,
    /// Whether this is a fold within each expert of a mixture.
    pub is_per_expert: bool,
    pub head_sharing: Option<HeadSharing>,
}

impl InnerFold {
    pub fn new(source: Part, reader: Part) -> Self {
        Self { source, readers: vec![reader], is_per_expert: false, head_sharing: None }
    }
}

/// Each head of a fold's source feeds several heads of its readers' columns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HeadSharing {
    pub head_size: usize,
    pub readers_per_head: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SequenceState {
    None,
    /// Keys and values for each token, or only for those in the model's sliding window.
    KvCache {
        values_per_token: usize,
        is_windowed: bool,
    },
    /// A number of float32 values that does not depend on the sequence's length.
    Recurrent {
        values: usize,
    },
}
