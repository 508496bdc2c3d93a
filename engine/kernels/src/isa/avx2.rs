//! AVX2, with or without AVX-VNNI.

use std::arch::x86_64::*;

use super::{Isa, operations};

pub struct Avx2<const VNNI: bool>;

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn without_vnni<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
unsafe fn with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Adds each pair of 16-bit sums into its lane.
#[inline(always)]
unsafe fn widen(pairs: __m256i) -> __m256i {
    _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))
}

impl<const VNNI: bool> Isa for Avx2<VNNI> {
    const LANES: usize = 8;
    const HAS_MANY_REGISTERS: bool = false;
    type Float = __m256;
    type Int = __m256i;

    #[inline(always)]
    unsafe fn compiled<R>(kernel: impl FnOnce() -> R) -> R {
        if VNNI { with_vnni(kernel) } else { without_vnni(kernel) }
    }

    operations! {
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn load(from: *const f32) -> __m256 = _mm256_loadu_ps(from);
        fn load_f16(from: *const u8) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(from.cast()));
        fn store(to: *mut f32, value: __m256) = _mm256_storeu_ps(to, value);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);

        fn to_float(value: __m256i) -> __m256 = _mm256_cvtepi32_ps(value);
        fn from_bits(value: __m256i) -> __m256 = _mm256_castsi256_ps(value);
        fn to_bits(value: __m256) -> __m256i = _mm256_castps_si256(value);

        fn splat_int(value: i32) -> __m256i = _mm256_set1_epi32(value);
        fn load_int(from: *const u8) -> __m256i = _mm256_loadu_si256(from.cast());
        fn load_u8(from: *const u8) -> __m256i = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()));
        fn load_i8(from: *const u8) -> __m256i = _mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()));
        fn load_u16(from: *const u8) -> __m256i = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
        fn store_int(to: *mut u8, value: __m256i) = _mm256_storeu_si256(to.cast(), value);
        fn add_int(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        fn mul_int(a: __m256i, b: __m256i) -> __m256i = _mm256_mullo_epi32(a, b);
        fn and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        fn or(a: __m256i, b: __m256i) -> __m256i = _mm256_or_si256(a, b);
        fn xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        fn shift_left(value: __m256i, count: usize) -> __m256i = _mm256_sllv_epi32(value, Self::splat_int(count as i32));
        fn shift_right(value: __m256i, count: usize) -> __m256i = _mm256_srlv_epi32(value, Self::splat_int(count as i32));
        fn look_up(table: &[u8; 16], indexes: __m256i) -> __m256i =
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), indexes);
    }

    #[inline(always)]
    unsafe fn largest_lane(value: __m256) -> f32 {
        let four = _mm_max_ps(_mm256_castps256_ps128(value), _mm256_extractf128_ps::<1>(value));
        let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
    }

    #[inline(always)]
    unsafe fn sum_each([a, b, c, d]: [__m256; 4]) -> __m128 {
        let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
        _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves))
    }

    #[inline(always)]
    unsafe fn start_dot(_bits: u32, correction: i32) -> __m256i {
        Self::splat_int(if VNNI { correction } else { 0 })
    }

    #[inline(always)]
    unsafe fn dot(bits: u32, sums: __m256i, codes: __m256i, activations: __m256i) -> __m256i {
        if VNNI {
            return _mm256_dpbusd_avx_epi32(sums, codes, activations);
        }
        match bits {
            // Sixteen products of such codes fit into 16 bits, so the sums are widened only once, at the end.
            ..=4 => _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, activations)),
            5..=7 => _mm256_add_epi32(sums, widen(_mm256_maddubs_epi16(codes, activations))),
            // Two products of whole bytes could overflow, so the weights lose their offset, and give the activations
            // their signs.
            8.. => {
                let weights = _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN));
                let pairs =
                    _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(activations, weights));
                _mm256_add_epi32(sums, widen(pairs))
            }
        }
    }

    #[inline(always)]
    unsafe fn end_dot(bits: u32, sums: __m256i, correction: i32) -> __m256i {
        match bits {
            _ if VNNI => sums,
            ..=4 => Self::add_int(widen(sums), Self::splat_int(correction)),
            5..=7 => Self::add_int(sums, Self::splat_int(correction)),
            8.. => sums,
        }
    }
}
