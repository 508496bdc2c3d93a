//! The types in which keys and values are cached.

use std::arch::x86_64::{_mm_cvtph_ps, _mm_cvtsi32_si128, _mm_cvtss_f32};

use crate::isa::Isa;

pub trait CacheType {
    /// The bytes of so many numbers.
    fn bytes(count: usize) -> usize;

    /// Loads a vector of numbers from one head's key or value. `first` is a multiple of the lanes.
    unsafe fn load<I: Isa>(row: *const u8, first: usize) -> I::Float;
}

pub struct F16;
pub struct Q8_0;
pub struct Q4_0;

const BLOCK: usize = 32;

#[inline(always)]
pub unsafe fn f16_to_f32(bits: u16) -> f32 {
    _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(bits.into())))
}

/// Multiplies integers by the scale with which their block starts.
#[inline(always)]
unsafe fn scaled<I: Isa>(block: *const u8, integers: I::Int) -> I::Float {
    I::mul(I::to_float(integers), I::splat(f16_to_f32(block.cast::<u16>().read_unaligned())))
}

impl CacheType for F16 {
    #[inline(always)]
    fn bytes(count: usize) -> usize {
        2 * count
    }

    #[inline(always)]
    unsafe fn load<I: Isa>(row: *const u8, first: usize) -> I::Float {
        I::load_f16(row.add(2 * first))
    }
}

impl CacheType for Q8_0 {
    #[inline(always)]
    fn bytes(count: usize) -> usize {
        count / BLOCK * (2 + BLOCK)
    }

    #[inline(always)]
    unsafe fn load<I: Isa>(row: *const u8, first: usize) -> I::Float {
        let block = row.add(Self::bytes(first));
        scaled::<I>(block, I::load_i8(block.add(2 + first % BLOCK)))
    }
}

impl CacheType for Q4_0 {
    #[inline(always)]
    fn bytes(count: usize) -> usize {
        count / BLOCK * (2 + BLOCK / 2)
    }

    #[inline(always)]
    unsafe fn load<I: Isa>(row: *const u8, first: usize) -> I::Float {
        let block = row.add(Self::bytes(first));
        let bytes = I::load_u8(block.add(2 + first % 16));
        let codes = I::and(I::shift_right(bytes, 4 * (first % BLOCK / 16)), I::splat_int(15));
        scaled::<I>(block, I::add_int(codes, I::splat_int(-8)))
    }
}
