//! Blocks that take over a quantized checkpoint's integers and scales, so that nothing is rounded twice.

use enginery_model::BLOCK;
use half::f16;

use super::Unfit;
use super::pack::Block;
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
        // Any sixteen levels that cover a block of q4_1 will do. Those nearest zero round least.
        let lowest = levels.iter().copied().min().filter(|_| format == Format::Q4_1).unwrap_or(0).min(0);
        let [scale, offset] = [*scale, f32::from(lowest) * scale].map(f16::from_f32);
        Block::flat(scale, offset, &levels.map(|level| level.wrapping_sub(lowest))).pack(format, out);
    }
    Ok(())
}
