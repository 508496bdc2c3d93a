//! ggml's types with blocks of 32 weights.

use super::format::{Expanded, Format};
use super::layout::{Field, Lanes, bytes, halves, words};
use crate::isa::Isa;

/// The values of the IQ4 types, plus 128.
pub const IQ4_CODES: [u8; 16] = [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];
/// Twice the values of FP4, plus 12.
const FP4_CODES: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

/// Sixteen bytes from `start` on hold the first half of 32 codes in their low nibbles, and the second in the high ones.
#[inline(always)]
pub unsafe fn nibbles<I: Isa>(block: &Lanes<I>, start: usize, word: usize) -> I::Int {
    block.bits_of_word(start + 4 * (word % 4), 4 * (word / 4), 4)
}

/// The word at `start` has the fifth bit of each code, and their nibbles follow it.
#[inline(always)]
unsafe fn five_bits<I: Isa>(block: &Lanes<I>, start: usize, word: usize) -> I::Int {
    let four_bits = I::and(I::shift_right(block.word(start), 4 * word), I::splat_int(15));
    // The product has copies of those bits such that each byte gets its own as its fifth.
    let fifth_bits = I::and(I::mul_int(four_bits, I::splat_int(0x0204_0810)), I::splat_int(0x1010_1010));
    I::or(nibbles(block, start + 4, word), fifth_bits)
}

/// A scale and signed bytes.
pub struct Q8_0;

impl Format for Q8_0 {
    const FIELDS: &'static [Field] = &[halves(1), words(8)];
    const PARTS: usize = 1;
    const GROUPS: usize = 1;
    const BITS: u32 = 8;
    const ZERO: i32 = 128;
    const HAS_OFFSETS: bool = false;
    type Expanded = Expanded<8, 1, false>;

    #[inline(always)]
    unsafe fn codes<I: Isa>(block: &Lanes<I>, _part: usize, word: usize) -> I::Int {
        I::xor(block.word(2 + 4 * word), I::splat_int(0x8080_8080_u32.cast_signed()))
    }

    #[inline(always)]
    unsafe fn scale<I: Isa>(block: &Lanes<I>, _group: usize) -> I::Float {
        block.f16(0)
    }
}

/// A scale and nibbles.
pub struct Q4_0;

impl Format for Q4_0 {
    const FIELDS: &'static [Field] = &[halves(1), words(4)];
    const PARTS: usize = 1;
    const GROUPS: usize = 1;
    const BITS: u32 = 4;
    const ZERO: i32 = 8;
    const HAS_OFFSETS: bool = false;
    type Expanded = Expanded<4, 1, false>;

    #[inline(always)]
    unsafe fn codes<I: Isa>(block: &Lanes<I>, _part: usize, word: usize) -> I::Int {
        nibbles(block, 2, word)
    }

    #[inline(always)]
    unsafe fn scale<I: Isa>(block: &Lanes<I>, _group: usize) -> I::Float {
        block.f16(0)
    }
}

/// A scale, an offset and nibbles.
pub struct Q4_1;

impl Format for Q4_1 {
    const FIELDS: &'static [Field] = &[halves(2), words(4)];
    const PARTS: usize = 1;
    const GROUPS: usize = 1;
    const BITS: u32 = 4;
    const ZERO: i32 = 0;
    const HAS_OFFSETS: bool = true;
    type Expanded = Expanded<4, 1, true>;

    #[inline(always)]
    unsafe fn codes<I: Isa>(block: &Lanes<I>, _part: usize, word: usize) -> I::Int {
        nibbles(block, 4, word)
    }

    #[inline(always)]
    unsafe fn scale<I: Isa>(block: &Lanes<I>, _group: usize) -> I::Float {
        block.f16(0)
    }

    #[inline(always)]
    unsafe fn offset<I: Isa>(block: &Lanes<I>, _group: usize) -> I::Float {
        block.f16(2)
    }
}

/// A scale, the fifth bits and nibbles.
pub struct Q5_0;

impl Format for Q5_0 {
    const FIELDS: &'static [Field] = &[halves(1), words(5)];
    const PARTS: usize = 1;
    const GROUPS: usize = 1;
    const BITS: u32 = 5;
    const ZERO: i32 = 16;
    const HAS_OFFSETS: bool = false;
    type Expanded = Expanded<7, 1, false>;

    #[inline(always)]
    unsafe fn codes<I: Isa>(block: &Lanes<I>, _part: usize, word: usize) -> I::Int {
        five_bits(block, 2, word)
    }

    #[inline(always)]
    unsafe fn scale<I: Isa>(block: &Lanes<I>, _group: usize) -> I::Float {
        block.f16(0)
    }
}

/// A scale, an offset, the fifth bits and nibbles.
pub struct Q5_1;

impl Format for Q5_1 {
    const FIELDS: &'static [Field] = &[halves(2), words(5)];
    const PARTS: usize = 1;
    const GROUPS: usize = 1;
    const BITS: u32 = 5;
    const ZERO: i32 = 0;
    const HAS_OFFSETS: bool = true;
    type Expanded = Expanded<7, 1, true>;

    #[inline(always)]
    unsafe fn codes<I: Isa>(block: &Lanes<I>, _part: usize, word: usize) -> I::Int {
        five_bits(block, 4, word)
    }

    #[inline(always)]
    unsafe fn scale<I: Isa>(block: &Lanes<I>, _group: usize) -> I::Float {
        block.f16(0)
    }

    #[inline(always)]
    unsafe fn offset<I: Isa>(block: &Lanes<I>, _group: usize) -> I::Float {
        block.f16(2)
    }
}

/// A scale, and nibbles that are indexes into a table.
pub struct Iq4Nl;

impl Format for Iq4Nl {
    const FIELDS: &'static [Field] = &[halves(1), words(4)];
    const PARTS: usize = 1;
    const GROUPS: usize = 1;
    const BITS: u32 = 8;
    const ZERO: i32 = 128;
    const HAS_OFFSETS: bool = false;
    type Expanded = Expanded<8, 1, false>;

    #[inline(always)]
    unsafe fn codes<I: Isa>(block: &Lanes<I>, _part: usize, word: usize) -> I::Int {
        I::look_up(&IQ4_CODES, nibbles(block, 2, word))
    }

    #[inline(always)]
    unsafe fn scale<I: Isa>(block: &Lanes<I>, _group: usize) -> I::Float {
        block.f16(0)
    }
}

/// A power of two as one byte, and nibbles that are floats.
pub struct Mxfp4;

impl Format for Mxfp4 {
    const FIELDS: &'static [Field] = &[bytes(1), words(4)];
    const PARTS: usize = 1;
    const GROUPS: usize = 1;
    const BITS: u32 = 5;
    const ZERO: i32 = 12;
    const HAS_OFFSETS: bool = false;
    type Expanded = Expanded<7, 1, false>;

    #[inline(always)]
    unsafe fn codes<I: Isa>(block: &Lanes<I>, _part: usize, word: usize) -> I::Int {
        I::look_up(&FP4_CODES, nibbles(block, 1, word))
    }

    #[inline(always)]
    unsafe fn scale<I: Isa>(block: &Lanes<I>, _group: usize) -> I::Float {
        let power = I::from_bits(I::shift_left(block.bits_of_byte(0, 0, 8), 23));
        I::mul(power, I::splat(0.5))
    }
}
