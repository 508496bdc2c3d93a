//! AVX-512 with VNNI.

use std::arch::x86_64::*;

use super::{Avx2, Isa, operations};

pub struct Avx512;

#[inline(always)]
unsafe fn fold(value: __m512) -> __m256 {
    _mm256_add_ps(_mm512_castps512_ps256(value), _mm512_extractf32x8_ps::<1>(value))
}

impl Isa for Avx512 {
    const LANES: usize = 16;
    const HAS_MANY_REGISTERS: bool = true;
    type Float = __m512;
    type Int = __m512i;

    #[inline(never)]
    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
    unsafe fn compiled<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    operations! {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn load(from: *const f32) -> __m512 = _mm512_loadu_ps(from);
        fn load_f16(from: *const u8) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()));
        fn store(to: *mut f32, value: __m512) = _mm512_storeu_ps(to, value);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn largest_lane(value: __m512) -> f32 = _mm512_reduce_max_ps(value);
        fn sum_each(values: [__m512; 4]) -> __m128 =
            Avx2::<false>::sum_each([fold(values[0]), fold(values[1]), fold(values[2]), fold(values[3])]);

        fn to_float(value: __m512i) -> __m512 = _mm512_cvtepi32_ps(value);
        fn from_bits(value: __m512i) -> __m512 = _mm512_castsi512_ps(value);
        fn to_bits(value: __m512) -> __m512i = _mm512_castps_si512(value);

        fn splat_int(value: i32) -> __m512i = _mm512_set1_epi32(value);
        fn load_int(from: *const u8) -> __m512i = _mm512_loadu_si512(from.cast());
        fn load_u8(from: *const u8) -> __m512i = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
        fn load_i8(from: *const u8) -> __m512i = _mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()));
        fn load_u16(from: *const u8) -> __m512i = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
        fn store_int(to: *mut u8, value: __m512i) = _mm512_storeu_si512(to.cast(), value);
        fn add_int(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn mul_int(a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi32(a, b);
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        fn xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn shift_left(value: __m512i, count: usize) -> __m512i = _mm512_sllv_epi32(value, Self::splat_int(count as i32));
        fn shift_right(value: __m512i, count: usize) -> __m512i = _mm512_srlv_epi32(value, Self::splat_int(count as i32));
        fn look_up(table: &[u8; 16], indexes: __m512i) -> __m512i =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), indexes);

        fn start_dot(_bits: u32, correction: i32) -> __m512i = Self::splat_int(correction);
        fn dot(_bits: u32, sums: __m512i, codes: __m512i, activations: __m512i) -> __m512i =
            _mm512_dpbusd_epi32(sums, codes, activations);
        fn end_dot(_bits: u32, sums: __m512i, _correction: i32) -> __m512i = sums;
    }
}
