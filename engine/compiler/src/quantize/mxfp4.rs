//! The blocks of ggml's `mxfp4`: the exponent of a power of two, and 32 four-bit floats (E2M1).

use enginery_model::BLOCK;

use super::pack::pack_nibbles;

/// The magnitude that each code's low three bits stand for. The fourth bit is the sign.
const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// Fills `out`, which has the size of one block. `scale` must be a power of two, and each of `values` a four-bit float.
#[inline(always)]
pub fn pack(scale: f32, values: &[f32; BLOCK], out: &mut [u8]) {
    // The exponent has the bias of an f32's. The smallest scale, 2^-127, is subnormal there, and so gets 0 too.
    out[0] = (scale.to_bits() >> 23) as u8;
    pack_nibbles::<16>(|index| code(values[index]), &mut out[1..]);
}

#[inline(always)]
fn code(value: f32) -> u8 {
    let magnitude = MAGNITUDES.iter().filter(|lower| **lower < value.abs()).count() as u8;
    u8::from(value.is_sign_negative()) << 3 | magnitude
}
