//! ggml's K-quants: 256 weights in groups, whose scales are small multiples of one f16 step.

use half::f16;

use super::blocks::reaches;
use super::grid::{Even, Grid};
use super::lanes::{LANES, Lanes, splat};
use super::pack::Block;
use super::tile::{Best, Fit, Tile};
use crate::Format;

/// The step with which `reach` multiples cover the largest of `values`.
#[inline(always)]
pub fn step(values: &[f32], reach: f32) -> f16 {
    let peak = values.iter().fold(0.0f32, |peak, value| if value.abs() > peak.abs() { *value } else { peak });
    let step = f16::from_f32(peak / reach);
    // Tiny steps round coarsely; rounded down, they would clip the largest group.
    let short = (step.to_f32() * reach).abs() < 0.998 * peak.abs() && peak.abs() > 1e-12;
    f16::from_bits(step.to_bits() + u16::from(short))
}

#[inline(always)]
pub fn q6_k(weights: &[f32], out: &mut [u8]) {
    let (grid, multiples) = (Even(-32.0, 31.0), Even(-128.0, 127.0));
    let reaches = reaches(32.0);
    for (weights, block) in weights.chunks(256).zip(out.as_chunks_mut::<210>().0) {
        let tile = Tile::<16>::new(weights);
        let ideal = tile.symmetric(grid, &reaches);
        let stored = step(&ideal.0, -128.0);
        let step = splat(stored.to_f32());
        let mut best = Best::new();
        for nudge in [0.0, -1.0, 1.0] {
            let fit = Fit::scaled(multiples.nearest(ideal * step.inverse() + splat(nudge)) * step);
            best.offer(fit, tile.error(grid, fit));
        }
        let levels = tile.levels(grid, best.fit);
        let scales = multiples.nearest(best.fit.scale * step.inverse()).0.map(|scale| scale as i8);
        Block { steps: [stored, f16::ZERO], scales: &scales, offsets: &[], levels: levels.as_flattened() }
            .pack(Format::Q6K, block);
    }
}

/// `q4_k` or `q5_k`: eight groups to a block, so two blocks to a tile.
#[inline(always)]
pub fn with_offsets(format: Format, weights: &[f32], out: &mut [u8]) {
    let top = if format == Format::Q4K { 15.0 } else { 31.0 };
    let (grid, multiples) = (Even(0.0, top), Even(0.0, 63.0));
    for (weights, out) in weights.chunks(32 * LANES).zip(out.chunks_mut(format.bytes(512))) {
        let tile = Tile::<32>::new(weights);
        let ideal = tile.asymmetric(top);
        let scale_steps = [step(&ideal.scale.0[..8], 63.0), step(&ideal.scale.0[8..], 63.0)];
        // The format subtracts its offsets.
        let offset_steps = [step(&ideal.offset.0[..8], -63.0), step(&ideal.offset.0[8..], -63.0)];
        let scale_step = Lanes::from_fn(|lane| scale_steps[lane / 8].to_f32());
        let offset_step = Lanes::from_fn(|lane| -offset_steps[lane / 8].to_f32());
        let (per_scale, per_offset) = (scale_step.inverse(), offset_step.inverse());

        let mut best = Best::new();
        for scale_nudge in [-0.5, 0.5] {
            let scale = multiples.nearest(ideal.scale * per_scale + splat(scale_nudge)) * scale_step;
            // A changed scale keeps the middle of the grid where it was.
            let centred = (ideal.scale - scale).mul_add(splat(top / 2.0), ideal.offset);
            for offset_nudge in [0.0, -1.0, 1.0] {
                let offset = multiples.nearest(centred * per_offset + splat(offset_nudge)) * offset_step;
                best.offer(Fit { scale, offset }, tile.error(grid, Fit { scale, offset }));
            }
        }
        let levels = tile.levels(grid, best.fit);
        let scales = multiples.nearest(best.fit.scale * per_scale).0.map(|scale| scale as i8);
        let offsets = multiples.nearest(best.fit.offset * per_offset).0.map(|offset| offset as i8);
        for (index, out) in out.chunks_mut(format.bytes(256)).enumerate() {
            let (steps, groups) = ([scale_steps[index], offset_steps[index]], 8 * index..8 * index + 8);
            let (scales, offsets) = (&scales[groups.clone()], &offsets[groups.clone()]);
            Block { steps, scales, offsets, levels: levels[groups].as_flattened() }.pack(format, out);
        }
    }
}
