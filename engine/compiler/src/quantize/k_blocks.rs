//! ggml's K-quants: 256 weights in groups, whose scales are small multiples of one f16 step.

use std::array::from_fn;

use half::f16;

use super::blocks::reaches;
use super::grid::{Even, Grid};
use super::lanes::{LANES, Lanes, splat};
use super::tile::{Best, Fit, Tile};

/// The step with which `reach` multiples cover the largest of `values`.
#[inline(always)]
fn step(values: &[f32], reach: f32) -> f16 {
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

        // Each half of the block is four runs of 32 codes, which share their bytes.
        for (half, levels) in levels.as_flattened().as_chunks::<128>().0.iter().enumerate() {
            for i in 0..32 {
                let [a, b, c, d] = from_fn(|run| (levels[32 * run + i] + 32) as u8);
                block[64 * half + i] = a & 15 | c << 4;
                block[64 * half + 32 + i] = b & 15 | d << 4;
                block[128 + 32 * half + i] = a >> 4 | (b >> 4) << 2 | (c >> 4) << 4 | (d >> 4) << 6;
            }
        }
        let scales = multiples.nearest(best.fit.scale * step.inverse());
        block[192..208].copy_from_slice(&scales.0.map(|scale| scale as i8 as u8));
        block[208..].copy_from_slice(&stored.to_le_bytes());
    }
}

#[inline(always)]
pub fn q5_k(weights: &[f32], out: &mut [u8]) {
    with_offsets::<176>(weights, out, 31.0, |levels, out| {
        for (i, byte) in out[..32].iter_mut().enumerate() {
            *byte = (0..8).fold(0, |bits, group| bits | (levels[group][i] as u8 >> 4) << group);
        }
        nibbles(levels, &mut out[32..]);
    });
}

#[inline(always)]
pub fn q4_k(weights: &[f32], out: &mut [u8]) {
    with_offsets::<144>(weights, out, 15.0, nibbles);
}

/// Two groups share 32 bytes; the first has the low halves.
#[inline(always)]
fn nibbles(levels: &[[i8; 32]], out: &mut [u8]) {
    for (pair, out) in levels.as_chunks::<2>().0.iter().zip(out.as_chunks_mut::<32>().0) {
        *out = from_fn(|i| pair[0][i] as u8 & 15 | (pair[1][i] as u8) << 4);
    }
}

/// Eight groups to a block, so two blocks to a tile. `pack` fills what follows the scales.
#[inline(always)]
fn with_offsets<const BYTES: usize>(
    weights: &[f32],
    out: &mut [u8],
    top: f32,
    pack: impl Fn(&[[i8; 32]], &mut [u8]),
) {
    let (grid, multiples) = (Even(0.0, top), Even(0.0, 63.0));
    for (weights, out) in weights.chunks(32 * LANES).zip(out.chunks_mut(2 * BYTES)) {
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
        let scales = multiples.nearest(best.fit.scale * per_scale).0.map(|scale| scale as u8);
        let offsets = multiples.nearest(best.fit.offset * per_offset).0.map(|offset| offset as u8);

        for (index, block) in out.as_chunks_mut::<BYTES>().0.iter_mut().enumerate() {
            block[..2].copy_from_slice(&scale_steps[index].to_le_bytes());
            block[2..4].copy_from_slice(&offset_steps[index].to_le_bytes());
            let (scales, offsets) = (&scales[8 * index..], &offsets[8 * index..]);
            // Six bits each: the last four groups keep their top bits in the first four's bytes.
            for i in 0..4 {
                block[4 + i] = scales[i] | (scales[i + 4] >> 4) << 6;
                block[8 + i] = offsets[i] | (offsets[i + 4] >> 4) << 6;
                block[12 + i] = scales[i + 4] & 15 | offsets[i + 4] << 4;
            }
            pack(&levels[8 * index..8 * index + 8], &mut block[16..]);
        }
    }
}
