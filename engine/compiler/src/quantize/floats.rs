//! Encodes weights as f32, f16 or bf16.

use half::{bf16, f16};

use crate::Format;

/// Fills `out` with the weights in `format`, which must be one of the three float types.
#[inline(always)]
pub fn encode_floats(format: Format, weights: &[f32], out: &mut [u8]) {
    match format {
        Format::F32 => out.copy_from_slice(bytemuck::cast_slice(weights)),
        Format::F16 => encode_16_bits(weights, out, |weight| f16::from_f32(weight).to_le_bytes()),
        Format::Bf16 => encode_16_bits(weights, out, |weight| bf16::from_f32(weight).to_le_bytes()),
        _ => unreachable!("{format} is not a float type"),
    }
}

#[inline(always)]
fn encode_16_bits(weights: &[f32], out: &mut [u8], convert: impl Fn(f32) -> [u8; 2]) {
    for (bytes, weight) in out.as_chunks_mut().0.iter_mut().zip(weights) {
        *bytes = convert(*weight);
    }
}
