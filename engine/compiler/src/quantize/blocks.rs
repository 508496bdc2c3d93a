//! ggml's types with one f16 scale for 32 weights.

use std::array::from_fn;

use half::f16;

use super::grid::{Even, Grid, NonLinear};
use super::lanes::{LANES, Lanes};
use super::tile::{Fit, Tile};

/// `pack` fills what follows a block's scale.
#[inline(always)]
fn encode<const BYTES: usize>(
    weights: &[f32],
    out: &mut [u8],
    grid: impl Grid,
    reaches: &[f32],
    pack: impl Fn(&[i8; 32], &mut [u8]),
) {
    for (weights, out) in weights.chunks(32 * LANES).zip(out.chunks_mut(BYTES * LANES)) {
        let tile = Tile::<32>::new(weights);
        let scales = tile.symmetric(grid, reaches).0.map(f16::from_f32);
        let levels = tile.levels(grid, Fit::scaled(Lanes(scales.map(f16::to_f32))));
        for (lane, block) in out.as_chunks_mut::<BYTES>().0.iter_mut().enumerate() {
            block[..2].copy_from_slice(&scales[lane].to_le_bytes());
            pack(&levels[lane], &mut block[2..]);
        }
    }
}

/// Byte `i` holds code `i` in its low half and code `i + 16` in its high half.
#[inline(always)]
pub fn nibbles(codes: [u8; 32], out: &mut [u8]) {
    for (i, byte) in out[..16].iter_mut().enumerate() {
        *byte = codes[i] & 15 | codes[i + 16] << 4;
    }
}

/// Reaches around both ends of a grid from `-half` to `half - 1`.
#[inline(always)]
pub fn reaches(half: f32) -> [f32; 18] {
    from_fn(|i| match i as f32 {
        i @ ..13.0 => -half - 1.0 + 0.2 * i,
        i => half - 1.4 + 0.3 * (i - 13.0),
    })
}

#[inline(always)]
pub fn q8_0(weights: &[f32], out: &mut [u8]) {
    // ggml's kernels negate levels, so -128 is out of bounds.
    let reaches = [127.0, 126.0, 125.0, 124.0, 123.0, 122.0];
    encode::<34>(weights, out, Even(-127.0, 127.0), &reaches, |levels, out| {
        out.copy_from_slice(bytemuck::cast_slice(levels));
    });
}

#[inline(always)]
pub fn q5_0(weights: &[f32], out: &mut [u8]) {
    encode::<22>(weights, out, Even(-16.0, 15.0), &reaches(16.0), five_bits);
}

#[inline(always)]
pub fn five_bits(levels: &[i8; 32], out: &mut [u8]) {
    let codes = levels.map(|level| (level + 16) as u8);
    let fifth_bits = (0..32).fold(0u32, |bits, i| bits | u32::from(codes[i] >> 4) << i);
    out[..4].copy_from_slice(&fifth_bits.to_le_bytes());
    nibbles(codes, &mut out[4..]);
}

/// Sixteen even steps over a block's range, which are then fitted to the weights that they took.
#[inline(always)]
pub fn q4_1(weights: &[f32], out: &mut [u8]) {
    for (weights, block) in weights.as_chunks::<32>().0.iter().zip(out.as_chunks_mut::<20>().0) {
        let round = |step: f32, low: f32| {
            let fit = [step, low].map(f16::from_f32);
            let [step, low] = fit.map(f16::to_f32);
            let levels = weights.map(|x| (((x - low) / step + 0.5) as u8).min(15));
            let error =
                weights.iter().zip(levels).map(|(x, level)| (low + step * f32::from(level) - x).powi(2));
            (error.sum::<f32>(), fit, levels)
        };
        let (low, high) =
            weights.iter().fold((f32::MAX, f32::MIN), |(low, high), x| (low.min(*x), high.max(*x)));
        let first = round((high - low) / 15.0, low);
        let levels = first.2.map(f32::from);
        let [level, weight] = [&levels, weights].map(|values| values.iter().sum::<f32>() / 32.0);
        let spread = |values: &[f32; 32], mean: f32| {
            levels.iter().zip(values).map(|(a, b)| (a - level) * (b - mean)).sum::<f32>()
        };
        let step = spread(weights, weight) / spread(&levels, level);
        let second = round(step, weight - step * level);
        let (_, fit, levels) = if second.0 < first.0 { second } else { first };
        block[..4].copy_from_slice(bytemuck::cast_slice(&fit));
        nibbles(levels, &mut block[4..]);
    }
}

#[inline(always)]
pub fn q4_0(weights: &[f32], out: &mut [u8]) {
    encode::<18>(weights, out, Even(-8.0, 7.0), &reaches(8.0), |levels, out| {
        nibbles(levels.map(|level| (level + 8) as u8), out);
    });
}

#[inline(always)]
pub fn iq4_nl(weights: &[f32], out: &mut [u8]) {
    let reaches: [f32; 16] = from_fn(|i| match i as f32 {
        i @ ..10.0 => -139.0 + 4.0 * i,
        i => 103.0 + 4.0 * (i - 10.0),
    });
    encode::<18>(weights, out, NonLinear, &reaches, |levels, out| nibbles(levels.map(NonLinear::code), out));
}
