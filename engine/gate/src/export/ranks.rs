//! A model as its ranks hold it, which the reference can run.
//!
//! Each rank multiplies its own part of the input with its own shard of a matrix, and rounds as its kernels would. KV
//! heads that ranks repeat count as separate heads, so each query meets those of its own rank.

use std::collections::HashMap;
use std::ops::Range;

use enginery_model::{Description, Part, Problem, Result, Role, Shape, Weights};
use enginery_reference::{Matrix, Probe, Reference, Rounding, Routed, matmul_streamed};
use safetensors::Dtype;

use super::rank_file::{RankTensor, damaged};
use crate::weights::stored::{FLOAT32_BITS, StoredWeights};

/// Two copies of a shard are compared in pieces of about this many values.
const VALUES_PER_COMPARISON: usize = 1 << 20;
const FLOAT16_MAX: f32 = 65_504.0;

/// One of `count` equal parts, such as a rank's place in its tensor-parallel group.
#[derive(Clone, Copy)]
pub struct Partition {
    pub index: usize,
    pub count: usize,
}

impl Partition {
    /// Returns this part of `0..total`.
    pub fn range(self, total: usize) -> Range<usize> {
        let size = total / self.count;
        self.index * size..(self.index + 1) * size
    }
}

/// A rectangle of one role's matrix, and the tensor that holds it.
struct Shard {
    tensor: RankTensor,
    /// The row of the tensor at which the shard starts.
    first_tensor_row: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Shard {
    /// Reads the shard's part of these rows of the role.
    fn read(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let mut values = vec![0.0; rows.len() * self.columns.len()];
        (self.tensor.read_rows)(self.first_tensor_row + rows.start - self.rows.start, &mut values)?;
        Ok(values)
    }

    fn is_equal_to(&self, original: &Self) -> Result<bool> {
        let rows_per_comparison = VALUES_PER_COMPARISON.div_ceil(self.columns.len());
        for first_row in self.rows.clone().step_by(rows_per_comparison) {
            let rows = first_row..self.rows.end.min(first_row + rows_per_comparison);
            if self.read(rows.clone())? != original.read(rows)? {
                return Ok(false);
            }
        }
        Ok(self.tensor.input_rounding == original.tensor.input_rounding)
    }
}

/// A shard that covers the same rectangle as an earlier one, as the norms of every tensor-parallel rank do.
struct ShardCopy {
    role: Role,
    /// The index of the earlier one among the role's shards.
    original_index: usize,
    shard: Shard,
}

pub struct Ranks {
    pub model: Description,
    /// The float type in which the runtime computes.
    dtype: Dtype,
    shards: HashMap<Role, Vec<Shard>>,
    copies: Vec<ShardCopy>,
    /// How the KV cache rounds each layer's keys and values, if it does.
    kv_cache_rounding: HashMap<(usize, Part), Rounding>,
}

impl Ranks {
    pub fn new(model: Description, dtype: Dtype) -> Self {
        Self { model, dtype, shards: HashMap::new(), copies: Vec::new(), kv_cache_rounding: HashMap::new() }
    }

    /// Returns a forward pass that computes as these ranks would.
    pub fn simulation(&self) -> Reference<'_> {
        Reference::probed(self, self)
    }

    /// Returns the role's rows and columns. A vector counts as one column here, since ranks split it as they split the
    /// rows of its matrix.
    pub fn shape(&self, role: Role) -> Shape {
        let shape = self.model.shape(role);
        if role.is_vector() { Shape { rows: shape.columns, columns: 1 } } else { shape }
    }

    /// Returns the dimensions of a tensor that holds the whole role.
    pub fn tensor_dimensions(&self, role: Role) -> Vec<usize> {
        let Shape { rows, columns } = self.shape(role);
        if role.is_vector() { vec![rows] } else { vec![rows, columns] }
    }

    /// Records that the tensor holds these rows and columns of the role, from its own row `first_tensor_row` on. Rows
    /// past the role's end are padding.
    pub fn add_shard(
        &mut self,
        role: Role,
        tensor: &RankTensor,
        first_tensor_row: usize,
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        let row_count = self.shape(role).rows;
        let rows = rows.start..rows.end.min(row_count);
        let shards = self.shards.entry(role).or_default();
        if rows.is_empty() {
            return;
        }
        let shard = Shard { tensor: tensor.clone(), first_tensor_row, rows, columns };
        match shards.iter().position(|earlier| earlier.rows == shard.rows && earlier.columns == shard.columns)
        {
            Some(original_index) => self.copies.push(ShardCopy { role, original_index, shard }),
            None => shards.push(shard),
        }
    }

    pub fn add_whole(&mut self, role: Role, tensor: &RankTensor) {
        let Shape { rows, columns } = self.shape(role);
        self.add_shard(role, tensor, 0, 0..rows, 0..columns);
    }

    /// Adds one part of each role's rows. The parts follow each other in the tensor, from `first_tensor_row` on.
    /// Returns the tensor's row after the last of them.
    pub fn add_row_shards(
        &mut self,
        roles: &[Role],
        tensor: &RankTensor,
        first_tensor_row: usize,
        partition: Partition,
    ) -> usize {
        let mut tensor_row = first_tensor_row;
        for &role in roles {
            let Shape { rows, columns } = self.shape(role);
            self.add_shard(role, tensor, tensor_row, partition.range(rows), 0..columns);
            tensor_row += rows / partition.count;
        }
        tensor_row
    }

    /// Adds one part of the role's columns.
    pub fn add_column_shard(
        &mut self,
        role: Role,
        tensor: &RankTensor,
        first_tensor_row: usize,
        partition: Partition,
    ) {
        let Shape { rows, columns } = self.shape(role);
        self.add_shard(role, tensor, first_tensor_row, 0..rows, partition.range(columns));
    }

    /// Records how the KV cache rounds a layer's keys or values. All ranks must agree on it.
    pub fn set_kv_cache_rounding(
        &mut self,
        layer: usize,
        part: Part,
        rounding: Rounding,
    ) -> Result<(), Problem> {
        let earlier = self.kv_cache_rounding.insert((layer, part), rounding);
        if earlier.is_some_and(|earlier| earlier != rounding) {
            return Err(damaged(format!("the ranks scale the KV cache of layer {layer} differently")));
        }
        Ok(())
    }

    /// Requires that each role's shards add up to its size.
    pub fn require_complete(&self) -> Result<()> {
        for role in self.model.roles() {
            let shards = self.shards.get(&role).into_iter().flatten();
            let covered: usize = shards.map(|shard| shard.rows.len() * shard.columns.len()).sum();
            let Shape { rows, columns } = self.shape(role);
            if covered != rows * columns {
                return Err(damaged(format!("the ranks do not hold all of {role:?} once")).into());
            }
        }
        Ok(())
    }

    /// Describes the first tensor that several ranks hold, and that is not the same on all of them.
    pub fn find_unequal_copy(&self) -> Result<Option<String>> {
        for copy in &self.copies {
            let original = &self.shards[&copy.role][copy.original_index];
            if !copy.shard.is_equal_to(original)? {
                return Ok(Some(format!(
                    "`{}` is no copy of `{}`",
                    copy.shard.tensor.name, original.tensor.name
                )));
            }
        }
        Ok(None)
    }

    fn first_tensor(&self, role: Role) -> &RankTensor {
        &self.shards[&role][0].tensor
    }
}

impl Weights for Ranks {
    fn description(&self) -> &Description {
        &self.model
    }

    fn name(&self, role: Role) -> String {
        let name = &self.first_tensor(role).name;
        if self.shards[&role].len() > 1 {
            format!("{name}, joined with the other ranks'")
        } else {
            name.clone()
        }
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let columns = self.shape(role).columns;
        let end_row = first_row + out.len() / columns;
        for shard in &self.shards[&role] {
            let rows = shard.rows.start.max(first_row)..shard.rows.end.min(end_row);
            if rows.is_empty() {
                continue;
            }
            let out_rows = out.chunks_mut(columns).skip(rows.start - first_row);
            let values = shard.read(rows)?;
            for (out_row, shard_row) in out_rows.zip(values.chunks(shard.columns.len())) {
                out_row[shard.columns.clone()].copy_from_slice(shard_row);
            }
        }
        Ok(())
    }
}

impl StoredWeights for Ranks {
    fn significant_bits(&self, role: Role) -> Result<i32> {
        // Every float tensor is taken to have the precision of the runtime's type. That holds even for a router that is
        // stored as float32, because the scales folded into it are read off a norm of the runtime's type.
        let float_bits = match self.dtype {
            Dtype::BF16 => 8,
            Dtype::F16 => 11,
            _ => FLOAT32_BITS,
        };
        Ok(self.first_tensor(role).bits.unwrap_or(float_bits))
    }

    fn is_quantized(&self, role: Role) -> bool {
        self.first_tensor(role).bits.is_some()
    }
}

impl Probe for Ranks {
    fn product(&self, role: Role, input: &Matrix, _: Routed) -> Result<Matrix> {
        let output_width = self.shape(role).rows;
        let mut output = Matrix::zeros(input.rows(), output_width);
        for Shard { tensor, first_tensor_row, rows, columns } in &self.shards[&role] {
            let input_rows = input.values.chunks(input.columns).map(|row| &row[columns.clone()]);
            let mut shard_input = Matrix::from_rows(columns.len(), input_rows);
            if let Some(rounding) = tensor.input_rounding {
                shard_input = rounding.apply(shard_input);
            }
            let partial = matmul_streamed(&shard_input, rows.len(), |row, out| {
                (tensor.read_rows)(first_tensor_row + row, out)
            })?;
            output = output.map_rows(|token, sums| {
                for (sum, value) in sums[rows.clone()].iter_mut().zip(partial.row(token)) {
                    *sum += value;
                }
            });
        }

        // The runtime keeps a matrix's input and output in its float type, where they can overflow.
        let largest = if self.dtype == Dtype::F16 { FLOAT16_MAX } else { f32::INFINITY };
        Ok(output.map_rows(|token, sums| {
            // Unlike `any`, a fold without an early exit vectorizes.
            let values = sums.iter().chain(input.row(token));
            let overflows = values.fold(false, |overflows, value| overflows | (value.abs() > largest));
            if overflows {
                sums.fill(f32::INFINITY);
            }
        }))
    }

    fn cached(&self, layer: usize, part: Part, values: Matrix) -> Matrix {
        match self.kv_cache_rounding.get(&(layer, part)) {
            Some(rounding) => rounding.apply(values),
            None => values,
        }
    }
}
