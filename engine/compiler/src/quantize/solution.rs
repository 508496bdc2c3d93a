//! What the solver chose for sixteen rows, and how that becomes bytes.

use half::f16;

use super::codes::GroupFit;
use super::form::PlainQuant;
use super::lanes::{Lanes, ZERO};
use super::layout::Layout;
use super::pack::QuantizedBlock;
use super::tile::Fit;
use crate::Format;

const MAX_BLOCK_WEIGHTS: usize = 256;
const MAX_BLOCK_GROUPS: usize = 16;

/// Each row takes one lane. `weights` is in the metric's order of columns, and the rest in the matrix's own order.
pub struct Solution {
    /// A column holds the original weights until the solver replaces them with their rounded values.
    pub weights: Vec<Lanes>,
    pub levels: Vec<Lanes>,
    pub group_fits: Vec<Fit>,
    pub block_steps: Vec<Fit>,
}

impl Solution {
    pub fn unsolved(weights: Vec<Lanes>, layout: &Layout) -> Self {
        let columns = weights.len();
        let no_fit = Fit::without_offset(ZERO);
        Self {
            weights,
            levels: vec![ZERO; columns],
            group_fits: vec![no_fit; columns.div_ceil(layout.group_size)],
            block_steps: vec![no_fit; columns.div_ceil(layout.block_size)],
        }
    }

    /// Writes the rows as the unpacked codes that an export reads.
    pub fn store_codes(&self, plain: PlainQuant, out: &mut [u8]) {
        for (lane, row) in out.chunks_mut(plain.stored_row_bytes(self.levels.len())).enumerate() {
            let levels = self.levels.iter().map(|level| level.0[lane]);
            let group_fit = |fit: &Fit| GroupFit { scale: fit.scale.0[lane], offset: fit.offset.0[lane] };
            plain.store_row(levels, self.group_fits.iter().map(group_fit), row);
        }
    }

    /// Writes the rows as blocks of a ggml type.
    #[inline(always)]
    pub fn pack_blocks(&self, format: Format, layout: Layout, out: &mut [u8]) {
        let columns = self.levels.len();
        let block_size = format.block_weights();
        let mut levels = [0; MAX_BLOCK_WEIGHTS];
        let mut group_scales = [0; MAX_BLOCK_GROUPS];
        let mut group_offsets = [0; MAX_BLOCK_GROUPS];
        for first_column in (0..columns).step_by(block_size) {
            let fits = &self.group_fits[first_column / layout.group_size..];
            let steps = self.block_steps[first_column / layout.block_size];
            for (lane, row) in out.chunks_mut(format.bytes(columns)).enumerate() {
                for (byte, level) in levels[..block_size].iter_mut().zip(&self.levels[first_column..]) {
                    *byte = level.0[lane] as i8;
                }
                let levels = &levels[..block_size];
                let lane_as_f16 = |values: Lanes| f16::from_f32(values.0[lane]);
                let block = if layout.has_block_steps() {
                    let groups = block_size / layout.group_size;
                    for (group, fit) in fits[..groups].iter().enumerate() {
                        // With a step of zero, the cast turns the NaN into 0.
                        group_scales[group] = (fit.scale.0[lane] / steps.scale.0[lane]).round() as i8;
                        group_offsets[group] = (fit.offset.0[lane] / steps.offset.0[lane]).round() as i8;
                    }
                    QuantizedBlock {
                        scale: lane_as_f16(steps.scale),
                        offset: -lane_as_f16(steps.offset),
                        group_scales: &group_scales[..groups],
                        group_offsets: &group_offsets[..groups],
                        levels,
                    }
                } else {
                    QuantizedBlock::single_group(
                        lane_as_f16(fits[0].scale),
                        lane_as_f16(fits[0].offset),
                        levels,
                    )
                };
                block.pack(format, &mut row[format.bytes(first_column)..][..format.bytes(block_size)]);
            }
        }
    }
}
