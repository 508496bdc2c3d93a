//! Encoders for ggml's types with one f16 scale for 32 weights.

use std::array::from_fn;

use half::f16;

use super::grid::{Grid, IntegerGrid, NonLinearGrid};
use super::lanes::{LANES, Lanes};
use super::pack::QuantizedBlock;
use super::tile::{Fit, Tile, peak_levels_for};
use crate::Format;

const BLOCK_SIZE: usize = 32;
const TILE_WEIGHTS: usize = BLOCK_SIZE * LANES;

#[inline(always)]
pub fn encode_q8_0(weights: &[f32], out: &mut [u8]) {
    // Like ggml's own quantizer, this one leaves out -128.
    let grid = IntegerGrid { lowest: -127.0, highest: 127.0 };
    encode_symmetric(Format::Q8_0, weights, out, grid, &[127.0, 126.0, 125.0, 124.0, 123.0, 122.0]);
}

#[inline(always)]
pub fn encode_q5_0(weights: &[f32], out: &mut [u8]) {
    let grid = IntegerGrid { lowest: -16.0, highest: 15.0 };
    encode_symmetric(Format::Q5_0, weights, out, grid, &peak_levels_for(16.0));
}

#[inline(always)]
pub fn encode_q4_0(weights: &[f32], out: &mut [u8]) {
    let grid = IntegerGrid { lowest: -8.0, highest: 7.0 };
    encode_symmetric(Format::Q4_0, weights, out, grid, &peak_levels_for(8.0));
}

#[inline(always)]
pub fn encode_iq4_nl(weights: &[f32], out: &mut [u8]) {
    // Ten candidates lie around the grid's lowest level, -127, and six around its highest, 113.
    let peak_levels: [f32; 16] =
        from_fn(|i| if i < 10 { -139.0 + 4.0 * i as f32 } else { 103.0 + 4.0 * (i - 10) as f32 });
    encode_symmetric(Format::Iq4Nl, weights, out, NonLinearGrid, &peak_levels);
}

/// Encodes a type without offsets. The search tries to put each block's largest weight on each of `peak_levels`.
#[inline(always)]
fn encode_symmetric(format: Format, weights: &[f32], out: &mut [u8], grid: impl Grid, peak_levels: &[f32]) {
    for (weights, out) in weights.chunks(TILE_WEIGHTS).zip(out.chunks_mut(format.bytes(TILE_WEIGHTS))) {
        let tile = Tile::<BLOCK_SIZE>::new(weights);
        let scales = tile.best_symmetric_scale(grid, peak_levels).0.map(f16::from_f32);
        let levels = tile.levels(grid, Fit::without_offset(Lanes(scales.map(f16::to_f32))));
        for (lane, out) in out.chunks_mut(format.bytes(BLOCK_SIZE)).enumerate() {
            QuantizedBlock::single_group(scales[lane], f16::ZERO, &levels[lane]).pack(format, out);
        }
    }
}

/// Spreads sixteen levels evenly over each block's range, and then refits them to the weights that they took.
#[inline(always)]
pub fn encode_q4_1(weights: &[f32], out: &mut [u8]) {
    for (weights, out) in weights.as_chunks::<BLOCK_SIZE>().0.iter().zip(out.as_chunks_mut::<20>().0) {
        let (low, high) =
            weights.iter().fold((f32::MAX, f32::MIN), |(low, high), x| (low.min(*x), high.max(*x)));
        let covering = OffsetBlock::new(weights, (high - low) / 15.0, low);
        let refitted = covering.refit(weights);
        let best = if refitted.squared_error < covering.squared_error { refitted } else { covering };
        let levels = bytemuck::cast_slice(&best.levels);
        QuantizedBlock::single_group(best.scale, best.offset, levels).pack(Format::Q4_1, out);
    }
}

/// A candidate for a block of `q4_1`.
struct OffsetBlock {
    scale: f16,
    offset: f16,
    levels: [u8; BLOCK_SIZE],
    squared_error: f32,
}

impl OffsetBlock {
    #[inline(always)]
    fn new(weights: &[f32; BLOCK_SIZE], scale: f32, offset: f32) -> Self {
        let stored_scale = f16::from_f32(scale);
        let stored_offset = f16::from_f32(offset);
        let scale = stored_scale.to_f32();
        let offset = stored_offset.to_f32();
        let levels = weights.map(|x| (((x - offset) / scale + 0.5) as u8).min(15));
        let errors =
            weights.iter().zip(levels).map(|(x, level)| (offset + scale * f32::from(level) - x).powi(2));
        Self { scale: stored_scale, offset: stored_offset, levels, squared_error: errors.sum() }
    }

    /// Rounds the weights again, with the least-squares line through the present levels.
    #[inline(always)]
    fn refit(&self, weights: &[f32; BLOCK_SIZE]) -> Self {
        let levels = self.levels.map(f32::from);
        let mean_level = levels.iter().sum::<f32>() / BLOCK_SIZE as f32;
        let mean_weight = weights.iter().sum::<f32>() / BLOCK_SIZE as f32;
        let covariance_with_levels = |values: &[f32; BLOCK_SIZE], mean: f32| {
            levels.iter().zip(values).map(|(level, value)| (level - mean_level) * (value - mean)).sum::<f32>()
        };
        let scale =
            covariance_with_levels(weights, mean_weight) / covariance_with_levels(&levels, mean_level);
        Self::new(weights, scale, mean_weight - scale * mean_level)
    }
}
