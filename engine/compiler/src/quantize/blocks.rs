//! ggml's types with one f16 scale for 32 weights.

use std::array::from_fn;

use half::f16;

use super::grid::{Even, Grid, NonLinear};
use super::lanes::{LANES, Lanes};
use super::pack::Block;
use super::tile::{Fit, Tile};
use crate::Format;

#[inline(always)]
fn encode(format: Format, weights: &[f32], out: &mut [u8], grid: impl Grid, reaches: &[f32]) {
    for (weights, out) in weights.chunks(32 * LANES).zip(out.chunks_mut(format.bytes(32 * LANES))) {
        let tile = Tile::<32>::new(weights);
        let scales = tile.symmetric(grid, reaches).0.map(f16::from_f32);
        let levels = tile.levels(grid, Fit::scaled(Lanes(scales.map(f16::to_f32))));
        for (lane, out) in out.chunks_mut(format.bytes(32)).enumerate() {
            Block::flat(scales[lane], f16::ZERO, &levels[lane]).pack(format, out);
        }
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
    // Like ggml's own quantizer, it leaves out -128.
    let reaches = [127.0, 126.0, 125.0, 124.0, 123.0, 122.0];
    encode(Format::Q8_0, weights, out, Even(-127.0, 127.0), &reaches);
}

#[inline(always)]
pub fn q5_0(weights: &[f32], out: &mut [u8]) {
    encode(Format::Q5_0, weights, out, Even(-16.0, 15.0), &reaches(16.0));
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
        Block::flat(fit[0], fit[1], bytemuck::cast_slice(&levels)).pack(Format::Q4_1, block);
    }
}

#[inline(always)]
pub fn q4_0(weights: &[f32], out: &mut [u8]) {
    encode(Format::Q4_0, weights, out, Even(-8.0, 7.0), &reaches(8.0));
}

#[inline(always)]
pub fn iq4_nl(weights: &[f32], out: &mut [u8]) {
    let reaches: [f32; 16] = from_fn(|i| match i as f32 {
        i @ ..10.0 => -139.0 + 4.0 * i,
        i => 103.0 + 4.0 * (i - 10.0),
    });
    encode(Format::Iq4Nl, weights, out, NonLinear, &reaches);
}
