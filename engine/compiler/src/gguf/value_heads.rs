//! Puts the value heads of each DeltaNet into the order that llama.cpp expects.
//!
//! That moves columns of the output projection, and a quantized block may span two heads. So unlike a
//! [`super::row_order::RowOrder`], it must be done before the weights are calibrated or rounded.

use enginery_model::{
    BLOCK, DeltaNet, Description, LoraFactors, Op, Part, Problem, Result, Role, ValueHeadOrder, Weights,
};

/// The same model, with its value heads tiled. Weights that have no DeltaNet, or have this order already, read
/// unchanged.
pub struct TiledWeights<'a> {
    source: &'a dyn Weights,
    model: Description,
}

/// How one role's values move.
#[derive(Clone, Copy)]
struct HeadPermutation {
    op: DeltaNet,
    axis: Axis,
    /// The indices before this one stay in place.
    first: usize,
    /// How many indices belong to each head.
    head_length: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Axis {
    Rows,
    Columns,
}

impl HeadPermutation {
    fn of(model: &Description, role: Role) -> Option<Self> {
        let op = *model.layer(role.layer()?).delta_net()?;
        if op.head_order == ValueHeadOrder::Tiled {
            return None;
        }
        let by_rows = Self { op, axis: Axis::Rows, first: 0, head_length: op.head_size };
        let by_columns = Self { axis: Axis::Columns, ..by_rows };
        match role.part()? {
            Part::DeltaValue | Part::AttentionGate => Some(by_rows),
            Part::Convolution => Some(Self { first: 2 * op.key_width(), ..by_rows }),
            Part::WriteStrength | Part::Step => Some(Self { head_length: 1, ..by_rows }),
            Part::StepBias | Part::DecayLog => Some(Self { head_length: 1, ..by_columns }),
            Part::StateOutput => Some(by_columns),
            _ => None,
        }
    }

    /// The checkpoint's row or column that comes to this index.
    fn source_index(&self, index: usize) -> usize {
        let Some(offset) = index.checked_sub(self.first) else { return index };
        let head = offset / self.head_length;
        let source_head = head % self.op.key_heads * self.op.group_size() + head / self.op.key_heads;
        self.first + source_head * self.head_length + offset % self.head_length
    }

    /// How many indices from this one on come from consecutive ones.
    fn run_length(&self, index: usize) -> usize {
        match index.checked_sub(self.first) {
            Some(offset) => self.head_length - offset % self.head_length,
            None => self.first - index,
        }
    }

    /// Moves the heads within each row of `values`.
    fn reorder_columns(&self, values: &mut [f32]) {
        for row in values.chunks_mut(self.op.value_heads * self.head_length) {
            let original = row.to_vec();
            for (head, out) in row.chunks_mut(self.head_length).enumerate() {
                out.copy_from_slice(&original[self.source_index(head * self.head_length)..][..out.len()]);
            }
        }
    }

    /// Fills `out` with rows of this length from `first_row` on. `read` reads the checkpoint's rows.
    fn read(
        &self,
        row_length: usize,
        first_row: usize,
        mut out: &mut [f32],
        read: impl Fn(usize, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        if self.axis == Axis::Columns {
            read(first_row, out)?;
            self.reorder_columns(out);
            return Ok(());
        }
        let mut row = first_row;
        while !out.is_empty() {
            let rows = self.run_length(row).min(out.len() / row_length);
            let (run, rest) = out.split_at_mut(rows * row_length);
            read(self.source_index(row), run)?;
            row += rows;
            out = rest;
        }
        Ok(())
    }
}

impl<'a> TiledWeights<'a> {
    pub fn new(source: &'a dyn Weights) -> Self {
        let mut model = source.description().clone();
        for block in model.layers.iter_mut().flat_map(|layer| &mut layer.blocks) {
            if let Op::DeltaNet(op) = &mut block.op {
                op.head_order = ValueHeadOrder::Tiled;
            }
        }
        Self { source, model }
    }

    fn permutation(&self, role: Role) -> Option<HeadPermutation> {
        HeadPermutation::of(self.source.description(), role)
    }

    /// Turns a change to the source's matrix into the same change to this model's.
    pub(super) fn reorder_lora(&self, role: Role, mut factors: LoraFactors) -> LoraFactors {
        let Some(permutation) = self.permutation(role) else { return factors };
        match permutation.axis {
            Axis::Columns => permutation.reorder_columns(&mut factors.right),
            Axis::Rows => {
                let rows: Vec<&[f32]> = factors.left.chunks(factors.rank).collect();
                let reordered = (0..rows.len()).flat_map(|row| rows[permutation.source_index(row)]);
                factors.left = reordered.copied().collect();
            }
        }
        factors
    }
}

impl Weights for TiledWeights<'_> {
    fn description(&self) -> &Description {
        &self.model
    }

    fn name(&self, role: Role) -> String {
        self.source.name(role)
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let read = |first_row, out: &mut [f32]| self.source.read(role, first_row, out);
        let Some(permutation) = self.permutation(role) else { return read(first_row, out) };
        let columns = self.model.shape(role).columns;
        permutation.read(columns, first_row, out, read)
    }

    fn read_scales(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let read = |first_row, out: &mut [f32]| self.source.read_scales(role, first_row, out);
        let Some(mut permutation) = self.permutation(role) else { return read(first_row, out) };
        if permutation.axis == Axis::Columns {
            if !permutation.head_length.is_multiple_of(BLOCK) {
                let name = self.name(role);
                let message =
                    format!("the integers of `{name}` cannot be kept, as its blocks span two heads");
                return Err(Problem::new(message, "set `quantization: float16`").into());
            }
            permutation.head_length /= BLOCK;
        }
        let columns = self.model.shape(role).columns;
        permutation.read(columns / BLOCK, first_row, out, read)
    }
}
