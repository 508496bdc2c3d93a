//! LoRA on experts as `peft` trains it through `target_parameters`. In memory, `transformers` holds all of a layer's
//! experts in two stacks, and the adapter has one pair of factors for each stack. The checkpoint may store each expert
//! by itself all the same.

use std::sync::Arc;

use super::merged::{add_product, storage_after_change};
use crate::tensor::{Plane, SharedTensor, Storage, StoredTensor, Tensor};
use crate::{Moe, Part, Result, Shape};

/// One of the two parameters that hold a layer's experts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stack {
    /// Each expert's gate rows, if it has a gate, and its up rows.
    Input,
    Down,
}

impl Stack {
    pub fn of(part: Part) -> Self {
        if part == Part::Down { Self::Down } else { Self::Input }
    }

    /// The parameter's name in `transformers`.
    pub fn parameter(self, experts: &Moe) -> &'static str {
        match self {
            Self::Input if experts.expert.gated => "gate_up_proj",
            Self::Input => "up_proj",
            Self::Down => "down_proj",
        }
    }

    /// How many of an expert's matrices it holds.
    pub fn matrices(self, experts: &Moe) -> usize {
        if self == Self::Input && experts.expert.gated { 2 } else { 1 }
    }
}

/// Which side of an expert's matrix the factor A is as wide as. B has a row for each feature of the other side.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FactorA {
    Inputs,
    /// Before version 0.19.1, `peft` took every stack for inputs by outputs, which only gpt-oss's are.
    Outputs,
}

/// The factors for all experts of a stack.
pub struct StackFactors {
    /// It has `rank` consecutive rows for each expert.
    pub a: StoredTensor,
    /// Its columns take turns among the experts.
    pub b: StoredTensor,
    pub a_spans: FactorA,
    pub experts: usize,
    pub rank: usize,
    pub scale: f32,
    /// The shape of one expert's share of the stack.
    pub expert_shape: Shape,
}

impl StackFactors {
    /// One expert's `rank` rows of A.
    fn read_a(&self, expert: usize) -> Result<Vec<f32>> {
        self.a.read_values(expert * self.rank, self.rank * self.a.shape[1])
    }

    /// One expert's `rank` columns of some rows of B.
    fn read_b(&self, expert: usize, first_row: usize, rows: usize) -> Result<Vec<f32>> {
        let mut whole_row = vec![0.0; self.rank * self.experts];
        let mut values = Vec::with_capacity(rows * self.rank);
        for row in first_row..first_row + rows {
            self.b.read(Plane::Weights, row, &mut whole_row)?;
            values.extend(whole_row.iter().skip(expert).step_by(self.experts));
        }
        Ok(values)
    }

    /// Adds the update to whole rows of one expert.
    fn add_to(&self, expert: usize, first_row: usize, out: &mut [f32]) -> Result<()> {
        let Shape { rows: outputs, columns: inputs } = self.expert_shape;
        let rows = out.len() / inputs;
        match self.a_spans {
            FactorA::Inputs => {
                let left = self.read_b(expert, first_row, rows)?;
                add_product(out, &left, &self.read_a(expert)?, self.rank, self.scale);
            }
            FactorA::Outputs => {
                let left = transpose(&self.read_a(expert)?, outputs);
                let right = transpose(&self.read_b(expert, 0, inputs)?, self.rank);
                add_product(out, &left[first_row * self.rank..], &right, self.rank, self.scale);
            }
        }
        Ok(())
    }
}

fn transpose(matrix: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| matrix.iter().skip(column).step_by(columns).copied()).collect()
}

/// A stack of experts, or one matrix of one expert, with a LoRA merged into it.
pub struct ExpertsMerged {
    pub base: SharedTensor,
    pub factors: Arc<StackFactors>,
    /// The row of the stack at which `base` starts.
    pub first_stack_row: usize,
}

impl Tensor for ExpertsMerged {
    fn storage(&self) -> Storage {
        storage_after_change(&self.base)
    }

    fn read(&self, _: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        self.base.read(Plane::Weights, first_row, out)?;
        let Shape { rows: expert_rows, columns } = self.factors.expert_shape;
        let mut stack_row = self.first_stack_row + first_row;
        let mut rest = out;
        while !rest.is_empty() {
            let row_in_expert = stack_row % expert_rows;
            let rows = (expert_rows - row_in_expert).min(rest.len() / columns);
            let (of_expert, after) = rest.split_at_mut(rows * columns);
            self.factors.add_to(stack_row / expert_rows, row_in_expert, of_expert)?;
            stack_row += rows;
            rest = after;
        }
        Ok(())
    }
}
