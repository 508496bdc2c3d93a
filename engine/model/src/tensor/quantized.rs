//! Dequantizes a matrix of a quantized checkpoint as its rows are read.

use super::{BLOCK, Plane, SharedTensor, Storage, StoredTensor, Tensor, rows_and_columns};
use crate::{Error, Problem, Result};

/// A quantized matrix. A weight is `(level - zero point) * scale`, with a zero point and a scale for each group.
pub struct QuantizedTensor {
    /// The matrix's name in error messages.
    pub name: String,
    pub columns: usize,
    /// The width of its integers, or `None` for FP8.
    pub bits: Option<u32>,
    pub levels: SharedTensor,
    /// Whether `levels` still holds float weights, which must be rounded to signed integers first.
    pub needs_rounding: bool,
    /// The scales have one column for each group.
    pub scales: StoredTensor,
    /// How many rows of weights share one row of scales and zero points.
    pub rows_per_scale: usize,
    pub zero_points: Option<SharedTensor>,
    /// The zero point of every group, if the quantization is symmetric or its config says so.
    pub symmetric_zero: Option<f32>,
    pub groups: ColumnGroups,
    /// One factor for each column, which is multiplied into the weights.
    pub input_scales: Option<StoredTensor>,
}

/// Which columns share a scale.
pub struct ColumnGroups {
    pub size: usize,
    /// The group of each column (`g_idx`). Without it, every `size` neighbouring columns are a group.
    pub indices: Option<StoredTensor>,
    /// Whether the config says that neighbouring columns are a group, even if there are `indices`.
    pub in_order: bool,
}

impl QuantizedTensor {
    /// The group of each column, checked against the number of groups and against the config.
    fn column_groups(&self, group_count: usize) -> Result<Vec<usize>> {
        let group_size = self.groups.size;
        let Some(indices) = &self.groups.indices else {
            return Ok((0..self.columns).map(|column| column / group_size).collect());
        };
        let groups: Vec<usize> =
            indices.read_words(0, self.columns)?.into_iter().map(|group| group as usize).collect();
        if let Some(&highest) = groups.iter().max()
            && highest >= group_count
        {
            return Err(self.damaged(&format!("names the group {highest} of {group_count}")));
        }
        let is_in_order = groups.iter().enumerate().all(|(column, group)| *group == column / group_size);
        if self.groups.in_order && !is_in_order {
            return Err(self.damaged("has its columns out of order"));
        }
        Ok(groups)
    }

    /// Reads `count` zero points, starting at a row of the scales.
    fn read_zero_points(&self, first_scale_row: usize, count: usize) -> Result<Vec<f32>> {
        let Some(stored) = &self.zero_points else {
            return Ok(vec![self.symmetric_zero.unwrap_or(0.0); count]);
        };
        let zero_points = stored.read_values(first_scale_row, count)?;
        // This catches GPTQ v1 that is labelled as v2, and the reverse. Every weight would be off by one step.
        if let Some(expected) = self.symmetric_zero
            && let Some(actual) = zero_points.iter().find(|zero| **zero != expected)
        {
            let defect = format!("is said to be symmetric, but has the zero point {actual}, not {expected}");
            return Err(self.damaged(&defect));
        }
        Ok(zero_points)
    }

    fn damaged(&self, defect: &str) -> Error {
        let hint =
            "the checkpoint is damaged, or its `quantization_config` is not the one that it was made with";
        Problem::new(format!("the quantized tensor `{}` {defect}", self.name), hint).into()
    }
}

impl Tensor for QuantizedTensor {
    fn storage(&self) -> Storage {
        let Some(bits) = self.bits else { return Storage::Fp8 };
        let has_whole_blocks = self.groups.size.is_multiple_of(BLOCK) && self.columns.is_multiple_of(BLOCK);
        if has_whole_blocks && self.groups.in_order && self.input_scales.is_none() {
            Storage::Integers { bits, symmetric: self.symmetric_zero.is_some() }
        } else {
            Storage::Scattered { bits }
        }
    }

    fn group_size(&self) -> Option<usize> {
        match self.storage() {
            Storage::Integers { .. } => Some(self.groups.size),
            _ => None,
        }
    }

    fn read(&self, plane: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        let row_length = plane.row_length(self.columns);
        let end_row = first_row + out.len() / row_length;
        let group_count = rows_and_columns(&self.scales.shape).columns;
        let groups = self.column_groups(group_count)?;

        let first_scale_row = first_row / self.rows_per_scale;
        let scale_count = (end_row.div_ceil(self.rows_per_scale) - first_scale_row) * group_count;
        let scales = self.scales.read_values(first_scale_row, scale_count)?;
        let first_scale_of = |row: usize| (row / self.rows_per_scale - first_scale_row) * group_count;

        if plane == Plane::Scales {
            for (out_row, row) in out.chunks_mut(row_length).zip(first_row..) {
                let row_scales = &scales[first_scale_of(row)..];
                for (block_scale, group) in out_row.iter_mut().zip(groups.iter().step_by(BLOCK)) {
                    *block_scale = row_scales[*group];
                }
            }
            return Ok(());
        }

        let zero_points = self.read_zero_points(first_scale_row, scale_count)?;
        let input_scales = match &self.input_scales {
            Some(stored) => stored.read_values(0, self.columns)?,
            None => Vec::new(),
        };
        let half_range = (1 << (self.bits.unwrap_or(8) - 1)) as f32;
        self.levels.read(Plane::Weights, first_row, out)?;
        for (out_row, row) in out.chunks_mut(row_length).zip(first_row..) {
            let row_scales = &scales[first_scale_of(row)..];
            let row_zero_points = &zero_points[first_scale_of(row)..];
            for (weight, group) in out_row.iter_mut().zip(&groups) {
                // Clamping an infinite weight to the highest level would hide that it is broken.
                if self.needs_rounding && weight.is_finite() && *weight != 0.0 {
                    *weight =
                        (*weight / row_scales[*group]).round_ties_even().clamp(-half_range, half_range - 1.0);
                }
                *weight = (*weight - row_zero_points[*group]) * row_scales[*group];
            }
            for (weight, factor) in out_row.iter_mut().zip(&input_scales) {
                *weight *= factor;
            }
        }
        Ok(())
    }
}
