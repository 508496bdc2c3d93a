//! Where in a checkpoint's tensors a role lies.

use std::fmt::Display;

use crate::tensor::RowRun;
use crate::{Description, Part, Role, Shape, TensorKind};

/// The rows of one stored tensor that make up a role. A vector's values count as its rows.
#[derive(Clone)]
pub struct TensorLocation {
    /// The name of the stored tensor.
    pub tensor: String,
    /// The shape of the whole stored tensor, with the outputs first.
    pub shape: Vec<usize>,
    /// The shape in the file, if that only groups the same values otherwise, as for a stack of vectors.
    pub file_shape: Option<Vec<usize>>,
    pub first_row: usize,
    /// This is set if the role's rows alternate with those of other roles.
    pub runs: Option<InterleavedRuns>,
    /// Whether the tensor is stored as inputs by outputs.
    pub transposed: bool,
    /// This is added to each stored value.
    pub offset: f32,
    /// Each stored value is multiplied by this.
    pub factor: f32,
}

/// Runs of `length` consecutive rows, which start `stride` rows apart.
#[derive(Clone, Copy)]
pub struct InterleavedRuns {
    pub length: usize,
    pub stride: usize,
}

impl TensorLocation {
    /// All of a module's weight, or of its bias.
    pub fn whole(model: &Description, role: Role, module: impl Display) -> Self {
        Self::named(model, role, format!("{module}.{}", if role.is_bias() { "bias" } else { "weight" }))
    }

    /// All of the tensor with exactly this name.
    pub fn named(model: &Description, role: Role, tensor: String) -> Self {
        let Shape { rows, columns } = model.shape(role);
        let shape = match role.kind() {
            TensorKind::Norm | TensorKind::Vector => vec![columns],
            TensorKind::Matrix | TensorKind::FloatMatrix => vec![rows, columns],
            TensorKind::Kernel => vec![rows, 1, columns],
        };
        Self {
            tensor,
            shape,
            file_shape: None,
            first_row: 0,
            runs: None,
            transposed: false,
            offset: 0.0,
            factor: 1.0,
        }
    }

    /// The role's share of a module that holds `parts`, one after another.
    pub fn fused(model: &Description, role: Role, module: impl Display, parts: &[Part]) -> Self {
        let mut location = Self::whole(model, role, module);
        if let Some(part) = role.part() {
            let rows_of = |part: &Part| model.shape(role.weight().with_part(*part)).rows;
            location.shape[0] = parts.iter().map(rows_of).sum();
            location.first_row = parts.iter().take_while(|earlier| **earlier != part).map(rows_of).sum();
        }
        location
    }

    /// An expert's share of one of two tensors that hold all experts: their gate and up rows, or their down rows.
    pub fn stacked(model: &Description, role: Role, gate_up_tensor: String, down_tensor: String) -> Self {
        let (Role::Expert { part, expert, .. }, Some(experts)) = (role, model.experts()) else {
            unreachable!("only experts are stacked")
        };
        let mut location = match part {
            Part::Down => Self { tensor: down_tensor, ..Self::whole(model, role, "") },
            _ => Self { tensor: gate_up_tensor, ..Self::fused(model, role, "", &[Part::Gate, Part::Up]) },
        };
        location.first_row += expert * location.shape[0];
        location.shape.insert(0, experts.count);
        location
    }

    /// The name of the module whose weight this is.
    pub(crate) fn module(&self) -> &str {
        self.tensor.strip_suffix(".weight").unwrap_or(&self.tensor)
    }

    /// The stored row that holds one of the role's rows.
    pub fn stored_row(&self, row: usize) -> usize {
        self.stored_rows(row).first
    }

    /// The stored row that holds one of the role's rows, with those that hold its next rows without a gap.
    pub(crate) fn stored_rows(&self, row: usize) -> RowRun {
        let Some(InterleavedRuns { length, stride }) = self.runs else {
            return RowRun::starting_at(self.first_row + row);
        };
        let row_in_run = row % length;
        RowRun { first: self.first_row + row / length * stride + row_in_run, count: length - row_in_run }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn describe(model_type: &str) -> Description {
        let config = json!({
            "model_type": model_type,
            "hidden_size": 32,
            "num_attention_heads": 4,
            "num_hidden_layers": 1,
            "vocab_size": 10,
        });
        Description::from_config(config.as_object().unwrap().clone()).unwrap()
    }

    #[test]
    fn a_fused_role_starts_after_the_parts_before_it() {
        let location = describe("phi3").standard_location(Role::Weight { layer: 0, part: Part::Value });
        assert_eq!(location.tensor, "model.layers.0.self_attn.qkv_proj.weight");
        assert_eq!(location.shape, [96, 32]);
        assert_eq!(location.stored_rows(1).first, 65);
    }

    /// Each head of 8 has 24 stored rows: its queries, its keys and its values.
    #[test]
    fn blooms_keys_lie_between_the_queries_and_values_of_each_head() {
        let location = describe("bloom").standard_location(Role::Weight { layer: 0, part: Part::Key });
        let run = location.stored_rows(10);
        assert_eq!((run.first, run.count), (24 + 8 + 2, 6));
    }
}
