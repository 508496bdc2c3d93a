//! Blocks that take over a quantized checkpoint's integers and scales, so that nothing is rounded twice.

use enginery_model::BLOCK;
use half::f16;

use super::Unfit;
use super::blocks::{five_bits, nibbles};
use crate::Format;

/// Each block of `weights` is whole multiples of its scale, within what `format` holds.
pub fn keep(format: Format, weights: &[f32], scales: &[f32], out: &mut [u8]) -> Result<(), Unfit> {
    let blocks = weights.as_chunks::<BLOCK>().0.iter().zip(scales).zip(out.chunks_mut(format.bytes(BLOCK)));
    for ((weights, scale), out) in blocks {
        if let Some(value) = weights.iter().chain([scale]).find(|value| !f16::from_f32(**value).is_finite()) {
            return Err(Unfit(*value));
        }
        // Under a scale of zero, the NaN becomes 0.
        let levels = weights.map(|weight| (weight / scale).round() as i8);
        let (start, rest) = out.split_at_mut(2);
        start.copy_from_slice(&f16::from_f32(*scale).to_le_bytes());
        match format {
            Format::Q4_0 => nibbles(levels.map(|level| level.wrapping_add(8) as u8), rest),
            Format::Q4_1 => {
                // Any sixteen levels that cover the block will do. Those nearest zero round least.
                let lowest = levels.iter().copied().min().unwrap_or(0).min(0);
                rest[..2].copy_from_slice(&f16::from_f32(f32::from(lowest) * scale).to_le_bytes());
                nibbles(levels.map(|level| level.wrapping_sub(lowest) as u8), &mut rest[2..]);
            }
            Format::Q5_0 => five_bits(&levels, rest),
            _ => rest.copy_from_slice(bytemuck::cast_slice(&levels)),
        }
    }
    Ok(())
}
