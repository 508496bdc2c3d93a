//! Encoders for ggml's K-quants: blocks of 256 weights in groups, whose scales are small multiples of one f16 step.

use half::f16;

use super::grid::{Grid, IntegerGrid};
use super::lanes::{LANES, Lanes, splat};
use super::pack::QuantizedBlock;
use super::tile::{BestFit, Fit, Tile, peak_levels_for};
use crate::Format;

const BLOCK_SIZE: usize = 256;
/// `q4_k` and `q5_k` store each scale and each offset in six bits.
pub const MAX_MULTIPLE: f32 = 63.0;

/// Returns the f16 step that, multiplied by `multiples`, reaches the value of largest magnitude.
#[inline(always)]
pub fn covering_step(values: &[f32], multiples: f32) -> f16 {
    let peak = values.iter().fold(0.0f32, |peak, value| if value.abs() > peak.abs() { *value } else { peak });
    let step = f16::from_f32(peak / multiples);
    // An f16 is coarse for tiny steps. One that was rounded down would clip the largest group, so take the next.
    let falls_short = (step.to_f32() * multiples).abs() < 0.998 * peak.abs() && peak.abs() > 1e-12;
    f16::from_bits(step.to_bits() + u16::from(falls_short))
}

/// A block of `q6_k` has sixteen groups of sixteen weights, which fill one tile.
#[inline(always)]
pub fn encode_q6_k(weights: &[f32], out: &mut [u8]) {
    let grid = IntegerGrid { lowest: -32.0, highest: 31.0 };
    let multiples = IntegerGrid { lowest: -128.0, highest: 127.0 };
    let peak_levels = peak_levels_for(32.0);
    for (weights, out) in weights.chunks(BLOCK_SIZE).zip(out.as_chunks_mut::<210>().0) {
        let tile = Tile::<16>::new(weights);
        let exact_scales = tile.best_symmetric_scale(grid, &peak_levels);
        let stored_step = covering_step(&exact_scales.0, multiples.lowest);
        let step = splat(stored_step.to_f32());

        // The nearest multiple of the step is not always the best, so its neighbours are tried too.
        let mut best = BestFit::new();
        for nudge in [0.0, -1.0, 1.0] {
            let fit =
                Fit::without_offset(multiples.nearest(exact_scales * step.inverse() + splat(nudge)) * step);
            best.consider(fit, tile.squared_error(grid, fit));
        }

        let levels = tile.levels(grid, best.fit);
        let scales = multiples.nearest(best.fit.scale * step.inverse()).0.map(|scale| scale as i8);
        let block = QuantizedBlock {
            scale: stored_step,
            offset: f16::ZERO,
            group_scales: &scales,
            group_offsets: &[],
            levels: levels.as_flattened(),
        };
        block.pack(Format::Q6K, out);
    }
}

/// Encodes `q4_k` or `q5_k`. A block has eight groups of 32 weights, so a tile holds two blocks.
#[inline(always)]
pub fn encode_with_offsets(format: Format, weights: &[f32], out: &mut [u8]) {
    const GROUP_SIZE: usize = 32;
    const GROUPS: usize = BLOCK_SIZE / GROUP_SIZE;
    const TILE_WEIGHTS: usize = GROUP_SIZE * LANES;
    let highest = if format == Format::Q4K { 15.0 } else { 31.0 };
    let grid = IntegerGrid { lowest: 0.0, highest };
    let multiples = IntegerGrid { lowest: 0.0, highest: MAX_MULTIPLE };
    for (weights, out) in weights.chunks(TILE_WEIGHTS).zip(out.chunks_mut(format.bytes(TILE_WEIGHTS))) {
        let tile = Tile::<GROUP_SIZE>::new(weights);
        let exact = tile.best_asymmetric_fit(highest);
        let scale_steps = steps_of_two_blocks(exact.scale, MAX_MULTIPLE);
        // The format subtracts its offsets.
        let offset_steps = steps_of_two_blocks(exact.offset, -MAX_MULTIPLE);
        let scale_step = Lanes::from_fn(|lane| scale_steps[lane / GROUPS].to_f32());
        let offset_step = Lanes::from_fn(|lane| -offset_steps[lane / GROUPS].to_f32());
        let per_scale_step = scale_step.inverse();
        let per_offset_step = offset_step.inverse();

        // Try the multiples on both sides of the exact scale, each with the three nearest offsets.
        let mut best = BestFit::new();
        for scale_nudge in [-0.5, 0.5] {
            let scale = multiples.nearest(exact.scale * per_scale_step + splat(scale_nudge)) * scale_step;
            let exact_offset = exact.recentred_offset(scale, highest);
            for offset_nudge in [0.0, -1.0, 1.0] {
                let multiple = multiples.nearest(exact_offset * per_offset_step + splat(offset_nudge));
                let fit = Fit { scale, offset: multiple * offset_step };
                best.consider(fit, tile.squared_error(grid, fit));
            }
        }

        let levels = tile.levels(grid, best.fit);
        let scales = multiples.nearest(best.fit.scale * per_scale_step).0.map(|scale| scale as i8);
        let offsets = multiples.nearest(best.fit.offset * per_offset_step).0.map(|offset| offset as i8);
        for (index, out) in out.chunks_mut(format.bytes(BLOCK_SIZE)).enumerate() {
            let groups = GROUPS * index..GROUPS * (index + 1);
            let block = QuantizedBlock {
                scale: scale_steps[index],
                offset: offset_steps[index],
                group_scales: &scales[groups.clone()],
                group_offsets: &offsets[groups.clone()],
                levels: levels[groups].as_flattened(),
            };
            block.pack(format, out);
        }
    }
}

#[inline(always)]
fn steps_of_two_blocks(values: Lanes, multiples: f32) -> [f16; 2] {
    let (first, second) = values.0.split_at(LANES / 2);
    [covering_step(first, multiples), covering_step(second, multiples)]
}
