//! Puts a quantized checkpoint's own numbers and scales into ggml's blocks, so that nothing is rounded twice.

use enginery_model::BLOCK;
use half::f16;

use super::mxfp4;
use super::pack::QuantizedBlock;
use super::unrepresentable::{UnrepresentableWeight, check_representable};
use crate::Format;

/// Each block of `weights` must be whole multiples of its entry in `scales`, within the range that `format` holds.
pub fn repack(
    format: Format,
    weights: &[f32],
    scales: &[f32],
    out: &mut [u8],
) -> Result<(), UnrepresentableWeight> {
    let (blocks, _) = weights.as_chunks::<BLOCK>();
    for ((weights, scale), out) in blocks.iter().zip(scales).zip(out.chunks_mut(format.bytes(BLOCK))) {
        if format == Format::Mxfp4 {
            check_representable(Format::F32, weights)?;
            mxfp4::pack(*scale, &weights.map(|weight| weight / scale), out);
            continue;
        }
        if let Some(value) = weights.iter().chain([scale]).find(|value| !f16::from_f32(**value).is_finite()) {
            return Err(UnrepresentableWeight(*value));
        }
        // With a scale of zero, the cast turns the NaN into 0.
        let levels = weights.map(|weight| (weight / scale).round() as i8);
        // For q4_1, any sixteen consecutive levels that cover the block will do. Those nearest zero are taken, since
        // the smallest offset loses least when it is rounded to f16.
        let lowest = if format == Format::Q4_1 { levels.iter().copied().fold(0, i8::min) } else { 0 };
        let offset = f16::from_f32(f32::from(lowest) * scale);
        let levels = levels.map(|level| level.wrapping_sub(lowest));
        QuantizedBlock::single_group(f16::from_f32(*scale), offset, &levels).pack(format, out);
    }
    Ok(())
}
