//! Rounds a token's activations to bytes, with a scale for each 32, as ggml does for its own products.

use std::arch::x86_64::*;

use super::format::{Format, PART};
use crate::isa::Isa;

/// A part whose activations are all smaller than this counts as zeros, since the inverse of its scale could overflow.
const SMALLEST_MAGNITUDE: f32 = 1e-30;

#[repr(C)]
pub struct RoundedPart {
    pub words: [i32; PART / 4],
    pub scale: f32,
    /// Each group of weights needs the sum of its activations. For a type with a zero, this is the integer that takes
    /// the zero out of a dot product. For a type with offsets, it is the bits of the sum as a float.
    pub sums: [i32; 2],
}

/// Writes one [`RoundedPart`] for each 32 of the `count` activations.
pub unsafe fn round<I: Isa, F: Format>(activations: *const f32, count: usize, rounded: *mut u8) {
    I::compiled(
        #[inline(always)]
        || {
            for part in 0..count / PART {
                let values = activations.add(part * PART);
                rounded.cast::<RoundedPart>().add(part).write(round_part::<F>(values));
            }
        },
    )
}

/// Every instruction set has AVX2, and so rounds alike.
#[inline(always)]
unsafe fn round_part<F: Format>(values: *const f32) -> RoundedPart {
    let mut quarters = [_mm256_setzero_ps(); 4];
    // Compared as integers, NaN is the largest magnitude. It thus reaches the scale, and from there the result.
    let mut magnitudes = _mm256_setzero_si256();
    for index in 0..4 {
        quarters[index] = _mm256_loadu_ps(values.add(8 * index));
        let magnitude = _mm256_and_si256(_mm256_castps_si256(quarters[index]), _mm256_set1_epi32(i32::MAX));
        magnitudes = _mm256_max_epi32(magnitudes, magnitude);
    }
    let four = _mm_max_epi32(_mm256_castsi256_si128(magnitudes), _mm256_extracti128_si256::<1>(magnitudes));
    let two = _mm_max_epi32(four, _mm_shuffle_epi32::<0b1110>(four));
    let largest =
        f32::from_bits(_mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32::<1>(two))).cast_unsigned());
    let inverse = _mm256_set1_ps(if largest > SMALLEST_MAGNITUDE { 127.0 / largest } else { 0.0 });
    let scale = largest / 127.0;

    let mut integers = [_mm256_setzero_si256(); 4];
    for index in 0..4 {
        integers[index] = _mm256_cvtps_epi32(_mm256_mul_ps(quarters[index], inverse));
    }
    let [a, b, c, d] = integers;
    // Packing interleaves the halves of its arguments, which the permutation undoes.
    let interleaved = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
    let codes = _mm256_permutevar8x32_epi32(interleaved, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));

    // This instruction adds unsigned bytes in eights, so each is raised by 128 first.
    let eights = _mm256_sad_epu8(_mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN)), _mm256_setzero_si256());
    let sixteens = _mm256_add_epi32(eights, _mm256_bsrli_epi128::<8>(eights));
    let first_half = _mm256_extract_epi32::<0>(sixteens) - 16 * 128;
    let second_half = _mm256_extract_epi32::<4>(sixteens) - 16 * 128;
    let mut sums = if F::GROUPS == 2 { [first_half, second_half] } else { [first_half + second_half, 0] };
    for sum in &mut sums {
        *sum = if F::HAS_OFFSETS { (scale * *sum as f32).to_bits().cast_signed() } else { -F::ZERO * *sum };
    }
    RoundedPart { words: std::mem::transmute::<__m256i, [i32; PART / 4]>(codes), scale, sums }
}
